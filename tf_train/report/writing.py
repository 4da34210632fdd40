"""Everything in a run's report folder."""

import json
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import pandas as pd

from tf_train import atomic
from tf_train.analysis.comparison import Comparison
from tf_train.report.figures.picture import checksums, current_pictures
from tf_train.report.report_text import ReportText
from tf_train.report.tables import TABLES
from tf_train.report.wording import Finding, as_sentence, split_at_commands
from tf_train.terminal import printable

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MARKDOWN_ROWS = 2000
_ALWAYS = ("accuracy", "forgetting", "phases", "temporal_sampling")


def write_tables(tables: Mapping[str, pd.DataFrame], folder: Path) -> None:
    for name, table in tables.items():
        if len(table) or name in _ALWAYS:
            write_csv(table, folder / f"{name}.csv")
            atomic.write_text(folder / f"{name}.md", _markdown(table, name))
        else:  # one from an earlier report would pass for this one's
            for suffix in ("csv", "md"):
                (folder / f"{name}.{suffix}").unlink(missing_ok=True)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    texts = {name: table[name].map(_as_text) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    atomic.write_text(path, table.assign(**texts).to_csv(index=False))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def _markdown(table: pd.DataFrame, name: str) -> str:
    rule = ["---:" if pd.api.types.is_numeric_dtype(table[column]) else "---" for column in table]
    rows = [list(table.columns), rule, *(map(_cell, row) for row in table.head(_MARKDOWN_ROWS).itertuples(index=False))]
    more = f"\nThe first {_MARKDOWN_ROWS:,} of {len(table):,} rows. All are in {name}.csv.\n"
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + more * (len(table) > _MARKDOWN_ROWS)


def _cell(value: object) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return as_markdown_text(str(value))


def as_markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&$~!]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(text))


def write_report(comparison: Comparison, text: ReportText) -> None:
    update_tables(comparison)
    write_findings(comparison, text)
    draw(comparison, text)


def write_findings(comparison: Comparison, text: ReportText) -> None:
    """All of the page's sentences, for a reader with no browser."""
    run = comparison.main.run
    blocks = [
        f"# {as_markdown_text(run.path.name)}",
        as_markdown_text(text.scope),
        _bullets(text.answer),
    ]
    if text.findings:
        blocks += ["## All findings", _bullets(text.findings)]
    if text.notes:
        blocks += ["## Notes", "\n".join(f"- {_sentence(as_sentence(note))}" for note in text.notes)]
    atomic.write_text(run.report / "findings.md", "\n\n".join(blocks) + "\n")


def _sentence(text: str) -> str:
    parts = split_at_commands(printable(text))
    return "".join(f"`{part}`" if n % 2 else as_markdown_text(part) for n, part in enumerate(parts))


def _bullets(found: list[Finding]) -> str:
    return "\n".join(f"- **{each.kind.capitalize()}.** {_sentence(each.in_full)}" for each in found)


def update_tables(comparison: Comparison) -> bool:
    """Whether any has changed."""
    folder = comparison.main.run.report
    before = checksums(folder, "csv")
    write_tables({name: make(comparison) for name, make in TABLES.items()}, folder)
    atomic.write_text(folder / "verdict.json", json.dumps(comparison.verdict, indent=2, allow_nan=False) + "\n")
    return checksums(folder, "csv") != before


def prepare_to_draw() -> None:
    """Half of the time that a small report takes is in these imports."""
    for name in ("figures.figure_files", "page.page"):
        import_module(f"tf_train.report.{name}")


def draw(comparison: Comparison, text: ReportText) -> None:
    from tf_train.report.page.page import write_page

    write_page(comparison, text, current_pictures(comparison))
