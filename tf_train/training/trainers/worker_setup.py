"""What each process that holds the model does before VERL builds it."""

import gc
import os

import numpy as np
import torch
from verl.models.transformers import monkey_patch

from tf_train.checkpoints.transformers_faults import mend_transformers
from tf_train.training.trainers.engine import VENDOR


def prepare_worker(seed: int) -> None:
    os.environ["VERL_ENGINE_VENDOR"] = VENDOR
    mend_transformers()
    # Wherever TRL is installed, VERL imports a value head that TRL no longer has. Neither of our trainers uses one.
    monkey_patch.is_trl_available = lambda: False
    # torch's safe loader is forced on. VERL's state holds NumPy's random generator, as an array of integers.
    rebuild_array = np.empty(0).__reduce__()[0]
    torch.serialization.add_safe_globals([rebuild_array, np.ndarray, np.dtype, np.dtypes.UInt32DType])
    gc.freeze()  # VERL asks for a full collection several times a step in GRPO, which would scan all that is imported
    torch.manual_seed(seed)  # LoRA's initial weights
