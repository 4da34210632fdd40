"""Refuse data that is too large to hold in memory once it is unpacked, before any of it is parsed."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tf_train.errors import UserError

MAX_BYTES = 8 << 30
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_CHUNK_BYTES = 1 << 20
_BATCH_ROWS = 8192
_MOST_USUAL_RATIO = 100  # real text packs about fivefold


def check_size(name: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{name} is past the limit of {MAX_BYTES >> 30} GiB, unpacked. Take a sample of it.")


def check_files(paths: Sequence[Path], columns: Collection[str] | None = None) -> None:
    """The shards of one data set count together. Of Parquet files, only the `columns` that will be read count."""
    import pyarrow as pa

    total = 0
    for path in paths:
        with suppress(pa.ArrowException, OSError):  # the file's reader says how it is damaged
            for size in _sizes(path, columns):
                check_size(path if len(paths) == 1 else path.parent, total := total + size)


def _sizes(path: Path, columns: Collection[str] | None) -> Iterator[int]:
    if path.suffix.lower() == ".parquet":
        return _parquet_sizes(path, columns)
    return _unpacked_sizes(path) if path.suffix.lower() in COMPRESSIONS else iter([path.stat().st_size])


def _unpacked_sizes(path: Path) -> Iterator[int]:
    """These formats do not state their size. Counting to the limit takes up to minutes, so mere repetition is
    counted for a sixteenth of the way, and then extrapolated."""
    import pyarrow as pa

    unpacked, packed, buffer = 0, path.stat().st_size, bytearray(_CHUNK_BYTES)
    with pa.OSFile(str(path)) as file, pa.CompressedInputStream(file, COMPRESSIONS[path.suffix.lower()]) as stream:
        while size := stream.readinto(buffer):
            yield size
            unpacked += size
            if unpacked > MAX_BYTES // 16 and (ratio := unpacked / file.tell()) > _MOST_USUAL_RATIO:
                check_size(path, int(ratio * packed))


def _parquet_sizes(path: Path, columns: Collection[str] | None) -> Iterator[int]:
    """The footer counts a repeated value once, so the values are counted too, with texts left in their dictionary."""
    import pyarrow.parquet as pq

    with path.open("rb") as source:
        footer = pq.read_metadata(source)
        groups = (footer.row_group(number) for number in range(footer.num_row_groups))
        chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
        read = tuple(f"{name}." for name in columns or ())
        chunks = [each for each in chunks if columns is None or f"{each.path_in_schema}.".startswith(read)]
        check_size(path, sum(max(each.total_uncompressed_size, each.num_values) for each in chunks))
        texts = {each.path_in_schema for each in chunks if each.physical_type == "BYTE_ARRAY"}
        texts -= {each.path_in_schema for each in chunks if not each.has_dictionary_page}
        file = pq.ParquetFile(source, read_dictionary=texts, buffer_size=_CHUNK_BYTES, pre_buffer=False)
        for group in range(footer.num_row_groups):  # Arrow joins no nested dictionaries of two groups
            for batch in file.iter_batches(_BATCH_ROWS, [group], None if columns is None else list(columns)):
                yield sum(map(_array_size, batch.columns))


def _array_size(array: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py()
    if pa.types.is_struct(array.type):
        return sum(map(_array_size, array.flatten()))
    return _array_size(array.values) if pa.types.is_nested(array.type) else array.nbytes
