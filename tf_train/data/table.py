"""Rows from a JSON Lines, CSV or Parquet file, as people save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from tf_train.data.size_limit import COMPRESSIONS, check_files
from tf_train.errors import UserError, first_line

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_CELL_CHARACTERS = 10_000_000
_HEADER_WITHIN_ROWS = 50
_SEPARATORS = ",;\t|"
_BATCH_ROWS = 256
_READ_AHEAD = 1 << 20
_OPENING = 1 << 14
_BEFORE_FIRST_ITEM = re.compile(r"[ \t\r\n]*\[[ \t\r\n]*")
_BETWEEN_ITEMS = re.compile(r"[ \t\r\n]*,[ \t\r\n]*")


@dataclass(frozen=True)
class Row:
    """One record. Column names are lower case, and `where` names the record in an error."""

    where: str
    cells: dict[str, Any]
    decimal_commas: bool = False  # saved by a spreadsheet that writes 1.5 as 1,5
    padded: bool = False  # from Arrow, which gives each nested object the fields of all others, as nulls
    named: Mapping[str, list[str]] = field(default_factory=dict)  # the user's columns behind each of our names

    @classmethod
    def of(cls, where: str, record: object, padded: bool = False) -> "Row":
        if not isinstance(record, Mapping):
            raise UserError(f"{where}: expected an object with named fields, found {type(record).__name__}.")
        columns = _columns(tuple(record))
        cells = dict(zip(columns, record.values(), strict=True))
        if len(cells) < len(columns):
            _refuse_repeats(where, columns)
        return cls(where, cells, padded=padded)


def stream_rows(path: Path, header_names: Collection[str], any_size: bool = False) -> Iterator[Row]:
    """The file's rows, without the empty ones. In CSV the header is the row that has some of `header_names`."""
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if (suffix := format_suffix(path)) not in SUFFIXES:
        raise UserError(f"{path}: cannot read '{path.suffix}' files. Save it as .jsonl, .csv or .parquet.")
    if not any_size:
        check_files([path])
    if suffix in (".csv", ".tsv"):
        return filled_rows(path, _read_csv(path, header_names))
    return filled_rows(path, _read_parquet(path) if suffix == ".parquet" else _read_json(path))


def filled_rows(path: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """Those that are not empty, of which there must be one."""
    filled = (row for row in rows if not all(map(is_blank, row.cells.values())))
    if (first := next(filled, None)) is None:
        raise UserError(f"{path} has no rows.")
    yield first
    yield from filled


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    check_files([path])
    with _open_text(path) as file:
        return file.read()


def format_suffix(path: Path) -> str:
    """.jsonl, for both rows.jsonl and rows.jsonl.gz."""
    return _uncompressed(path).suffix.lower()


def data_name(path: Path) -> str:
    """A folder's name, or a file's without its suffixes."""
    return path.resolve().name if path.is_dir() else _uncompressed(path).stem


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


@contextmanager
def _open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    import pyarrow as pa

    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        stream = pa.input_stream(path, compression) if compression else path.open("rb")
        with io.TextIOWrapper(stream, "utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except OSError as error:
        if not compression or error.errno:
            raise
        raise UserError(f"{path} cannot be unpacked: {first_line(error)}. It may be cut short or misnamed.") from None


def parsed(cell: Any) -> Any:
    """The list or object that a text spells in JSON. Any other value stays as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return cell


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value != value


def _column(name: object) -> str:
    return str(name).strip().lower()


@lru_cache(maxsize=64)
def _columns(names: tuple[object, ...]) -> list[str]:
    return [_column(name) for name in names]


def _refuse_repeats(where: str, columns: list[str]) -> None:
    for name, count in Counter(columns).items():
        if name and count > 1:
            raise UserError(f"{where}: {count} columns are named '{name}'. Keep one.")


def _read_json(path: Path) -> Iterator[Row]:
    """One object a line, or one array of objects."""
    with _open_text(path) as file:
        opening = file.read(_OPENING).lstrip()
    # In JSON Lines, a line that is a list is a mistake of its own.
    is_array = opening.startswith("[") and (
        format_suffix(path) == ".json" or not re.search(r"\]\s*\n\s*[\[{]", opening)
    )
    with _open_text(path) as file:
        if is_array:
            for place, record in enumerate(_array_items(file, path), 1):
                yield Row.of(f"{path}, item {place}", record)
            return
        for number, line in enumerate(file, 1):
            if line.strip():
                yield Row.of(f"{path}, line {number}", _parse_json(line.rstrip(), path, number))


def _array_items(file: TextIO, path: Path) -> Iterator[Any]:
    """One at a time, since the whole array as Python objects takes many times the file's size."""
    decoder, text, place, before = json.JSONDecoder(), "", 0, _BEFORE_FIRST_ITEM
    while True:
        try:
            start = before.match(text, place).end()  # type: ignore[union-attr]
            item, place = decoder.raw_decode(text, start)
        except (AttributeError, ValueError, RecursionError):  # the item is not all there yet, or the array has ended
            if not (more := file.read(max(_READ_AHEAD, len(text) - place))):
                break
            text, place = text[place:] + more, 0
        else:
            yield _parse_json(text[start:place], path, 1) if "\\ud" in text[start:place].lower() else item
            before = _BETWEEN_ITEMS
    if text[place:].strip() != "]":
        with _open_text(path) as whole:
            _parse_json(whole.read(), path, 1)  # names the line of the mistake


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        value = json.loads(text)
        if "\\ud" in text.lower():  # JSON allows half of a surrogate pair, which no tokenizer takes
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "JSON Lines has one whole object a line."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {line}: cannot be read as text: {first_line(error)}.") from None
    return value


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """Any damage that shows while it is open is an error that names the file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=_READ_AHEAD, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


def _read_parquet(path: Path) -> Iterator[Row]:
    with open_parquet(path) as file:
        records = (record for batch in file.iter_batches(_BATCH_ROWS) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            yield Row.of(f"{path}, row {number}", record, padded=True)


def _read_csv(path: Path, header_names: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    separator, header_line, header = _find_header(path, header_names)
    _refuse_repeats(f"{path}, line {header_line + 1}", header)
    named = max(place for place, name in enumerate(header) if name) + 1
    with _open_text(path, newline="") as file:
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
    with _open_text(path, newline="") as file:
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
