"""The disk space that a study needs."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from tf_train.checkpoints.model_size import DTYPE_BYTES, ModelSize
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import in_units
from tf_train.training.plan import PhasePlan, TrainingPlan

_STATE_BYTES = 12  # for each trained weight: itself and Adam's two moments, all in float32
_LARGE_STATE_BYTES = 4 << 30  # more takes longer than a few seconds to write


@dataclass(frozen=True)
class DiskSpace:
    checkpoints: int
    state: int  # the newest trainer state, which stays

    @classmethod
    def of(cls, plans: Sequence[PhasePlan], size: ModelSize, device: str, rank: int, reached: int = 0) -> "DiskSpace":
        """What the steps after `reached` add."""
        trained = size.trained_weights(rank)
        checkpoints, state, dtype = 0, 0, "float32"
        for plan in plans:
            copies = sum(step > reached for step in plan.saved_steps)
            if isinstance(plan, TrainingPlan):
                dtype, state = plan.saved_dtype(device), trained * _STATE_BYTES if copies else state
            elif rank:
                copies *= plan.adapters
            checkpoints += copies * trained * DTYPE_BYTES[dtype]
        return cls(checkpoints, state)


def has_large_state(size: ModelSize, rank: int) -> bool:
    return size.trained_weights(rank) * _STATE_BYTES > _LARGE_STATE_BYTES


def peak_bytes(disk_spaces: Sequence[DiskSpace], at_once: int = 1) -> int:
    """Each run keeps one state, and each of those that train `at_once` has a second while it is being replaced."""
    replaced = sorted((each.state for each in disk_spaces), reverse=True)[:at_once]
    return sum(each.checkpoints + each.state for each in disk_spaces) + sum(replaced)


def check_free_space(needed: int, run: RunFolder) -> None:
    if needed > (free := shutil.disk_usage(run.nearest_existing()).free):
        raise UserError(
            f"not enough disk space: training needs {in_units(needed)} more in {run.path}, and {in_units(free)} "
            "is free. Free some space, raise train.save_every, or use LoRA."
        )
