"""A report's figures by name, the tasks that each shows, and their files."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tf_train.analysis.comparison import Comparison
from tf_train.errors import UserError, did_you_mean
from tf_train.report.figures import curves, frontier, scores
from tf_train.report.figures.picture import FEWEST_PANELS, MOST_PANELS, SUFFIXES, Picture, save
from tf_train.report.figures.style import panels, shared_legend, styled

_MOST_PAGES, _MOST_MAPS = 10, 6
Draw = Callable[[], Figure | None]


def write_figures(comparison: Comparison) -> list[Picture]:
    folder, pictures = comparison.main.run.report, []
    with styled():
        for name, draw in _figures(comparison, None).items():
            if figure := draw():
                pictures.append(save(figure, folder, name, comparison.main.settings.pdf))
            else:  # one from an earlier report would pass for this one's
                for suffix in SUFFIXES:
                    (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    return pictures


def draw_figure(comparison: Comparison, name: str, tasks: Sequence[str] | None = None) -> Figure:
    known = comparison.main.every_task
    for task in (task for task in tasks or () if task not in known):
        raise UserError(f"this run has no task {task}.{did_you_mean(task, known)}")
    figures = _figures(comparison, tasks)
    with styled():
        if name in figures and (figure := figures[name]()):
            return figure
        present = [each for each, draw in figures.items() if draw()]
    which = f" of {', '.join(tasks)}" if tasks else ""
    raise UserError(f"this run has no figure {name}{which}.{did_you_mean(name, present)} It has: {', '.join(present)}.")


@dataclass(frozen=True)
class _TaskChoice:
    chosen: Sequence[str]
    by_interest: Sequence[str]  # the main tasks, in the order of the answer
    is_binding: bool  # otherwise a figure that has none of the chosen tasks shows its usual ones

    def among(self, tasks: Collection[str], most: int = MOST_PANELS) -> list[str]:
        tasks = set(tasks)
        chosen = [task for task in dict.fromkeys(self.chosen) if task in tasks]
        return chosen if chosen or self.is_binding else [task for task in self.by_interest if task in tasks][:most]


def _figures(comparison: Comparison, tasks: Sequence[str] | None) -> dict[str, Draw]:
    """A new figure is a function that gives None where it does not apply, and an entry here."""
    analysis, accuracy, remedies = comparison.main, comparison.main.accuracy, comparison.remedies
    main = list(dict.fromkeys(each.task for each in comparison.main.summaries if not each.group))
    choice = _TaskChoice(tasks or analysis.settings.tasks, main, is_binding=bool(tasks))
    graded = choice.among(accuracy["task"])
    grids = {grid.task: grid for grid in analysis.grids}

    def of_tasks(draw: Callable[[Comparison, Sequence[str]], Figure], shown: Sequence[str]) -> Draw:
        return lambda: draw(comparison, shown) if shown else None

    def panel_each(draw: Callable[[Axes, Comparison, str], None], shown: Sequence[str]) -> Draw:
        return of_tasks(partial(_panel_for_each_task, draw), shown)

    summary = of_tasks(
        curves.summary_figure, choice.among({each.task for each in comparison.main.summaries}, FEWEST_PANELS)
    )
    if remedies and comparison.opens_with_frontier and not tasks:
        summary = partial(frontier.frontier_figure, comparison, remedies.measures[:1])
    sampled = analysis.temporal_sampling.query("t == 1 and k > 1")["task"]
    pages = _accuracy_pages(comparison, graded)
    return {
        "summary": summary,
        "frontier": lambda: frontier.frontier_figure(comparison, remedies.measures) if remedies else None,
        "accuracy": panel_each(curves.accuracy_panel, graded),
        **{f"accuracy_{number}": panel_each(curves.accuracy_panel, page) for number, page in enumerate(pages, 2)},
        "likelihood": panel_each(curves.likelihood_panel, choice.among(analysis.likelihood["task"])),
        "drift": of_tasks(curves.drift_figure, choice.among(analysis.drift["task"])),
        "training": lambda: curves.training_figure(analysis.metrics),
        "responses": lambda: curves.responses_figure(accuracy, graded),
        "forgetting": lambda: scores.forgetting_figure(analysis.forgetting, choice.among(grids)),
        "problems": lambda: scores.map_figure([grids[task] for task in choice.among(grids, _MOST_MAPS)]),
        "temporal_sampling": lambda: scores.sampling_figure(
            analysis.temporal_sampling, choice.among(sampled, FEWEST_PANELS)
        ),
        "continual": lambda: scores.continual_figure(comparison),
        "runs": of_tasks(curves.runs_figure, graded if len(comparison.runs) > 1 else []),
        "trade_off": lambda: scores.trade_off_figure(comparison),
    }


def _panel_for_each_task(
    draw: Callable[[Axes, Comparison, str], None], comparison: Comparison, tasks: Sequence[str]
) -> Figure:
    figure, all_axes = panels(len(tasks))
    for axes, task in zip(all_axes, tasks, strict=True):
        draw(axes, comparison, task)
    shared_legend(figure)
    return figure


def _accuracy_pages(comparison: Comparison, first: Collection[str]) -> list[list[str]]:
    """The tasks of accuracy_2 and so on: the other main tasks, and then the members of groups. Some may be empty."""
    graded = set(comparison.main.accuracy["task"]) - set(first)
    pages = []
    for are_members in (False, True):
        own = [
            each.task for each in comparison.main.summaries if each.task in graded and bool(each.group) == are_members
        ]
        own = list(dict.fromkeys(own))
        pages += [own[start : start + MOST_PANELS] for start in range(0, len(own), MOST_PANELS)]
    return [*pages, *[[]] * _MOST_PAGES][: _MOST_PAGES - 1]
