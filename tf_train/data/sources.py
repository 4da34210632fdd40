"""Where a data set's rows come from: a subfolder of `data_dir`, or the hub."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tf_train.data.columns import HEADER_NAMES
from tf_train.data.folders import dataset_rows
from tf_train.data.hub_errors import HubUnavailable, waiting_if_busy
from tf_train.data.size_limit import check_files
from tf_train.data.table import SUFFIXES, Row, data_name, format_suffix, stream_rows
from tf_train.errors import UserError, first_line
from tf_train.runtime.stop_request import Stopped

Subset = Callable[[int], Sequence[int]]  # from the number of rows to the numbers of those to keep


@dataclass(frozen=True)
class DataSet:
    folder: str
    hub_id: str
    config: str | None = None
    test_rows: int = 0  # on the hub, so that a dry run can count without downloading
    train_rows: int = 0
    hub_split: str | None = None  # where the hub keeps test problems under another name

    def rows(self, split: str, data_dir: str | None, subset: Subset = range) -> list[Row]:
        return list(self.stream(split, data_dir, subset))

    def stream(
        self, split: str, data_dir: str | None, subset: Subset = range, header_names: Collection[str] = HEADER_NAMES
    ) -> Iterator[Row]:
        if not data_dir:
            return self._from_hub(self.hub_split or split, subset)
        read = partial(self._from_folder, split, Path(data_dir).expanduser(), header_names)
        if subset is range:
            return read()
        kept = set(subset(sum(1 for _ in read())))
        return (row for number, row in enumerate(read()) if number in kept)

    def _from_folder(self, split: str, data_dir: Path, header_names: Collection[str]) -> Iterator[Row]:
        if not data_dir.is_dir():
            raise UserError(f"data_dir={data_dir}: no such folder.")
        files = split_files(data_dir / self.folder, split)
        return (row for path in files for row in stream_rows(path, header_names, any_size=True))

    def _from_hub(self, split: str, subset: Subset) -> Iterator[Row]:
        import datasets

        load = partial(datasets.load_dataset, self.hub_id, self.config, split=split)
        try:
            loaded = waiting_if_busy(f"the data set {self.hub_id}", load)
        except (HubUnavailable, Stopped):
            raise
        except Exception as error:  # datasets has no common base class for its errors
            raise UserError(
                f"cannot load the data set {self.hub_id} from the hub: {first_line(error).rstrip('.')}. "
                f"Check the name, or put it in data_dir as {self.folder}/{split}.jsonl."
            ) from None
        numbers = subset(len(loaded))
        return dataset_rows(loaded.select(numbers), self.hub_id, numbers)


DATA_SETS = {
    each.folder: each
    for each in (
        DataSet("aime24", "Maxwell-Jia/AIME_2024", test_rows=30, hub_split="train"),
        DataSet("aime25", "math-ai/aime25", test_rows=30),
        DataSet("amc", "math-ai/amc23", test_rows=40),
        DataSet("arc_challenge", "allenai/ai2_arc", "ARC-Challenge", test_rows=1172, train_rows=1119),
        DataSet("arc_easy", "allenai/ai2_arc", "ARC-Easy", test_rows=2376, train_rows=2251),
        DataSet("deepscaler", "agentica-org/DeepScaleR-Preview-Dataset", train_rows=40_315),
        DataSet("gsm8k", "openai/gsm8k", "main", test_rows=1319, train_rows=7473),
        DataSet("hellaswag", "Rowan/hellaswag", test_rows=10042),
        DataSet("math500", "HuggingFaceH4/MATH-500", test_rows=500),
        DataSet("olympiad", "math-ai/olympiadbench", test_rows=674),
        DataSet("winogrande", "allenai/winogrande", "winogrande_xl", test_rows=1267),
    )
}


def split_files(folder: Path, split: str) -> list[Path]:
    # The hub names its shards like test-00000-of-00001.parquet.
    found = [*folder.glob(f"{split}.*"), *folder.glob(f"{split}-*-of-*.*")]
    plain = sorted(path for path in found if path.suffix.lower() in SUFFIXES)
    files = plain or sorted(path for path in found if format_suffix(path) in SUFFIXES)
    if not files:
        raise UserError(f"{folder} has no {split}.jsonl, .csv or .parquet. Add it, or leave data_dir out.")
    if len({(path.suffix, data_name(path) == split) for path in files}) > 1:
        raise UserError(f"{folder} has its {split} split twice: {files[0].name} and {files[-1].name}. Keep one.")
    check_files(files)
    return files


def names_a_file(source: str) -> bool:
    """Or a folder. One without a slash does not count here, since a task or a prompt may have the same name."""
    path = Path(source).expanduser()
    is_written_as_one = format_suffix(path) in (*SUFFIXES, ".txt", ".yaml", ".yml") or source.startswith(
        (".", "~", os.sep)
    )
    is_there = path.is_file() or (os.sep in source and path.is_dir())
    return source not in DATA_SETS and (is_written_as_one or is_there)


def names_a_file_or_folder(source: str) -> bool:
    return names_a_file(source) or (source not in DATA_SETS and Path(source).is_dir())


def absolute_if_file(source: str) -> str:
    return str(Path(source).expanduser().absolute()) if names_a_file_or_folder(source) else source
