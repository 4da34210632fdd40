"""Fill in the page's template."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tf_train import atomic
from tf_train.report.comparison import Comparison, protocol_record
from tf_train.report.figures.style import FEWEST_TASKS_SHOWN, Picture
from tf_train.report.findings import Finding
from tf_train.report.page.problems import gallery
from tf_train.report.tables import Tables
from tf_train.report.views import View
from tf_train.report.wording import listed
from tf_train.terminal import number_of

_MOST_ROWS = 1500
_FIGURE_BYTES = 3_000_000


def write_page(
    comparison: Comparison,
    findings: Sequence[Finding],
    views: Sequence[View],
    notes: Sequence[str],
    pictures: Sequence[Picture],
) -> None:
    tables, shown, room, figures = comparison.main, gallery(comparison.main), _FIGURE_BYTES, {}
    for picture in sorted(pictures, key=lambda each: each.name.startswith("accuracy_")):
        if (room := room - len(picture.svg)) >= 0:
            figures[picture.name] = base64.b64encode(picture.svg).decode()
    left_out = [*shown.left_out] if shown.tasks else []
    left_out += [f"{len(pictures) - len(figures)} figures, which are beside it"] * (len(figures) < len(pictures))
    left_out += ["the tasks that moved least, in some figures"] * (len(tables.main_tasks) > FEWEST_TASKS_SHOWN)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template("page.html").render(
        title=tables.run.path.name,
        about=_about(tables),
        description=tables.record.get("description"),
        findings=findings,
        views={view.key: view for view in views},
        most_rows=_MOST_ROWS,
        notes=notes,
        figures=figures,
        tasks=shown.tasks,
        left_out=left_out,
        protocols=_protocols(tables),
        record=tables.record,
    )
    atomic.write_text(tables.run.report / "index.html", page)


def _about(tables: Tables) -> list[str]:
    steps, model = tables.accuracy["step"], tables.model
    parts = [Path(model).name if model and model.startswith("/") else model]
    parts += [
        f"{number_of(steps.nunique(), 'checkpoint')}, steps {steps.min():,} to {steps.max():,}",
        listed(tables.main_tasks),
    ]
    outcomes = sum(len(grid.rows) for grid in tables.grids if not grid.pooled)
    return [part for part in [*parts, outcomes and number_of(outcomes, "outcome")] if part]


def _protocols(tables: Tables) -> list[dict[str, Any]]:
    tasks: dict[str, list[str]] = {}
    for grid in (grid for grid in tables.grids if not grid.pooled):
        tasks.setdefault(grid.protocol, []).append(grid.task)
    return [
        {
            "fingerprint": fingerprint,
            "tasks": listed(names, 8),
            "fields": {
                key.removeprefix("decoding."): v
                for key, v in protocol_record(tables, fingerprint).items()
                if v is not None
            },
        }
        for fingerprint, names in tasks.items()
    ]
