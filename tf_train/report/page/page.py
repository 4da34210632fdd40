"""Fill in the page's template."""

import base64
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from tf_train import atomic
from tf_train.analysis.comparison import Comparison, protocol_record
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.report.describe import before_and_after, bounds, named, size
from tf_train.report.figures.picture import FEWEST_PANELS, Part, Picture
from tf_train.report.page.evidence import EvidenceLinks, drawn_texts, drift_examples
from tf_train.report.page.private_paths import without_paths
from tf_train.report.page.problems import gallery
from tf_train.report.page.task_list import task_rows
from tf_train.report.report_text import ReportText
from tf_train.report.scorecard import Bar
from tf_train.report.terms import terms_in
from tf_train.report.views import MOST_ROWS, views
from tf_train.report.wording import Subject, as_sentence, split_at_commands
from tf_train.results.schema import BASE_SAMPLES, OUTCOMES
from tf_train.terminal import listed, number_of

_MOST_LOSSES, _MOST_CHECKS = 30, 16
_FIGURE_BYTES = 3_000_000


def write_page(comparison: Comparison, text: ReportText, pictures: Sequence[Picture]) -> None:
    analysis, shown, side_by_side = comparison.main, _those_that_fit(pictures), drift_examples(comparison)
    explained = [loss for loss in analysis.losses if loss.cause.examples]
    cited = [loss.cause.examples for loss in explained[:_MOST_LOSSES]] + [each.examples for each in side_by_side[::-1]]
    drawn = drawn_texts(chain.from_iterable(cited))
    problems, shared = gallery(analysis, drawn.values()), without_paths(comparison)
    left_out = [*problems.left_out] if problems.tasks else []
    if len(shown) < len(pictures):
        left_out.append(f"{number_of(len(pictures) - len(shown), 'figure')}, which the report's folder has")
    if len(analysis.main_tasks) > FEWEST_PANELS and not analysis.settings.tasks:
        left_out.append("the tasks that changed least, in some figures")
    if len(explained) > _MOST_LOSSES:
        left_out.append(f"the examples of {len(explained) - _MOST_LOSSES} more losses")
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"terms_in": terms_in, "as_sentence": as_sentence, "base64": _base64}
    environment.filters |= {"shared": shared, "commands": lambda sentence: _commands(shared(sentence))}
    environment.filters |= {each.__name__: each for each in (before_and_after, bounds, named, size)}
    environment.filters |= {"bar": Bar.of, "subject": Subject.of}
    page = environment.get_template("page.html").render(
        title=comparison.given_names.get(".", analysis.run.path.name),
        about=_about(comparison),
        text=text,
        task_rows=task_rows(analysis),
        panels=_panels(shown),
        views={view.key: view for view in views(comparison)},
        most_rows=MOST_ROWS,
        figures=shown,
        gallery=problems,
        losses=explained[:_MOST_LOSSES],
        drift_examples=side_by_side,
        most_checks=_MOST_CHECKS,
        drawn=drawn,
        evidence=EvidenceLinks(analysis, problems.tasks, side_by_side, explained[:_MOST_LOSSES]),
        has_advice=bool(comparison.advice),
        has_remedies=bool(comparison.remedies),
        opens_with_frontier=comparison.opens_with_frontier,
        left_out=left_out,
        protocols=_protocols(analysis),
        analysis=analysis,
    )
    atomic.write_text(analysis.run.report / "index.html", page)


def _those_that_fit(pictures: Sequence[Picture]) -> dict[str, Picture]:
    room, shown = _FIGURE_BYTES, {}
    for picture in sorted(pictures, key=lambda each: each.name.startswith("accuracy_")):
        if len(picture.svg) <= room:
            room, shown[picture.name] = room - len(picture.svg), picture
    return shown


def _panels(pictures: dict[str, Picture]) -> dict[tuple[str, str], tuple[Picture, Part]]:
    """By task and measure: where the figures have its curve."""
    return {
        (part.task, name.partition("_")[0]): (picture, part)
        for name, picture in pictures.items()
        for part in picture.parts
    }


def _commands(text: str) -> Markup:
    """Sets the commands in a sentence as code. All else is escaped as usual."""
    parts = split_at_commands(text)
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _about(comparison: Comparison) -> list[str]:
    analysis = comparison.main
    steps, model = analysis.steps - analysis.blend_steps, analysis.model
    parts = [Path(model).name if model.startswith("/") else model] if model else []
    if not steps:  # the model lacks every ability that was asked for
        return parts
    parts.append(f"{number_of(len(steps), 'checkpoint')}, steps {min(steps):,} to {max(steps):,}")
    if analysis.blend_steps:
        parts.append(number_of(len(analysis.blend_steps), "blend"))
    if len(comparison.runs) > 1:
        parts.append(f"compared with {number_of(len(comparison.runs) - 1, 'other run')}")
    tasks = analysis.all_tasks
    return [*parts, listed(tasks) if len(tasks) <= FEWEST_PANELS else number_of(len(tasks), "task")]


def _protocols(analysis: RunAnalysis) -> list[dict[str, Any]]:
    tasks: dict[str, list[str]] = {}
    for grid in (grid for grid in analysis.grids if not grid.pooled):
        tasks.setdefault(grid.protocol, []).append(grid.task)
    for name, task in analysis.state.evaluation.evaluated.items():
        for store, protocol in task.stores.items():
            if store not in (OUTCOMES.folder, BASE_SAMPLES.folder):
                tasks.setdefault(protocol, []).append(f"{name} ({store.replace('/', ' ')})")
    return [
        {
            "fingerprint": fingerprint,
            "tasks": listed(names, 8),
            "fields": {
                key.removeprefix("decoding."): v
                for key, v in protocol_record(analysis, fingerprint).items()
                if v is not None
            },
        }
        for fingerprint, names in tasks.items()
    ]
