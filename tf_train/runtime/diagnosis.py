"""What a job asks of a node, and what a check says of it."""

from dataclasses import dataclass
from enum import IntEnum


@dataclass(frozen=True)
class Needs:
    gpus: int = 0  # on each node
    cpu_chosen: bool = False  # so GPUs that go unused are no surprise
    trainer: bool = False
    nccl: bool = False  # several GPU processes work as one
    bfloat16: bool = False
    vllm_dtype: str | None = None  # None where vLLM does not run
    starts_ray: bool = False


class Severity(IntEnum):
    OK = 0
    WARNING = 1
    FAILURE = 2  # fails `doctor`. A job may still work, so it is only warned
    FATAL = 3  # the job would certainly fail, so it is refused


@dataclass(frozen=True)
class Diagnosis:
    check: str
    severity: Severity
    cause: str
    cure: str = ""

    @property
    def failed(self) -> bool:
        return self.severity >= Severity.FAILURE

    @property
    def message(self) -> str:
        return f"{self.cause}. {self.cure}".rstrip()
