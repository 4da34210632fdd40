"""A written schedule as the data sets that VERL's trainers load."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from tf_train.training.data.schedule import ScheduledRows
from tf_train.training.trainers.losses import ANCHOR_MASK, LIKELIEST, LIKELIEST_LOG_PROBS


class SftDataset(Dataset):
    """An item is a list of sequences: a step's are dealt out among the items of its batch."""

    def __init__(self, parquet_files: str, config: Any, **_: Any) -> None:
        self._rows, self._batch_size = ScheduledRows(Path(parquet_files)), config.train_batch_size
        self._micro_batch = 1 if config.use_dynamic_bsz else config.micro_batch_size_per_gpu
        self.processes = 1

    def __len__(self) -> int:
        return (int(self._rows.steps[-1]) + 1) * self._batch_size

    def __getitem__(self, item: int) -> list[dict[str, torch.Tensor]]:
        step, place = divmod(item, self._batch_size)
        first, end = map(int, self._rows.steps.searchsorted([step, step + 1]))
        # VERL needs as many sequences on each process. Those that make up the number have no loss.
        spare = (first - end) % (self.processes * self._micro_batch)
        positions = range(first + place, end + spare, self._batch_size)
        return [self._sequence(each) if each < end else self._filler(first) for each in positions]

    def _filler(self, position: int) -> dict[str, torch.Tensor]:
        """A step's first sequence is never the anchor's."""
        start = {name: tensor[:2] for name, tensor in self._sequence(position).items()}
        return start | {"loss_mask": torch.zeros_like(start["loss_mask"])}

    def _sequence(self, position: int) -> dict[str, torch.Tensor]:
        row, weights = self._rows[position], self._rows.loss_weights
        mask = torch.tensor(row.learn, dtype=torch.long)
        # VERL multiplies each token's loss by its mask, and divides by the sum of the batch's masks.
        mask = mask if weights is None else mask * float(weights[position])
        sequence = {"input_ids": torch.tensor(row.tokens), "position_ids": torch.arange(len(row.tokens))}
        if not self._rows.has_anchor:
            return sequence | {"loss_mask": mask}
        return sequence | {
            "loss_mask": mask * (not row.likeliest),
            ANCHOR_MASK: mask * bool(row.likeliest),
            LIKELIEST: torch.tensor(np.frombuffer(row.likeliest, "<i4"), dtype=torch.long),
            LIKELIEST_LOG_PROBS: torch.tensor(np.frombuffer(row.likeliest_log_probs, "<f4")),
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
            "reward_model": {"ground_truth": row.reference, "columns": row.columns, "problem_id": row.problem_id},
            "data_source": "tf_train",
            "index": position,
            # VERL takes a batch's size from its tensors.
            "position": torch.tensor([position]),
        }
