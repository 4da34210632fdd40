"""A study as phases whose settings are all decided."""

from dataclasses import asdict, dataclass
from typing import Any

from tf_train.config.checks import require
from tf_train.config.keys import flatten
from tf_train.config.schema import Config
from tf_train.errors import UserError

_LEARNING_RATES = {("sft", False): 1e-5, ("sft", True): 1e-4, ("grpo", False): 1e-6, ("grpo", True): 1e-5}
_MAX_TOKENS = {"sft": 2048, "grpo": 512}
_MOST_ROWS_DRAWN = 100_000_000


@dataclass(frozen=True)
class PhasePlan:
    """All that decides a phase's result, on any machine."""

    name: str
    method: str
    start: int  # the step that it starts from
    data: str
    steps: int
    save_every: int
    batch_size: int
    lr: float
    lora_rank: int
    lora_alpha: int
    max_tokens: int
    chat_template: bool | None
    save_dtype: str | None
    seed: int
    verl: dict[str, Any]  # dotted keys of this method's trainer

    @property
    def end(self) -> int:
        return self.start + self.steps

    def saves_at(self, step: int) -> bool:
        return step == self.end or (step - self.start) % self.save_every == 0

    def record(self) -> dict[str, Any]:
        return asdict(self)


def plan_phases(config: Config) -> list[PhasePlan]:
    require(config.study, "study", "sft")
    train, plans = config.train, []
    if train.steps * train.batch_size > _MOST_ROWS_DRAWN:
        raise UserError(f"train.steps times train.batch_size is past the limit of {_MOST_ROWS_DRAWN:,} rows.")
    for name, phase in config.phases.items():
        plans.append(
            PhasePlan(
                name=name,
                method=phase.method,
                start=sum(plan.steps for plan in plans),
                data=require(train.data, "train.data", "gsm8k"),
                steps=train.steps,
                save_every=train.save_every,
                batch_size=train.batch_size,
                lr=_LEARNING_RATES[phase.method, train.lora_rank > 0] if train.lr is None else train.lr,
                lora_rank=train.lora_rank,
                lora_alpha=train.lora_alpha or 2 * train.lora_rank,
                max_tokens=train.max_tokens or _MAX_TOKENS[phase.method],
                chat_template=train.chat_template,
                save_dtype=train.save_dtype,
                seed=config.seed,
                verl=flatten(getattr(train.verl, phase.method)),
            )
        )
    return plans
