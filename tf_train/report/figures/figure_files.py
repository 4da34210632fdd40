"""All of a report's figures, each as PNG and SVG."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from tf_train.report.comparison import Comparison
from tf_train.report.figures import curves, scores
from tf_train.report.figures.style import MOST_PANELS, Picture, save, styled

_NAMES = ("accuracy", "training", "responses", "forgetting", "problems", "temporal_sampling", "runs", "trade_off")
_MOST_PAGES = 10


def write_figures(comparison: Comparison) -> list[Picture]:
    folder = comparison.main.run.report
    with styled():
        pictures = [save(figure, folder, name) for name, figure in _figures(comparison) if figure]
    ours = [*_NAMES, *(f"accuracy_{page}" for page in range(2, _MOST_PAGES + 1))]
    for name in set(ours) - {picture.name for picture in pictures}:  # from an earlier report
        for suffix in ("png", "svg"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    return pictures


def _figures(comparison: Comparison) -> Iterator[tuple[str, Figure | None]]:
    analysis = comparison.main
    curves_of = analysis.accuracy.groupby("task")["accuracy"]
    moved = (curves_of.max() - curves_of.min()).sort_values(ascending=False, kind="stable")
    many = len(analysis.main_tasks) > MOST_PANELS
    main = [task for task in moved.index if task in analysis.main_tasks] if many else analysis.main_tasks
    members = [task for task in moved.index if task not in main]
    pages = [
        each[start : start + MOST_PANELS] for each in (main, members) for start in range(0, len(each), MOST_PANELS)
    ]
    for number, tasks in enumerate(pages[:_MOST_PAGES], 1):
        yield "accuracy" if number == 1 else f"accuracy_{number}", curves.accuracy_figure(analysis.accuracy, tasks)
    main, lines = main[:MOST_PANELS], analysis.run.read_metrics()[0]
    metrics = pd.DataFrame(lines, columns=["step", "phase", "loss", "reward"])
    yield "training", curves.training_figure(metrics) if lines else None
    yield "responses", curves.responses_figure(analysis.accuracy, main)
    yield "forgetting", scores.forgetting_figure(analysis.forgetting[analysis.forgetting["task"].isin(main)])
    by_change = [task for task in moved.index if task in main]
    yield "problems", scores.map_figure([grid for grid in analysis.grids if grid.task in by_change[:6]])
    yield "temporal_sampling", scores.sampling_figure(analysis.temporal_sampling, by_change)
    if len(comparison.runs) > 1:
        named = {comparison.labels[name]: each.accuracy for name, each in comparison.runs.items()}
        yield "runs", curves.runs_figure(named, main)
    yield "trade_off", scores.trade_off_figure(comparison.trade_off, comparison.labels)
