"""What VERL's saved state holds beside tensors. Trainers run with torch's safe loader forced on."""

import numpy as np
import torch


def allow_trainer_state() -> None:
    """The state has NumPy's random generator in it, as an array of integers."""
    rebuild_array = np.empty(0).__reduce__()[0]
    torch.serialization.add_safe_globals([rebuild_array, np.ndarray, np.dtype, np.dtypes.UInt32DType])
