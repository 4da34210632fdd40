"""k responses to each problem, dealt over the t newest checkpoints, on one engine in this process."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from tf_train.analysis.pool import deal
from tf_train.config.checks import check
from tf_train.config.schema import Config
from tf_train.digest import derive_seed
from tf_train.engines.interface import Engine, EngineSpec, Job, NeedsNewProcess, require_numbers
from tf_train.errors import UserError
from tf_train.evaluation.exam import Exam
from tf_train.evaluation.workers.staffing import Staffing, engine_that_adapts
from tf_train.grading.grader import canonical, final_answer
from tf_train.grading.rewards import OWN_LOG_PROB, RewardReader, aggregate
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.responses import after_thought
from tf_train.results.store import Outcome
from tf_train.run_folder import RunFolder
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import preflight
from tf_train.sampling.answers import Answer, Response, select
from tf_train.sampling.choosing import newest_checkpoints
from tf_train.tasks.competitions import statement_in
from tf_train.tasks.problem import Task
from tf_train.trajectory.base_model import find_model
from tf_train.trajectory.checkpoint import Checkpoint

_TEMPERATURE = 0.6
_VLLM_SHARE_BESIDE_A_REWARD_MODEL = 0.6


class Session:
    """What both `tf-train sample` and `TemporalSampler` run."""

    def __init__(self, config: Config) -> None:
        check(config)
        self._config, self._scratch, self._keys = config, tempfile.TemporaryDirectory(prefix="tf-train-"), count()
        self._subject, self.checkpoints = newest_checkpoints(config, RunFolder(self._scratch.name))
        adapted = [self._subject.prompting] if any(each.adapter for each in self.checkpoints) else []
        self._staffing = Staffing.of(replace(config.eval, workers=1), Machine.here(), engine_that_adapts(adapted))
        self._renderer, self._engines = Renderer(self._subject.prompting), dict[str, Engine]()
        self._reward = config.reward.model or (OWN_LOG_PROB if config.sample.select == "reward" else None)
        if self._reward and self._reward != OWN_LOG_PROB:
            self._scorer = find_model(self._reward, "reward.model")
            self._reader = RewardReader(self._scorer.folder, self._reward, config.reward.max_tokens)

    @property
    def budget(self) -> dict[int, int]:
        dealt = deal(self._config.sample.k, len(self.checkpoints))
        return {checkpoint.step: samples for checkpoint, samples in zip(self.checkpoints, dealt, strict=True)}

    def close(self) -> None:
        self._engines.clear()
        self._scratch.cleanup()

    def answer(self, task: Task) -> list[Answer]:
        config, staffing = self._config, self._staffing
        temperature = config.eval.temperature
        settings = replace(config.eval, temperature=_TEMPERATURE if temperature is None else temperature)
        exam = Exam(task, settings, config.seed, self._renderer, staffing.engine, staffing.dtype)
        if exam.protocol.seed is None and config.sample.k > len(self.checkpoints):
            raise UserError(f"k={config.sample.k} at temperature 0 would repeat greedy answers. Raise the temperature.")
        problems, jobs = list(exam.problems.values()), []
        for number, samples in enumerate(filter(None, self.budget.values())):
            checkpoint = self.checkpoints[number] = self._on_disk(self.checkpoints[number])
            slots = [(problem, sample) for problem in problems for sample in range(samples)]
            jobs.append((slots, Job(next(self._keys), checkpoint, exam.requests(checkpoint, slots), exam.decoding)))
        replies, drawn = self._run(self._generator(), [job for _, job in jobs]), dict[str, list[Outcome]]()
        for slots, job in jobs:
            for (problem, _), outcome in zip(
                slots, exam.responses(job.checkpoint, slots, replies[job.key]), strict=True
            ):
                drawn.setdefault(problem.id, []).append(outcome | {"checkpoint": job.checkpoint.name})
        self._add_rewards([outcome for outcomes in drawn.values() for outcome in outcomes])
        return [
            select(
                problem.question,
                [_response(each) for each in sorted(drawn[problem.id], key=lambda each: each["sample"])],
                config.sample.select,
                derive_seed(config.seed, problem.content),
            )
            for problem in problems
        ]

    def _on_disk(self, checkpoint: Checkpoint) -> Checkpoint:
        if not checkpoint.supply:
            return checkpoint
        checkpoint.supply.write(folder := Path(self._scratch.name, f"step_{checkpoint.step}"), self._staffing.dtype)
        return replace(checkpoint, folder=folder, supply=None, files=())

    def _generator(self) -> EngineSpec:
        staffing, rank = self._staffing, max(each.rank for each in self.checkpoints)
        shared = staffing.gpus and self._reward not in (None, OWN_LOG_PROB)
        options = {"gpu_memory_utilization": _VLLM_SHARE_BESIDE_A_REWARD_MODEL} if shared else {}
        spec = EngineSpec(staffing.engine, self._subject.prompting, staffing.dtype, staffing.gpus, adapter_rank=rank)
        return replace(spec, options=options | self._config.eval.vllm)

    def _run(self, spec: EngineSpec, jobs: Sequence[Job]) -> dict[int, list[Any]]:
        preflight(self._staffing.machine, self._staffing.needs(on_ray=False))
        engine = self._engines[spec.name] = self._engines.get(spec.name) or spec.start()
        replies: dict[int, list[Any]] = {}
        try:
            for before, job in zip([jobs[0], *jobs], jobs, strict=False):
                while engine.busy and not (engine.has_room and spec.together(before.checkpoint, job.checkpoint)):
                    replies |= engine.step()
                engine.submit(job)
            while engine.busy:
                replies |= engine.step()
        except NeedsNewProcess:
            raise UserError(
                "vLLM cannot serve these checkpoints in one process. Set the engine to transformers."
            ) from None
        finally:
            if engine.busy:  # after an interrupt, it still holds this call's work
                del self._engines[spec.name]
        for job in jobs:
            require_numbers(replies[job.key], job.checkpoint.name)
        return replies

    def _add_rewards(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            outcome["reward"] = outcome["mean_log_prob"] if self._reward == OWN_LOG_PROB else None
        if self._reward in (None, OWN_LOG_PROB):
            return
        readings = []
        for outcome in outcomes:
            if self._reader.is_worthless(outcome["response"]):
                outcome["reward"] = 0.0
            elif reading := self._reader.reading(statement_in(outcome["question"]), outcome["response"]):
                readings.append((outcome, reading))
        if readings:
            spec = EngineSpec("reward", self._scorer.folder, self._staffing.dtype, self._staffing.gpus)
            job = Job(next(self._keys), self._scorer.as_step_zero(), [reading for _, reading in readings])
            for (outcome, _), scores in zip(readings, self._run(spec, [job])[job.key], strict=True):
                outcome["reward"] = aggregate(scores, self._config.reward.aggregate)


def _response(outcome: Outcome) -> Response:
    text, answer = outcome["response"], final_answer(outcome["response"])
    cut_off, vote = outcome["cut_off"] or after_thought(text) is None, answer and canonical(answer)
    return Response(
        outcome["step"], outcome["checkpoint"], outcome["sample"], text, answer, vote, outcome["reward"], cut_off
    )
