"""The disk space that a study needs."""

import math
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tf_train.errors import UserError
from tf_train.run_folder import RunFolder
from tf_train.training.plan import PhasePlan, Plan
from tf_train.trajectory.weights import tensor_shapes

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_STATE_BYTES = 12  # for each trained weight: itself and Adam's two moments, all in float32
_LORA_SHARE_A_RANK = 0.0004  # of all weights, in a 7B Llama or Qwen


@dataclass(frozen=True)
class ModelSize:
    weights: int
    lora_weights_a_rank: int
    exact: bool = True

    @classmethod
    def of_folder(cls, folder: Path) -> "ModelSize":
        shapes = tensor_shapes(folder)
        linear = (s for name, s in shapes.items() if len(s) == 2 and not re.search("embed|lm_head|wte|wpe", name))
        return cls(sum(map(math.prod, shapes.values())), sum(map(sum, linear)))

    @classmethod
    def from_name(cls, model: str) -> "ModelSize | None":
        if not (size := re.search(r"(?<![^\W_])(\d+(?:\.\d+)?)([bm])(?![^\W_])", Path(model).name.lower())):
            return None
        weights = float(size[1]) * {"m": 1e6, "b": 1e9}[size[2]]
        return cls(round(weights), round(weights * _LORA_SHARE_A_RANK), exact=False)


@dataclass(frozen=True)
class Footprint:
    checkpoints: int
    state: int  # the newest trainer state, which stays

    @classmethod
    def of(cls, plans: Sequence[Plan], size: ModelSize, device: str, rank: int, reached: int = 0) -> "Footprint":
        """What the steps after `reached` add."""
        trained = size.lora_weights_a_rank * rank if rank else size.weights
        checkpoints, state, dtype = 0, 0, "float32"
        for plan in plans:
            copies = sum(step > reached for step in plan.saved_steps)
            if isinstance(plan, PhasePlan):
                dtype, state = plan.saved_dtype(device), trained * _STATE_BYTES if copies else state
            elif rank and plan.toward:
                copies *= 2  # two adapters side by side
            checkpoints += copies * trained * _BYTES[dtype]
        return cls(checkpoints, state)


def peak_bytes(footprints: Sequence[Footprint]) -> int:
    """Each run keeps one state, and a second exists while it is being replaced."""
    return sum(each.checkpoints + each.state for each in footprints) + max(each.state for each in footprints)


def in_units(size: float) -> str:
    power = min(4, max(1, int(math.log(max(size, 1), 1024))))
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB"


def check_free_space(needed: int, run: RunFolder) -> None:
    if needed > (free := shutil.disk_usage(run.nearest_existing()).free):
        raise UserError(
            f"not enough disk space: training needs {in_units(needed)} more in {run.path}, and {in_units(free)} "
            "is free. Free some space, raise train.save_every, or use LoRA."
        )
