"""Rows from a JSON Lines, CSV or Parquet file, as people save them."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tf_train.errors import UserError, first_line

MAX_FILE_BYTES = 8 << 30
MAX_CELL_CHARACTERS = 10_000_000
_HEADER_WITHIN_ROWS = 50
_SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Row:
    """One record. Column names are lower case, and `where` names the record in an error."""

    where: str
    cells: dict[str, Any]
    decimal_commas: bool = False  # saved by a spreadsheet that writes 1.5 as 1,5

    @classmethod
    def of(cls, where: str, record: object) -> "Row":
        if not isinstance(record, Mapping):
            raise UserError(f"{where}: expected an object with named fields, found {type(record).__name__}.")
        _refuse_repeats(where, [_column(name) for name in record])
        return cls(where, {_column(name): value for name, value in record.items()})


def read_table(path: Path, header_names: Collection[str]) -> list[Row]:
    """The file's rows, without the empty ones. In CSV the header is the row that has some of `header_names`."""
    return list(stream_rows(path, header_names))


def stream_rows(path: Path, header_names: Collection[str]) -> Iterator[Row]:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: cannot read '{path.suffix}' files. Save it as .jsonl, .csv or .parquet.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is past the limit of {MAX_FILE_BYTES >> 30} GiB. Take a sample of its rows.")
    try:
        rows = filter(_has_content, SUFFIXES[path.suffix.lower()](path, header_names))
        if (first := next(rows, None)) is None:
            raise UserError(f"{path} has no rows.")
        yield first
        yield from rows
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value != value


def _has_content(row: Row) -> bool:
    return not all(is_blank(value) for value in row.cells.values())


def _column(name: object) -> str:
    return str(name).strip().lower()


def _refuse_repeats(where: str, columns: list[str]) -> None:
    for name, count in Counter(columns).items():
        if name and count > 1:
            raise UserError(f"{where}: {count} columns are named '{name}'. Keep one.")


def _read_json(path: Path, _: Collection[str]) -> Iterator[Row]:
    """One object a line, or one array of objects."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if number == 1 and line.lstrip().startswith("[") and path.suffix.lower() == ".json":
                for place, record in enumerate(_parse_json(line + file.read(), path, 1), 1):
                    yield Row.of(f"{path}, item {place}", record)
            elif line.strip():
                yield Row.of(f"{path}, line {number}", _parse_json(line.rstrip(), path, number))


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        value = json.loads(text)
        if "\\ud" in text.lower():
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "JSON Lines has one whole object a line."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {line}: cannot be read as text: {first_line(error)}.") from None
    return value


def _read_parquet(path: Path, _: Collection[str]) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        records = pq.ParquetFile(path).read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from None
    return (Row.of(f"{path}, row {number}", record) for number, record in enumerate(records, 1))


def _read_csv(path: Path, header_names: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    separator, header_line, header = _find_header(path, header_names)
    _refuse_repeats(f"{path}, line {header_line + 1}", header)
    named = max(place for place, name in enumerate(header) if name) + 1
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = islice(file, header_line + 1, None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        while True:
            where = f"{path}, line {header_line + reader.line_num + 2}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise UserError(f"{where}: not valid CSV ({error}). Check the quotes in this row.") from None
            if any(cell.strip() for cell in cells[named:]):
                raise UserError(
                    f"{where}: {len(cells)} cells under {named} columns. Quote each cell that holds {separator!r}."
                )
            if not cells or _column(cells[0]) != header[0] or [_column(cell) for cell in cells] != header:
                values = (cell.replace("\r\n", "\n").strip() for cell in cells)
                named_cells = dict.fromkeys(header) | dict(zip(header, values, strict=False))
                named_cells.pop("", None)
                yield Row(where, named_cells, decimal_commas=separator == ";")


def _find_header(path: Path, header_names: Collection[str]) -> tuple[str, int, list[str]]:
    """The separator, line and cells that show the most known names. Whatever stands above them is a title."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = [line[:100_000] for line in islice(file, _HEADER_WITHIN_ROWS)]
    candidates = [
        (separator, number, [_column(cell) for cell in cells])
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]

    def known(candidate: tuple[str, int, list[str]]) -> int:
        return len(set(header_names).intersection(candidate[2]))

    if not any(map(known, candidates)):
        found = next((line.strip()[:200] for line in lines if line.strip()), "")
        raise UserError(
            f"{path}: no header row names any of {', '.join(header_names)}. "
            + (f"The file starts with: {found}" if found else "The file is empty.")
        )
    return max(candidates, key=known)


SUFFIXES: dict[str, Callable[[Path, Collection[str]], Iterator[Row]]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
