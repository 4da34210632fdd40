"""A written schedule as the data sets that VERL's trainers load."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from tf_train.training.data.schedule import ScheduledRows


class SftDataset(Dataset):
    def __init__(self, parquet_files: str, **_: Any) -> None:
        self._rows = ScheduledRows(Path(parquet_files))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> dict[str, torch.Tensor]:
        row, weights = self._rows[position], self._rows.loss_weights
        mask = torch.tensor(row.learn, dtype=torch.long)
        return {
            "input_ids": torch.tensor(row.tokens),
            "position_ids": torch.arange(len(row.tokens)),
            # VERL multiplies each token's loss by its mask, and divides by the sum of the batch's masks.
            "loss_mask": mask if weights is None else mask * float(weights[position]),
        }


class GrpoDataset(Dataset):
    def __init__(self, data_files: str, **_: Any) -> None:
        self._rows = ScheduledRows(Path(data_files))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> dict[str, Any]:
        row = self._rows[position]
        return {
            "raw_prompt": {"tokens": row.tokens, "response_format": asdict(row.response_format)},
            "reward_model": {"ground_truth": row.reference},
            "data_source": "tf_train",
            "index": position,
            # VERL takes a batch's size from its tensors.
            "position": torch.tensor([position]),
        }
