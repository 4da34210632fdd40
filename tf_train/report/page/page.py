"""Fill in the page's template."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tf_train import atomic
from tf_train.report.comparison import Comparison, protocol_record
from tf_train.report.figures.style import FEWEST_TASKS_SHOWN, Picture
from tf_train.report.page.problems import gallery
from tf_train.report.page.side_by_side import drift_examples
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.verdict_findings import verdict_findings
from tf_train.report.views import View
from tf_train.report.wording import Finding, listed
from tf_train.results.schema import BASE_SAMPLES, OUTCOMES
from tf_train.terminal import number_of

_MOST_ROWS = 1500
_MOST_LOSSES = 30
_FIGURE_BYTES = 3_000_000


def write_page(
    comparison: Comparison,
    findings: Sequence[Finding],
    views: Sequence[View],
    notes: Sequence[str],
    pictures: Sequence[Picture],
) -> None:
    analysis, shown, room, figures = comparison.main, gallery(comparison.main), _FIGURE_BYTES, {}
    for picture in sorted(pictures, key=lambda each: each.name.startswith("accuracy_")):
        if (room := room - len(picture.svg)) >= 0:
            figures[picture.name] = base64.b64encode(picture.svg).decode()
    left_out = [*shown.left_out] if shown.tasks else []
    left_out += [f"{len(pictures) - len(figures)} figures, which are beside it"] * (len(figures) < len(pictures))
    left_out += ["the tasks that moved least, in some figures"] * (len(analysis.main_tasks) > FEWEST_TASKS_SHOWN)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template("page.html").render(
        title=analysis.run.path.name,
        about=_about(analysis),
        description=analysis.state.description,
        findings=findings,
        verdicts=len(verdict_findings(comparison)) if comparison.remedies else 0,
        views={view.key: view for view in views},
        most_rows=_MOST_ROWS,
        notes=notes,
        figures=figures,
        gallery=shown,
        losses=[loss for loss in analysis.losses if loss.cause.examples][:_MOST_LOSSES],
        drift_examples=drift_examples(comparison),
        left_out=left_out,
        protocols=_protocols(analysis),
        state=analysis.state,
    )
    atomic.write_text(analysis.run.report / "index.html", page)


def _about(analysis: RunAnalysis) -> list[str]:
    steps, model = analysis.steps, analysis.model
    parts = [Path(model).name if model and model.startswith("/") else model]
    parts += [
        f"{number_of(len(steps), 'checkpoint')}, steps {min(steps):,} to {max(steps):,}",
        listed(analysis.all_tasks),
    ]
    outcomes = sum(len(grid.rows) for grid in analysis.grids if not grid.pooled)
    return [part for part in [*parts, outcomes and number_of(outcomes, "outcome")] if part]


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
