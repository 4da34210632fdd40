"""k responses to each problem, drawn in turn from the t newest checkpoints, on one engine in this process."""

import gc
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from tf_train.analysis.grid import round_robin, thinned
from tf_train.checkpoints.base_model import find_model
from tf_train.checkpoints.checkpoint import MANIFEST, Checkpoint
from tf_train.checkpoints.lineage import readable_layouts
from tf_train.checkpoints.locations import Location, locate
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.trajectory import Trajectory
from tf_train.config.per_task import settings_for
from tf_train.config.schema import Report
from tf_train.config.stages import SamplingConfig
from tf_train.data.json_file import read_json, read_json_if_present
from tf_train.digest import derive_seed
from tf_train.engines.interface import (
    Engine,
    EngineJob,
    EngineSpec,
    NeedsNewProcess,
    ProbeFailed,
    Replies,
    require_numbers,
)
from tf_train.engines.quantization import check_quantization
from tf_train.engines.registry import REWARD_ENGINE, engine_kind
from tf_train.engines.resources import EngineDefaults, WorkerResources
from tf_train.engines.vllm_limits import obstacles_to_scoring
from tf_train.errors import UserError
from tf_train.grading.built_in import BuiltInGrader, built_in_grader
from tf_train.grading.grader import RULES
from tf_train.grading.rewards import OWN_LOG_PROB, RewardEncoder, aggregate
from tf_train.grading.rules.votes import pooled
from tf_train.prompting.responses import after_thought
from tf_train.results.store import Outcome
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.machine import Machine
from tf_train.runtime.preflight import preflight
from tf_train.sampling.answers import Answer, Response, select
from tf_train.tasks.competitions import statement_in
from tf_train.tasks.known_faults import known_fault, model_kind
from tf_train.tasks.measurements import PreparedTask, prepare_task
from tf_train.tasks.measurements.long_thoughts import LongThoughts, sort_replies
from tf_train.tasks.problem import Problem, Task
from tf_train.tasks.protocol import SAMPLING_TEMPERATURE
from tf_train.terminal import step_list, warn

_VLLM_SHARE_BESIDE_A_REWARD_MODEL = 0.6
_Work = tuple[Checkpoint, PreparedTask | LongThoughts, Sequence[Any]]


class SamplingSession:
    """What both `tf-train sample` and `TemporalSampler` run."""

    def __init__(self, config: SamplingConfig) -> None:
        self._config, self._scratch, self._keys = config, tempfile.TemporaryDirectory(prefix="tf-train-"), count()
        self._model, self.checkpoints = _newest_checkpoints(config, RunFolder(self._scratch.name))
        machine = Machine.here()
        defaults = EngineDefaults().avoiding(self._vllm_obstacles(), config.eval, machine)
        self._resources = WorkerResources.of(replace(config.eval, workers=1), machine, defaults).checked()
        folder, resources = self._model.prompting, self._resources
        check_quantization(read_json(folder / "config.json"), str(folder), resources.engine, resources.gpus)
        self._renderer, self._engines = self._model.chat_renderer(), dict[str, Engine]()
        self._given_up: dict[str, Any] = {}  # fields of the engine's spec that a failed probe turned off
        self._reward = config.reward.model or (OWN_LOG_PROB if config.sample.select == "reward" else None)
        if self._reward and self._reward != OWN_LOG_PROB:
            self._scorer = find_model(self._reward, "reward.model")
            self._encoder = RewardEncoder(self._scorer.folder, self._reward, config.reward.max_tokens)

    def _vllm_obstacles(self) -> Iterator[str]:
        if len({each.adapter for each in self.checkpoints if each.step}) > 1:
            yield "vLLM cannot serve adapters and full weights in one process"
        locations = locate(self._config.checkpoints, RunFolder(self._scratch.name))
        used = [locations[each.step] for each in self.checkpoints if each.step in locations]
        yield from obstacles_to_scoring(self._model.prompting, readable_layouts(used, self._config.eval.allow_pickle))

    @property
    def budget(self) -> dict[int, int]:
        split = round_robin(self._config.sample.k, len(self.checkpoints))
        return {checkpoint.step: samples for checkpoint, samples in zip(self.checkpoints, split, strict=True)}

    @property
    def had_a_known_fault(self) -> bool:
        """Whether responses that an earlier release drew in this way may be wrong, or cut off in a thought."""
        if self._config.eval.max_tokens is None and self._renderer.tokenizer.chat_template and self._renderer.may_think:
            return True
        record = {"engine": self._resources.engine, "dtype": self._resources.dtype, "decoding": True}
        return bool(known_fault(record, model_kind(self._model.prompting)))

    @property
    def own_marks(self) -> list[str]:
        """The model's marks for thoughts and calls. An earlier release left them in the responses that it kept."""
        return [repr(marks)] if (marks := self._renderer.own_marks(with_tools=True)) else []

    @property
    def identities(self) -> list[str]:
        """Of the checkpoints: their weights, with any template and tokens of their own."""
        formats = (each.own_format and replace(each.own_format, tokenizer=None) for each in self.checkpoints)
        return [each.weights + (repr(own) if own else "") for each, own in zip(self.checkpoints, formats, strict=True)]

    def close(self) -> None:
        self._engines.clear()
        self._scratch.cleanup()

    def answer(self, task: Task) -> list[Answer]:
        config, resources = self._config, self._resources
        temperature = config.eval.temperature
        settings = replace(config.eval, temperature=SAMPLING_TEMPERATURE if temperature is None else temperature)
        prepared = prepare_task(task, settings, config.seed, self._renderer, resources.engine, resources.dtype)
        if prepared.protocol.seed is None and config.sample.k > len(self.checkpoints):
            raise UserError(f"k={config.sample.k} at temperature 0 would repeat greedy answers. Raise the temperature.")
        problems, work = list(prepared.problems.values()), list[_Work]()
        for number, samples in enumerate(filter(None, self.budget.values())):
            folder = Path(self._scratch.name, f"step_{self.checkpoints[number].step}")
            checkpoint = self.checkpoints[number] = self.checkpoints[number].fetched(folder, resources.dtype)
            slots = [(problem, sample) for problem in problems for sample in range(samples)]
            work.append((checkpoint, prepared.as_asked_of(checkpoint), slots))
        drawn = dict[str, list[Outcome]]()
        for problem, outcome in sorted(self._draw(work), key=lambda pair: -pair[1]["step"]):
            drawn.setdefault(problem.id, []).append(outcome)
        self._add_rewards([outcome for outcomes in drawn.values() for outcome in outcomes])
        return [self.choose(task, problem, map(_response, drawn[problem.id])) for problem in problems]

    def _draw(self, work: Sequence[_Work]) -> Iterator[tuple[Problem, Outcome]]:
        jobs = [
            EngineJob(next(self._keys), checkpoint, asked.requests(checkpoint, slots), asked.decoding)
            for checkpoint, asked, slots in work
        ]
        replies, more = self._run(self._generation_spec(), jobs), list[_Work]()
        for job, (checkpoint, asked, slots) in zip(jobs, work, strict=True):
            task, complete, whole, unfinished = sort_replies(asked, slots, replies[job.key])
            more += [(checkpoint, *each) for each in unfinished.items()]
            for (problem, _), outcome in zip(complete, task.responses(checkpoint, complete, whole), strict=True):
                yield problem, outcome | {"checkpoint": checkpoint.name}
        if more:
            yield from self._draw(more)

    def grader_of(self, task: Task) -> BuiltInGrader:
        return built_in_grader(settings_for(self._config.eval, task.name, task.group).grader)

    def choose(self, task: Task, problem: Problem, responses: Iterable[Response]) -> Answer:
        """Among new responses or stored ones, whose answers are read by today's grader."""
        grader, config = self.grader_of(task), self._config
        read = [_with_vote(each, grader) for each in sorted(responses, key=lambda each: each.sample)]
        if grader.version.startswith(RULES):
            votes = pooled([each.answer or "" for each in read], [each.vote or "" for each in read])
            read = [replace(each, vote=vote or None) for each, vote in zip(read, votes, strict=True)]
        return select(problem.question, read, config.sample.select, derive_seed(config.seed, problem.content))

    def _generation_spec(self) -> EngineSpec:
        resources, rank = self._resources, max(each.rank for each in self.checkpoints)
        shared = resources.gpus and self._reward not in (None, OWN_LOG_PROB)
        options = {"gpu_memory_utilization": _VLLM_SHARE_BESIDE_A_REWARD_MODEL} if shared else {}
        spec = EngineSpec(resources.engine, self._model.prompting, resources.dtype, resources.gpus, adapter_rank=rank)
        return replace(spec, options=options | self._config.eval.vllm, tokenizer=self._model.chat_tokenizer)

    def _run(self, spec: EngineSpec, jobs: Sequence[EngineJob]) -> dict[int, list[Any]]:
        preflight(self._resources.machine, self._resources.needs())
        replies: dict[int, Replies] = {}
        while waiting := [job for job in jobs if job.key not in replies]:
            try:
                self._serve(replace(spec, **self._given_up), waiting, replies)
            except NeedsNewProcess as cause:
                if isinstance(cause, ProbeFailed):
                    self._given_up[cause.give_up] = False
                    warn(f"{cause}.")
                if engine_kind(spec.name).reserves_memory:
                    raise UserError(
                        "vLLM would need a new process for some of these checkpoints, and sampling has only one. "
                        "Set the engine to transformers, or sample from one checkpoint at a time."
                    ) from None
                self._engines.pop(spec.name, None)
        return {job.key: require_numbers(replies[job.key], job.checkpoint.name) for job in jobs}

    def _serve(self, spec: EngineSpec, jobs: Sequence[EngineJob], replies: dict[int, Replies]) -> None:
        from tf_train.engines.proven_engine import start_proven

        if spec.name not in self._engines:
            gc.collect()  # the memory of an engine that was given up is needed first
            self._engines[spec.name] = start_proven(spec, warn, log=lambda _: None)
        engine = self._engines[spec.name]
        try:
            for before, job in zip([jobs[0], *jobs], jobs, strict=False):
                while engine.busy and not (engine.has_room and spec.together(before.checkpoint, job.checkpoint)):
                    replies |= engine.step()
                engine.submit(job)
            while engine.busy:
                replies |= engine.step()
        finally:
            if engine.busy:  # after an interrupt, it still holds this call's work
                del self._engines[spec.name]

    def _add_rewards(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            outcome["reward"] = outcome["mean_log_prob"] if self._reward == OWN_LOG_PROB else None
        if self._reward in (None, OWN_LOG_PROB):
            return
        asked, inputs = [], []
        for outcome in outcomes:
            if self._encoder.is_worthless(outcome["response"]):
                outcome["reward"] = 0.0
            elif reward_input := self._encoder.reward_input(statement_in(outcome["question"]), outcome["response"]):
                asked.append(outcome)
                inputs.append(reward_input)
        if inputs:
            spec = EngineSpec(REWARD_ENGINE, self._scorer.folder, self._resources.dtype, self._resources.gpus)
            job = EngineJob(next(self._keys), self._scorer.as_step_zero(), inputs)
            for outcome, scores in zip(asked, self._run(spec, [job])[job.key], strict=True):
                outcome["reward"] = aggregate(scores, self._config.reward.aggregate)


def _response(outcome: Outcome) -> Response:
    text = outcome["response"]
    cut_off = outcome["cut_off"] or after_thought(text) is None
    return Response(
        outcome["step"], outcome["checkpoint"], outcome["sample"], text, None, None, outcome["reward"], cut_off
    )


def _with_vote(response: Response, grader: BuiltInGrader) -> Response:
    answer = grader.final_answer(response.text)
    return replace(response, answer=answer, vote=answer and grader.canonical(answer))


def _newest_checkpoints(config: SamplingConfig, scratch: RunFolder) -> tuple[ModelUnderTest, list[Checkpoint]]:
    """Newest first."""
    model = ModelUnderTest.find(config, scratch, base_is_named=bool(config.model))
    locations, asked = locate(config.checkpoints, scratch), config.sample
    base_step = [0] if model.base or 0 in locations else []
    trained = thinned(sorted(step for step, location in locations.items() if step and not _is_blend(location)))
    offered = trained[::-1] + (base_step if asked.include_base else [])
    if absent := set(asked.steps) - {*locations, *base_step}:
        raise UserError(f"there is no step {min(absent)} to sample from. The steps are {step_list(sorted(locations))}.")
    if asked.steps and asked.t not in (None, len(set(asked.steps))):
        raise UserError(f"t={asked.t}, but {len(set(asked.steps))} steps are named. Give one or the other.")
    if not asked.steps and len(offered) < (asked.t or 1):
        raise UserError(f"t={asked.t or 1}, and {len(offered)} checkpoints count: {step_list(offered) or 'none'}.")
    steps = sorted(set(asked.steps), reverse=True) or offered[: asked.t or Report.max_t]
    trajectory = Trajectory(model, config.eval.allow_pickle)
    trajectory.read({step: locations[step] for step in steps if step in locations})
    if trajectory.bad:
        raise UserError(next(iter(trajectory.bad.values())))
    return model, [trajectory.checkpoints[step] for step in steps]


def _is_blend(location: Location) -> bool:
    return isinstance(location.place, Path) and read_json_if_present(location.place / MANIFEST).get("kind") == "blend"
