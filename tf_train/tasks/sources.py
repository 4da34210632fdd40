"""Where a data set's rows come from: a subfolder of `data_dir`, or the hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from tf_train.errors import UserError, first_line
from tf_train.tasks.columns import HEADER_NAMES
from tf_train.tasks.table import SUFFIXES, Row, read_table


@dataclass(frozen=True)
class DataSet:
    folder: str
    hub_id: str
    config: str | None = None

    def rows(self, split: str, data_dir: str | None) -> list[Row]:
        return self._from_folder(split, Path(data_dir).expanduser()) if data_dir else self._from_hub(split)

    def _from_folder(self, split: str, data_dir: Path) -> list[Row]:
        if not data_dir.is_dir():
            raise UserError(f"data_dir={data_dir}: no such folder.")
        folder = data_dir / self.folder
        # The hub names its shards like test-00000-of-00001.parquet.
        found = [*folder.glob(f"{split}.*"), *folder.glob(f"{split}-*-of-*.*")]
        files = sorted(path for path in found if path.suffix.lower() in SUFFIXES)
        if not files:
            raise UserError(f"{folder} has no {split}.jsonl, .csv or .parquet. Add it, or leave data_dir out.")
        if len({(path.suffix, path.stem == split) for path in files}) > 1:
            raise UserError(f"{folder} has its {split} split twice: {files[0].name} and {files[-1].name}. Keep one.")
        return [row for path in files for row in read_table(path, HEADER_NAMES)]

    def _from_hub(self, split: str) -> list[Row]:
        import datasets

        try:
            loaded = datasets.load_dataset(self.hub_id, self.config, split=split)
        except Exception as error:  # datasets has no common base class for its errors
            raise UserError(
                f"cannot load the data set {self.hub_id} from the hub: {first_line(error).rstrip('.')}. "
                f"Check the name, or put it in data_dir as {self.folder}/{split}.jsonl."
            ) from None
        return [Row.of(f"{self.hub_id}, row {number}", record) for number, record in enumerate(loaded, 1)]


DATA_SETS = {
    each.folder: each
    for each in (
        DataSet("arc_challenge", "allenai/ai2_arc", "ARC-Challenge"),
        DataSet("arc_easy", "allenai/ai2_arc", "ARC-Easy"),
        DataSet("deepscaler", "agentica-org/DeepScaleR-Preview-Dataset"),
        DataSet("gsm8k", "openai/gsm8k", "main"),
        DataSet("hellaswag", "Rowan/hellaswag"),
        DataSet("winogrande", "allenai/winogrande", "winogrande_xl"),
    )
}


def names_a_file(source: str) -> bool:
    path = Path(source).expanduser()
    return source not in DATA_SETS and (
        path.suffix.lower() in SUFFIXES or path.is_file() or source.startswith((".", "~", os.sep))
    )
