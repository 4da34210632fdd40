"""The GPU memory that a model needs to be served, and the GPUs that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tf_train.checkpoints.model_size import DTYPE_BYTES, ModelSize
from tf_train.terminal import in_units

# An allowance for CUDA's context, NCCL's buffers and the libraries' workspaces. No CPU can measure it.
RUNTIME_BYTES = 3 << 30
USABLE_SHARE = 0.9  # of a GPU, as vLLM takes by default
_BATCH_TOKENS = 16_384  # vLLM's largest prefill on an H100


@dataclass(frozen=True)
class MemoryEstimate:
    work: str
    needed: int  # on each GPU
    available: int
    cures: Sequence[str]

    @property
    def fits(self) -> bool:
        return self.needed <= self.available

    def describe(self) -> str:
        return f"{self.work} {in_units(self.needed)} of {in_units(self.available)}"

    def warning(self) -> str:
        return (
            f"{self.work} would need about {in_units(self.needed)} on each GPU, and has {in_units(self.available)}. "
            f"Try {', or '.join(self.cures)}."
        )


def serving_bytes(size: ModelSize, longest: int, dtype: str, gpus: int) -> int:
    """The least that works: the weights, one batch's activations and the cache of one sequence. More only is faster."""
    activations = _BATCH_TOKENS * (4 * size.hidden + 3 * size.intermediate // gpus) * DTYPE_BYTES[dtype]
    return (size.weights * DTYPE_BYTES[dtype] + size.cache_bytes(longest, dtype)) // gpus + activations + RUNTIME_BYTES


def gpus_to_serve(size: ModelSize, longest: int, dtype: str, gpu_bytes: int) -> int:
    """A power of two, since tensor parallelism must divide the attention heads."""
    fitting = (n for n in (1, 2, 4, 8) if serving_bytes(size, longest, dtype, n) <= USABLE_SHARE * gpu_bytes)
    return next(fitting, 16)
