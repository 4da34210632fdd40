"""A user's data set as a file, a folder of shards, or a folder that `datasets` saved."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tf_train.data.size_limit import check_files, check_size
from tf_train.data.table import SUFFIXES, Row, filled_rows, format_suffix, stream_rows
from tf_train.errors import UserError, first_line

TRAINING_SPLITS = ("train",)
HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")

_SPLIT = re.compile(rf"(?<![a-z])({'|'.join((*TRAINING_SPLITS, *HELD_OUT_SPLITS))})(?:ing)?(?![a-z])")
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "metadata.json", "manifest.json")
_BATCH_ROWS = 256


def stream_data(
    path: Path, header_names: Collection[str], splits: Sequence[str], any_size: bool = False
) -> Iterator[Row]:
    """Of a folder with several splits, the first of `splits` that it has."""
    if not path.is_dir():
        yield from stream_rows(path, header_names, any_size)
    elif (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        yield from _saved_rows(path, splits, any_size)
    else:
        shards = _shards(path, splits)
        if not any_size:
            check_files(shards)
        for shard in shards:
            yield from stream_rows(shard, header_names, any_size=True)


def dataset_rows(dataset: Any, name: str, numbers: Iterable[int]) -> Iterator[Row]:
    """`numbers` are the places that the rows have in the whole data set."""
    batches = dataset.with_format(None).iter(_BATCH_ROWS)
    records = (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True))
    for number, record in zip(numbers, records, strict=True):
        yield Row.of(f"{name}, row {number + 1}", record, padded=True)


def _saved_rows(folder: Path, splits: Sequence[str], any_size: bool) -> Iterator[Row]:
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder))
    except Exception as error:  # datasets has no common base class for its errors
        raise UserError(f"{folder} is not a whole save_to_disk folder: {first_line(error)}. Save it again.") from None
    if isinstance(dataset, datasets.DatasetDict):
        split = _chosen_split(folder, list(dataset), splits)
        dataset, folder = dataset[split], folder / split
    if not any_size:
        check_size(folder, dataset.data.nbytes)
    return filled_rows(folder, dataset_rows(dataset, str(folder), range(len(dataset))))


def _shards(folder: Path, splits: Sequence[str]) -> list[Path]:
    by_split: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        inner = path.relative_to(folder)
        is_hidden = any(part.startswith((".", "_")) for part in inner.parts)
        if format_suffix(path) in SUFFIXES and path.is_file() and not is_hidden and path.name not in _DESCRIPTIONS:
            named = _SPLIT.findall(str(inner).lower())
            by_split.setdefault(named[-1] if named else "", []).append(path)
    if not by_split:
        raise UserError(f"{folder} holds no .jsonl, .csv or .parquet file, and is not a save_to_disk folder.")
    if "" in by_split and len(by_split) > 1:
        raise UserError(f"{folder} has splits, and {by_split[''][0].name} is in none. Name a file, or move that away.")
    shards = by_split[_chosen_split(folder, list(by_split), splits)]
    for other in shards:
        if (other.parent, format_suffix(other)) != (shards[0].parent, format_suffix(shards[0])):
            raise UserError(
                f"{folder}: {shards[0].relative_to(folder)} and {other.relative_to(folder)} are not shards of one data "
                "set, which lie in one folder and have one format. Name the file or the folder that you mean."
            )
    return shards


def _chosen_split(folder: Path, present: Sequence[str], wanted: Sequence[str]) -> str:
    if len(present) == 1:
        return present[0]
    for split in wanted:
        if split in present:
            return split
    raise UserError(
        f"{folder} has the splits {', '.join(present)}, and none is {wanted[0]}. Name one split's own folder or file."
    )
