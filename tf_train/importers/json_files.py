"""The JSON files of a source, among which a tool's own are to be found."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tf_train.errors import UserError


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
