"""Train a study: check everything first, then run the phases that are not done."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from tf_train import atomic
from tf_train.config.keys import flatten
from tf_train.config.schema import Config
from tf_train.config.stored import config_record
from tf_train.digest import fingerprint
from tf_train.errors import RunError, UserError
from tf_train.machine import Machine
from tf_train.run_folder import RunFolder
from tf_train.tasks.renderer import Renderer
from tf_train.terminal import progress, say, warn
from tf_train.training import ledger, verl_config
from tf_train.training.examples import Example, load_examples
from tf_train.training.job import Job, Placement
from tf_train.training.placement import place
from tf_train.training.plan import PhasePlan, plan_phases
from tf_train.training.processes import run_job
from tf_train.training.schedule import Schedule
from tf_train.trajectory.base_model import BaseModel, check_architecture, check_same_base


@dataclass(frozen=True)
class PhaseData:
    plan: PhasePlan
    examples: list[Example]
    record: dict[str, Any]  # all that makes this phase what it is

    @classmethod
    def load(cls, plan: PhasePlan, data_dir: str | None) -> "PhaseData":
        examples = load_examples(plan.data, plan.method, data_dir)
        content = fingerprint([fingerprint(each.messages, each.reference) for each in examples])
        return cls(plan, examples, plan.record() | {"rows": len(examples), "data_fingerprint": content})


def check_same_study(phases: Sequence[PhaseData], run: RunFolder) -> None:
    """Refuse to go on with a run under other settings. A phase that has saved nothing yet may still change."""
    reached = ledger.last_step(run)
    for number, before in enumerate(run.record().get("trained", [])):
        if before["start"] < reached and (change := _change(before, phases[number].record)):
            raise UserError(f"{run.path} holds a different run: {change}. Choose another out=, or repeat its settings.")


def _change(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    if before["method"] != now["method"]:
        return f"it was trained with study={before['method']}"
    if before["data_fingerprint"] != now["data_fingerprint"]:
        return f"train.data={now['data']} does not give the rows that it was trained on ({before['data']})"
    old, new = (flatten(each | {"verl": {each["method"]: each["verl"]}}) for each in (before, now))
    # The same rows may come from another path.
    for key in (key for key in old | new if key != "data" and old.get(key) != new.get(key)):
        name = key if key == "seed" else f"train.{key}"
        return f"{name} was {old.get(key, 'not set')}, and is now {new.get(key, 'not set')}"
    return None


class Study:
    """Building one reads the data and compares with what `out` holds, which needs no model."""

    def __init__(self, config: Config, run: RunFolder) -> None:
        self._config, self._run = config, run
        self._phases = [PhaseData.load(plan, config.data_dir) for plan in plan_phases(config)]
        check_same_study(self._phases, run)

    def train(self, base: BaseModel, renderer: Renderer) -> None:
        config, run, machine = self._config, self._run, Machine.detect()
        check_architecture(base)
        unfinished = [phase for phase in self._phases if phase.plan.end > ledger.last_step(run)]
        prepared = [(_schedule(p, renderer), place(p.plan, machine, config.train.processes)) for p in unfinished]
        with run.lock("train") as lock:
            self._claim(base)
            ledger.settle(run)
            for schedule, placement in prepared:
                if schedule.plan.end > ledger.last_step(run):
                    _train_phase(_job(schedule, placement, base, run), schedule, lock)
        if not prepared:
            say(f"Training is already done, to step {self._phases[-1].plan.end}.")

    def _claim(self, base: BaseModel) -> None:
        run = self._run
        # Another command may have written here since we looked.
        check_same_base(base, run)
        check_same_study(self._phases, run)
        record = config_record(self._config)
        if not self._config.tasks:  # `train` alone leaves the run's evaluation as it was
            record |= {key: value for key, value in run.record().items() if key in ("tasks", "eval")}
        run.update_record(record | {"base": base.record(), "trained": [phase.record for phase in self._phases]})


def _schedule(phase: PhaseData, renderer: Renderer) -> Schedule:
    plan, context = phase.plan, renderer.context_length
    if plan.method == "sft":
        limit = min(plan.max_tokens, context)
    elif (limit := min(verl_config.max_prompt_tokens(plan), context - plan.max_tokens)) < 1:
        raise UserError(f"train.max_tokens={plan.max_tokens} leaves no room for a prompt in the model's {context}.")
    schedule = Schedule(plan, renderer, limit)
    schedule.fill(phase.examples)
    for warning in schedule.warnings():
        warn(warning)
    return schedule


def _job(schedule: Schedule, placement: Placement, base: BaseModel, run: RunFolder) -> Job:
    plan, step, state = schedule.plan, ledger.last_step(run), ledger.read_state(run)
    if step > plan.start:
        if not state or state.step != step or not (run.trainer / state.folder).is_dir():
            raise UserError(f"{run.trainer} has lost the state of step {step}, so training cannot go on from there.")
        if (state.device, state.processes) != (placement.device, placement.processes):
            raise UserError(
                f"step {step} was saved by train.processes={state.processes} on {state.device}, and cannot "
                f"resume with {placement.processes} on {placement.device}."
            )
    stop_tokens = list(schedule.renderer.stop_tokens(schedule.chat))
    return Job(
        str(run.path),
        plan,
        placement,
        base.record(),
        str(base.folder),
        schedule.chat,
        stop_tokens,
        schedule.longest,
        step,
    )


def _train_phase(job: Job, schedule: Schedule, lock: int) -> None:
    plan, run, placement = job.plan, job.run, job.placement
    schedule.write(job.folder)
    job.write()
    atomic.write_text(job.folder / "verl.yaml", OmegaConf.to_yaml(verl_config.build_config(job)))
    weights = f"LoRA rank {plan.lora_rank}" if plan.lora_rank else "all weights"
    where = f"{placement.processes} GPU" if placement.device == "cuda" else f"{placement.processes} CPU process"
    where += ("s" if placement.device == "cuda" else "es") * (placement.processes > 1)
    say(
        f"Training {plan.method.upper()} on {plan.data} ({weights}, lr {plan.lr:g}), steps {job.resume_step + 1} "
        f"to {plan.end}, on {where}. Log: {run.log('train.log')}"
    )
    offset = ledger.read_metrics(run)[1]
    try:
        with progress(f"train {plan.name}", plan.steps, job.resume_step - plan.start) as update:

            def show_new_steps() -> None:
                nonlocal offset
                lines, offset = ledger.read_metrics(run, offset)
                for line in lines:
                    update(line["step"] - plan.start, _note(line))

            run_job(job, lock, show_new_steps)
    finally:
        ledger.settle(run)
    if ledger.last_step(run) != plan.end:
        raise RunError(f"the trainer stopped before step {plan.end}. Log: {run.log('train.log')}")
    for warning in _metric_warnings([line for line in ledger.read_metrics(run)[0] if line["phase"] == plan.name]):
        warn(warning)


def _note(line: dict[str, Any]) -> str:
    name = "reward" if "reward" in line else "loss"
    return f"{name} not finite" if line[name] is None else f"{name} {line[name]:.3f}"


def _metric_warnings(lines: list[dict[str, Any]]) -> list[str]:
    warnings = []
    if skipped := sum(line["grad_norm"] is None for line in lines):
        warnings.append(f"{skipped} steps had a gradient that was not finite, and changed nothing. Lower train.lr.")
    if all(line.get("critic/advantages/max") == 0 for line in lines):
        warnings.append("no rollout was rewarded above the others of its prompt, so GRPO had nothing to learn from.")
    return warnings
