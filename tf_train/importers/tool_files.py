"""Find another tool's files in a source, and read them with errors that name the file."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tf_train.data.table import stream_rows
from tf_train.errors import UserError, root_cause


def files_in(source: Path, pattern: str) -> list[Path]:
    """Below a folder, those that match and are not hidden. A file stands for itself, if its suffix fits."""
    if not source.is_dir():
        return [source] if source.suffix.lower() == Path(pattern).suffix else []
    return sorted(path for path in source.rglob(pattern) if path.is_file() and not path.name.startswith("."))


def json_objects(
    source: Path, is_expected: Callable[[Path], bool], largest: float = float("inf")
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """In a folder, a file that `is_expected` to be the tool's must be valid, or its step would go missing unnoticed."""
    for path in files_in(source, "*.json"):
        if path.stat().st_size >= largest:
            continue
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            if source.is_dir() and is_expected(path):
                raise UserError(f"{path} is not valid JSON. Was its evaluation cut short? Move it away.") from None
            continue
        if isinstance(content, dict):
            yield path, content


def records(path: Path) -> Iterator[dict[str, Any]]:
    """Of JSON Lines or one array, with their keys in lower case. A log may be empty."""
    if path.stat().st_size:
        yield from (row.cells for row in stream_rows(path, (), any_size=True))


@contextmanager
def in_layout_of(tool: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"{path} is damaged, or not in a known layout of {tool} ({root_cause(error)}).") from None
