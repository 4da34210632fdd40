"""The engines. A new one is a class that implements `Engine`, and an entry in `ENGINES`."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tf_train.errors import UserError


@dataclass(frozen=True)
class EngineKind:
    path: str  # of its class, which only the workers import
    extra: str | None = None  # the optional package that it needs, and the extra that installs it
    reserves_memory: bool = False  # when it starts, so it must know the longest request

    @property
    def is_installed(self) -> bool:
        return self.extra is None or find_spec(self.extra) is not None

    def load(self) -> Any:
        module, _, name = self.path.rpartition(".")
        return getattr(import_module(module), name)


# By their names in eval.engine.
ENGINES = {
    "vllm": EngineKind("tf_train.engines.vllm_engine.VllmEngine", "vllm", reserves_memory=True),
    "transformers": EngineKind("tf_train.engines.hf.engine.TransformersEngine"),
}
REWARD_ENGINE = "reward"  # for reward models alone
_REWARD = EngineKind("tf_train.engines.hf.reward.RewardEngine")


def engine_kind(name: str) -> EngineKind:
    return _REWARD if name == REWARD_ENGINE else ENGINES[name]


def check_engine(name: str | None) -> None:
    if name is not None and name not in ENGINES:
        raise UserError(f"eval.engine={name} is not supported. Choose from: {', '.join(ENGINES)}.")
