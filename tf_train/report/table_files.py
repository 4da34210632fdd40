"""Tables as CSV and Markdown."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from tf_train import atomic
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
