"""The part of the config that each stage gets. `of` takes it from the whole, once the pipeline has settled that."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from tf_train.config.schema import Config, Eval, Judge, Phase, Reward, Sample, Train


@dataclass(frozen=True)
class _StageConfig:
    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(**{each.name: getattr(config, each.name) for each in fields(cls)})


@dataclass(frozen=True)
class TrainingConfig(_StageConfig):
    study: str | None
    model: str | None
    branch_from: str | None
    data_dir: str | None
    seed: int
    phases: dict[str, Phase]
    train: Train
    eval: Eval  # for allow_pickle alone

    @classmethod
    def of(cls, config: Config) -> Self:
        """With `seeds`, a run trains with the first, and `seed` is left to its evaluation."""
        return replace(super().of(config), seed=config.seeds[0] if config.seeds else config.seed)


@dataclass(frozen=True)
class SweepConfig(_StageConfig):
    model: str | None
    checkpoints: Any
    seed: int
    eval: Eval


@dataclass(frozen=True)
class GradingConfig(_StageConfig):
    data_dir: str | None
    eval: Eval
    judge: Judge
    reward: Reward


@dataclass(frozen=True)
class SamplingConfig(SweepConfig):
    sample: Sample
    reward: Reward


@dataclass(frozen=True)
class ImportConfig(_StageConfig):
    source: Any
    source_columns: dict[str, Any]
    source_threshold: float | None
    model: str | None
    eval: Eval
    reward: Reward
