"""A study as phases whose settings are all decided."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

from tf_train.config.keys import flatten
from tf_train.config.schema import Phase, method_name, usual_lr
from tf_train.config.stages import TrainingConfig
from tf_train.errors import UserError
from tf_train.run_folder.state import PhaseRecord
from tf_train.terminal import step_list
from tf_train.training.algorithms import ACTOR, DYNAMIC_SAMPLING, MOST_BATCHES, algorithm_keys, check_values
from tf_train.training.origin import Origin

_MAX_TOKENS = {"sft": 0, "grpo": 512}
_BLEND_WEIGHTS = [0.25, 0.5, 0.75]
_SEARCHED_BLENDS = 5
_EVEN_SAVES = _AVERAGED = 8
_FEWEST_ANCHOR_ROWS = 6
_MOST_REPLAYED, _MOST_ANCHORED = 50_000, 8192  # responses that are drawn. A longer training goes through them again
_MOST_ROWS_DRAWN = 100_000_000
_MOST_STEPS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class TrainingPlan(PhaseRecord):
    """A training phase's record before its data is read: all that decides its result, on any machine.

    `replay` is a share of all rows, and `data` divides the rest among its sources. `anchor_rows` come on top of each
    batch. `verl` has the user's dotted keys, and `kl_reference` is the step that GRPO is held near.
    """

    save_every: int
    batch_size: int
    lr: float
    lora_rank: int
    lora_alpha: int
    max_tokens: int  # in SFT, 0 is the model's context
    seed: int

    @cached_property
    def verl_keys(self) -> dict[str, Any]:
        """The algorithm's, with the user's over them."""
        if self.method != "grpo":
            return self.verl
        return algorithm_keys(self.algorithm, self.batch_size, self.max_tokens, bool(self.reward)) | self.verl

    @property
    def most_batches_a_step(self) -> int:
        """That it draws. Dynamic sampling trains on only some of their prompts."""
        keys = self.verl_keys
        if not keys.get(f"{DYNAMIC_SAMPLING}.enable"):
            return 1
        return keys[f"{DYNAMIC_SAMPLING}.max_num_gen_batches"] or MOST_BATCHES

    def record(self) -> PhaseRecord:
        return replace(PhaseRecord(**asdict(self)), max_tokens=self.max_tokens or None)

    def replayed_among(self, rows: int) -> int:
        """How many of the phase's first `rows` are replayed."""
        return math.floor(round(rows * self.replay + 0.5, 6))

    @property
    def replayed_rows(self) -> int:
        return self.replayed_among(self.steps * self.batch_size)

    @property
    def replay_responses(self) -> int:
        return min(self.replayed_rows, _MOST_REPLAYED)

    @property
    def anchor_responses(self) -> int:
        return min(self.steps * self.anchor_rows, _MOST_ANCHORED)

    @property
    def saved_steps(self) -> list[int]:
        return [*range(self.start + self.save_every, self.end, self.save_every), self.end]

    def saves_at(self, step: int) -> bool:
        return step == self.end or (step - self.start) % self.save_every == 0

    def parent_of(self, step: int) -> int:
        earlier = (step - self.start - 1) // self.save_every * self.save_every
        return self.start + earlier if earlier else self.parent

    def saved_dtype(self, device: str) -> str:
        return self.save_dtype or ("bfloat16" if device == "cuda" and not self.lora_rank else "float32")

    def describe(self) -> str:
        mixed = len(self.data) > 1
        data = " + ".join(f"{source} {share:.0%}" if mixed else source for source, share in self.data.items())
        if self.replay:
            data = f"{data} with {self.replay:.0%} self-replay" if data else "self-replay alone"
        weights = f"LoRA rank {self.lora_rank}" if self.lora_rank else "all weights"
        loss = ", EAFT" * self.eaft + f", anchor {self.anchor:g}" * bool(self.anchor)
        method = method_name(self.method, self.algorithm)
        return f"{method} on {data} ({weights}, lr {self.lr:g}, batch {self.batch_size}{loss})"


@dataclass(frozen=True, kw_only=True)
class BlendPlan(PhaseRecord):
    """Each weight gives one checkpoint, which takes one step's number. So does an average, which has no weights."""

    toward: int
    weights: list[float]

    @classmethod
    def of(cls, record: PhaseRecord) -> "BlendPlan":
        return cls(**asdict(replace(record, toward=record.toward or 0, weights=record.weights or [])))

    def record(self) -> PhaseRecord:
        return PhaseRecord(**asdict(self))

    @property
    def adapters(self) -> int:
        """With LoRA, how many of them each of its checkpoints holds side by side."""
        return len(self.averaged) or 1 + bool(self.toward)

    def shares(self, step: int) -> dict[int, float]:
        """Of each step in the checkpoint `step`, with its parent first."""
        if self.averaged:
            return dict.fromkeys(reversed(self.averaged), 1 / len(self.averaged))
        weight = self.weights[step - self.start - 1]
        return {self.parent: 1 - weight, self.toward: weight}

    @property
    def saved_steps(self) -> list[int]:
        return list(range(self.start + 1, self.last_saved + 1))

    def describe(self) -> str:
        if self.averaged:
            return f"the mean of steps {step_list(self.averaged)}"
        if self.search:
            return f"a search among up to {self.steps} blends of step {self.parent} with step {self.toward}"
        return f"step {self.parent} blended with {', '.join(f'{w:g}' for w in self.weights)} of step {self.toward}"


PhasePlan = TrainingPlan | BlendPlan


def plan_phases(
    config: TrainingConfig,
    origin: Origin | None = None,
    count_rows: Callable[[TrainingPlan], int] = lambda _: 0,
    started: Sequence[PhaseRecord] = (),
) -> list[PhasePlan]:
    """`count_rows` turns epochs into steps. Where it gives 0, the rows are not known, and `train.steps` stands in."""
    if not config.phases:
        raise UserError(
            f"study={config.study} has no phases." if config.study else "study is not set. Add study=sft, for example."
        )
    start = head = origin.step if origin else 0
    ends, steps = {"base": 0, **(origin.phase_ends if origin else {})}, {0, *(origin.steps if origin else ())}
    plans: list[PhasePlan] = []
    for key, phase in config.phases.items():
        # A branch keeps its inherited phases apart from its own.
        name = next(n for n in (f"{key}_{i}" if i > 1 else key for i in count(1)) if n not in ends)
        placed = PhaseRecord(name, str(phase.method) if phase.trains else "blend", start, steps=1, parent=head)
        begun = next((each for each in started if each.name == name), None)
        if phase.method == "average":
            plans.append(BlendPlan.of(replace(placed, averaged=_last_checkpoints(key, phase, plans, origin))))
        elif phase.method == "blend":
            plans.append(_blend(replace(placed, toward=_toward(key, phase, head, ends, steps)), phase, begun))
        else:
            plans.append(_training(placed, key, config, origin, count_rows, begun))
            head = plans[-1].end
        start = plans[-1].end
        ends[name] = ends[key] = plans[-1].saved_steps[-1]  # `toward` means this study's own phase first
        steps.update(plans[-1].saved_steps)
    return plans


def _blend(placed: PhaseRecord, phase: Phase, begun: PhaseRecord | None) -> BlendPlan:
    if phase.weights or not phase.search:
        weights = phase.weights or _BLEND_WEIGHTS
        return BlendPlan.of(replace(placed, steps=len(weights), weights=weights))
    if begun and begun.method == "blend":  # it goes on as it has
        return BlendPlan.of(replace(placed, steps=begun.steps, weights=begun.weights, search=begun.search))
    return BlendPlan.of(replace(placed, steps=_SEARCHED_BLENDS, search="open"))


def _steps_for(epochs: float, rows: int, plan: TrainingPlan) -> int:
    """Every batch is whole, so the last may reach into the next epoch. Replayed rows come on top of the epochs."""
    steps = max(1, math.ceil(round(epochs * rows / (plan.batch_size * (1 - plan.replay)), 6)))
    if steps > _MOST_STEPS or steps * plan.batch_size > _MOST_ROWS_DRAWN:
        raise UserError(
            f"train.epochs={epochs:g} of {rows:,} rows takes {steps:,} steps, and the limits are {_MOST_STEPS:,} steps "
            f"and {_MOST_ROWS_DRAWN:,} rows."
        )
    return steps


def _last_checkpoints(key: str, phase: Phase, plans: Sequence[PhasePlan], origin: Origin | None) -> list[int]:
    """By default, up to 8 of the last training phase's own."""
    trained = [plan.saved_steps for plan in plans if isinstance(plan, TrainingPlan)]
    steps = [step for own in (trained if phase.count else trained[-1:]) for step in own]
    if len(steps) < (phase.count or 2):
        way_out = "Add the phase to the study that trains them" if origin else "Lower its count, or train.save_every"
        raise UserError(
            f"phases.{key} averages {phase.count or 'two or more'} of this run's own checkpoints, and "
            f"{len(steps)} are saved before it. {way_out}."
        )
    return steps[-(phase.count or _AVERAGED) :]


def _toward(key: str, phase: Phase, head: int, ends: dict[str, int], steps: set[int]) -> int:
    toward = phase.toward or "base"
    step = int(toward) if toward.isdecimal() else ends.get(toward)
    if not head:
        raise UserError(f"phases.{key} has nothing to blend. Put a training phase before it, or set branch_from=.")
    if step is None or step not in steps or step >= head:
        raise UserError(f"phases.{key}.toward={toward} must be base, or a phase or saved step before step {head}.")
    return step


def _training(
    placed: PhaseRecord,
    key: str,
    config: TrainingConfig,
    origin: Origin | None,
    count_rows: Callable[[TrainingPlan], int],
    begun: PhaseRecord | None,
) -> TrainingPlan:
    phase, method = config.phases[key], placed.method
    train = replace(config.train, **phase.overrides())
    if train.steps * train.batch_size > _MOST_ROWS_DRAWN:
        raise UserError(f"train.steps times train.batch_size is past the limit of {_MOST_ROWS_DRAWN:,} rows.")
    rank, alpha = origin.lora(train) if origin else (train.lora_rank, train.lora_alpha or 2 * train.lora_rank)
    replay, anchor = (train.replay, train.anchor) if method == "sft" else (0.0, 0.0)
    data_key = "train.data" if sum(each.trains for each in config.phases.values()) == 1 else f"phases.{key}.data"
    plan = TrainingPlan(
        name=placed.name,
        method=method,
        start=placed.start,
        steps=train.steps,
        parent=placed.parent,
        data={} if replay == 1 else data_shares(train.data, data_key),
        max_rows=train.max_rows,
        # A phase that has begun keeps its interval when it is given more steps, and its limit on tokens.
        save_every=train.save_every or (begun and begun.save_every) or 0,
        max_tokens=train.max_tokens or _MAX_TOKENS[method] or (begun and begun.max_tokens) or 0,
        batch_size=train.batch_size,
        lr=usual_lr(method, rank > 0) if train.lr is None else train.lr,
        lora_rank=rank,
        lora_alpha=alpha,
        chat_template=train.chat_template,
        save_dtype=train.save_dtype,
        reward=train.reward if method == "grpo" else None,
        seed=config.seed,
        verl=flatten(getattr(train.verl, method)) | flatten(getattr(phase.verl, method)),
        columns=train.columns,
        template_args=train.template_args,
        drop_overlap=train.drop_overlap,
        holdout=train.holdout or None,
        replay=replay,
        anchor=anchor,
        anchor_rows=(train.anchor_rows or max(_FEWEST_ANCHOR_ROWS, train.batch_size // 2)) if anchor else 0,
        eaft=train.eaft and method == "sft",
        original=train.original if replay or anchor else None,
        replay_tokens=train.replay_tokens if replay or anchor else None,
        replay_prompts=train.replay_prompts if replay or anchor else None,
        algorithm=train.algorithm if method == "grpo" else None,
    )
    if method == "grpo":
        check_values(plan.verl_keys, plan.max_tokens, bool(plan.reward))
    if plan.verl_keys.get(f"{ACTOR}.use_kl_loss") or plan.verl_keys.get("algorithm.use_kl_in_reward"):
        # With LoRA, VERL's reference is the model with its adapter off.
        plan = replace(plan, kl_reference=0 if rank else plan.parent)
    if train.epochs and (rows := count_rows(plan)):
        plan = replace(plan, steps=_steps_for(train.epochs, rows, plan))
    plan = replace(plan, save_every=plan.save_every or math.ceil(plan.steps / _EVEN_SAVES))
    crowds_out_data = plan.data and plan.replayed_rows == plan.steps * plan.batch_size
    if plan.replay and (crowds_out_data or not plan.replayed_rows):
        raise UserError(
            f"train.replay={plan.replay:g} of the {plan.steps * plan.batch_size:,} rows of phase {plan.name} leaves "
            "no row for one of its two parts. Train for longer, or change the share."
        )
    return plan


def data_shares(data: object, key: str) -> dict[str, float]:
    if not data:
        raise UserError(f"{key} is not set. Add {key}=gsm8k, for example.")
    sources = [data] if isinstance(data, str) else data
    if not isinstance(sources, list | dict) or not all(isinstance(source, str) for source in sources):
        raise UserError(f"{key} must be a data set, a list of them, or a mixture such as {{arc_easy:9,gsm8k:1}}.")
    weights = sources if isinstance(sources, dict) else dict.fromkeys(sources, 1)
    for source, weight in weights.items():
        if type(weight) not in (int, float) or not 0 < weight < math.inf:
            raise UserError(f"{key}: the weight of {source} is {weight}, and must be a number above 0.")
    return {source: weight / sum(weights.values()) for source, weight in weights.items()}
