"""A report's figures by name, and their files, each as PNG and SVG."""

from collections.abc import Callable

import pandas as pd
from matplotlib.figure import Figure

from tf_train.errors import UserError, did_you_mean
from tf_train.report.comparison import Comparison
from tf_train.report.figures import curves, drift, frontier, scores
from tf_train.report.figures.style import MOST_PANELS, Picture, save, styled

_MOST_PAGES = 10
_MOST_MAPS = 6


def write_figures(comparison: Comparison) -> list[Picture]:
    folder, pictures = comparison.main.run.report, []
    with styled():
        for name, draw in _figures(comparison).items():
            if figure := draw():
                pictures.append(save(figure, folder, name))
            else:  # one from an earlier report would pass for this one's
                for suffix in ("png", "svg"):
                    (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    return pictures


def draw_figure(comparison: Comparison, name: str) -> Figure:
    figures = _figures(comparison)
    with styled():
        if name in figures and (figure := figures[name]()):
            return figure
        present = [each for each, draw in figures.items() if draw()]
    raise UserError(f"this run has no figure {name}.{did_you_mean(name, present)} It has: {', '.join(present)}.")


def _figures(comparison: Comparison) -> dict[str, Callable[[], Figure | None]]:
    """A new figure is a function that gives None where it does not apply, and an entry here."""
    analysis, accuracy = comparison.main, comparison.main.accuracy
    by_task = accuracy.groupby("task")["accuracy"]
    most_moved_first = (by_task.max() - by_task.min()).sort_values(ascending=False, kind="stable").index
    main = analysis.main_tasks
    if len(main) > MOST_PANELS:
        main = [task for task in most_moved_first if task in main]
    members = [task for task in most_moved_first if task not in main]
    pages = [
        each[start : start + MOST_PANELS] for each in (main, members) for start in range(0, len(each), MOST_PANELS)
    ]
    shown = main[:MOST_PANELS]
    by_change = [task for task in most_moved_first if task in shown]

    def accuracy_page(number: int) -> Callable[[], Figure | None]:
        return lambda: curves.accuracy_figure(accuracy, pages[number - 1]) if number <= len(pages) else None

    def training() -> Figure | None:
        metrics = pd.DataFrame(analysis.run.read_metrics()[0], columns=["step", "phase", "loss", "reward"])
        return curves.training_figure(metrics) if len(metrics) else None

    def runs() -> Figure | None:
        named = {comparison.labels[name]: each.accuracy for name, each in comparison.runs.items()}
        return curves.runs_figure(named, shown) if len(comparison.runs) > 1 and shown else None

    def trade_off() -> Figure | None:
        table = comparison.trade_off
        trained = [row.step not in comparison.runs[row.run].blend_steps for row in table.itertuples()]
        return scores.trade_off_figure(table.loc[trained], comparison.labels)

    remedies = comparison.remedies
    return {
        "frontier": lambda: frontier.frontier_figure(remedies, comparison.variants) if remedies else None,
        "accuracy": accuracy_page(1),
        **{f"accuracy_{number}": accuracy_page(number) for number in range(2, _MOST_PAGES + 1)},
        "likelihood": lambda: drift.likelihood_figure(analysis.likelihood),
        "drift": lambda: drift.drift_figure(analysis.drift),
        "training": training,
        "responses": lambda: curves.responses_figure(accuracy, shown),
        "forgetting": lambda: scores.forgetting_figure(analysis.forgetting[analysis.forgetting["task"].isin(shown)]),
        "problems": lambda: scores.map_figure([grid for grid in analysis.grids if grid.task in by_change[:_MOST_MAPS]]),
        "temporal_sampling": lambda: scores.sampling_figure(analysis.temporal_sampling, by_change),
        "runs": runs,
        "trade_off": trade_off,
    }
