"""Score every checkpoint of a run on every task, computing only what the store lacks."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from tf_train import atomic
from tf_train.config.schema import Config
from tf_train.config.stored import absolute_if_file, config_record
from tf_train.engines.interface import EngineSpec
from tf_train.errors import UserError
from tf_train.evaluation.crew import Crew
from tf_train.evaluation.exam import Exam
from tf_train.evaluation.plan import Plan, Shard
from tf_train.machine import Machine
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.run_folder import RunFolder
from tf_train.tasks.problem import Problem, Task
from tf_train.tasks.protocol import Protocol
from tf_train.tasks.renderer import Renderer
from tf_train.terminal import progress, say, warn
from tf_train.trajectory.base_model import BaseModel, check_same_base
from tf_train.trajectory.checkpoint import read_trajectory

_EVALUATION_KEYS = ("model", "tasks", "data_dir", "seed", "eval")


class Sweep:
    """Building one checks its settings, so `run` does that before it trains."""

    def __init__(
        self, config: Config, tasks: Sequence[Task], base: BaseModel, renderer: Renderer, machine: Machine
    ) -> None:
        settings = config.eval
        self._config, self._base, self._renderer = config, base, renderer
        self._sources = {Path(source).stem: absolute_if_file(source) for source in config.tasks}
        self._crew = Crew.of(settings, machine)
        # Many CPUs have no bfloat16 instructions, and are several times faster in float32.
        dtype = settings.dtype or ("bfloat16" if self._crew.gpus_each else "float32")
        self._engine = EngineSpec(settings.engine or "transformers", base.folder, dtype, self._crew.gpus_each)
        self._exams = [
            Exam(task, Protocol.of(task, settings, config.seed, renderer, self._engine), settings.samples, renderer)
            for task in (replace(task, problems=task.problems[: settings.limit]) for task in tasks)
        ]

    def check_against(self, run: RunFolder, phases: Sequence[dict[str, Any]]) -> None:
        """Before any work: compare with the run's earlier tasks, and with how its `phases` prompt the model."""
        evaluated = run.record().get("evaluated", {})
        for name, source in self._sources.items():
            before = evaluated.get(name, {}).get("source", source)
            if before != source and not self._shares_problems(name, run):
                raise UserError(f"{source}: the run has another task named {name}, from {before}. Rename the file.")
        trained = {self._renderer.uses_chat(p["chat_template"], False) for p in phases if p["method"] != "blend"}
        scored = {exam.protocol.chat_template is not None for exam in self._exams if not exam.task.multiple_choice}
        if trained and scored - trained:
            how = "with" if True in scored else "without"
            warn(
                f"answers are generated {how} the chat template, which is not how the model is trained. "
                "Set train.chat_template and eval.chat_template alike, unless you mean that."
            )

    def _shares_problems(self, name: str, run: RunFolder) -> bool:
        """Whether a file under another path is a copy or a revision of the stored task."""
        contents = {p.content for exam in self._exams if exam.task.name == name for p in exam.task.problems}
        stored = OutcomeStore(run).current(
            ["task", "problem_content"], lambda row: row["task"] == name and row["problem_content"] in contents
        )
        return any(stored)

    def run(self, run: RunFolder) -> None:
        with run.working("eval"):
            check_same_base(self._base, run)
            trajectory = read_trajectory(run, self._base)
            self._record(run)
            store = OutcomeStore(run)
            plan = Plan(trajectory, self._exams, store)
            if stale := plan.set_aside_stale():
                say(f"{stale:,} outcomes do not match these settings, weights or answers. Moved to {run.superseded}.")
            related = run.record().get("reuses_outcomes_of")
            if restored := plan.restore(_grade_all, OutcomeStore(RunFolder(related)) if related else None):
                say(f"{restored:,} stored responses are used again, graded anew.")
            if shards := plan.missing():
                self._compute(shards, store, run)
            else:
                say("Evaluation is already done: nothing is missing.")

    def _record(self, run: RunFolder) -> None:
        record = config_record(self._config)
        if run.record():
            record = {key: record[key] for key in _EVALUATION_KEYS}
        evaluated = run.record().get("evaluated", {}) | {
            exam.task.name: {
                "source": self._sources[exam.task.name],
                "protocol": exam.protocol.fingerprint,
                "problems": len(exam.problems),
                "samples": exam.samples,
            }
            for exam in self._exams
        }
        run.update_record(record | {"base": self._base.record(), "evaluated": evaluated})
        for protocol in (exam.protocol for exam in self._exams):
            atomic.write_text(run.protocols / f"{protocol.fingerprint}.json", json.dumps(protocol.record(), indent=2))

    def _compute(self, shards: Sequence[Shard], store: OutcomeStore, run: RunFolder) -> None:
        total, done, log = sum(len(shard.slots) for shard in shards), 0, run.log("eval.log")
        steps = len({shard.checkpoint.step for shard in shards})
        say(f"Scoring {total:,} outcomes at {steps} checkpoint{'s' * (steps > 1)} in {self._engine.dtype}. Log: {log}")
        with progress("eval", total) as update:

            def keep(shard: Shard, replies: list[Any]) -> None:
                nonlocal done
                responses = shard.exam.responses(shard.checkpoint, shard.slots, replies)
                store.append(_grade_all(shard.exam, responses, [problem for problem, _ in shard.slots]))
                done += len(responses)
                update(done, f"step {shard.checkpoint.step}")

            self._crew.run(shards, self._engine, log, keep)


def _grade_all(exam: Exam, responses: Sequence[Outcome], problems: Sequence[Problem]) -> list[Outcome]:
    with ThreadPoolExecutor() as threads:
        return list(threads.map(exam.graded, responses, problems))
