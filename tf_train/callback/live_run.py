"""The run folder that a trainer fills: `tf-train eval`, one save at a time."""

import gc
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.stored_run import StoredRun
from tf_train.callback.refusals import check_folders
from tf_train.callback.starting_model import StartingModel
from tf_train.checkpoints.lineage import first_difference, losses_in
from tf_train.checkpoints.locations import Location, locate
from tf_train.checkpoints.trajectory import Trajectory, select_steps
from tf_train.config.compose import compose_keywords
from tf_train.config.schema import Guard
from tf_train.config.stages import SweepConfig
from tf_train.engines.hf.live import LiveModel
from tf_train.engines.resources import EngineDefaults, WorkerResources
from tf_train.errors import RunError, UserError
from tf_train.evaluation import history
from tf_train.evaluation.one_training import check_can_hold_sweep
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.workers.live_pool import LivePool
from tf_train.pipeline import report
from tf_train.pipeline.evaluate import settle_eval_command
from tf_train.pipeline.guard import find_stop, guarded_tasks
from tf_train.pipeline.report import swept_path
from tf_train.pipeline.scoring import find_tasks
from tf_train.pipeline.settings.remember import remember_evaluation, remember_report
from tf_train.pipeline.settings.settle import decided_engine_and_dtype, run_folder
from tf_train.pipeline.settings.trust import note_named, require_trust, task_risks
from tf_train.report.describe import describe_checks
from tf_train.results.store import stored_weights
from tf_train.runtime.machine import Machine
from tf_train.tasks.catalog import name_of
from tf_train.tasks.drift_prompts import DRIFT
from tf_train.terminal import say, step_list, warn


@dataclass(frozen=True)
class Feedback:
    """What the trainer is told of one step."""

    measures: dict[str, float] = field(default_factory=dict)
    stops: bool = False


class LiveRun:
    """Whatever can be refused before the first step is refused as this is built."""

    def __init__(self, keys: Mapping[str, Any], stops: bool, trainer: Any) -> None:
        self._folder = Path(trainer.args.output_dir).expanduser().absolute()
        request = compose_keywords({**keys, "checkpoints": str(self._folder)})
        check_folders(run := run_folder(request.config), self._folder)
        settings = settle_eval_command(request, [DRIFT])
        config = replace(settings.config, checkpoints=str(self._folder))
        note_named(request)
        require_trust(task_risks(config.tasks, config.eval), request, run)
        check_can_hold_sweep(config.checkpoints, run)
        tasks = find_tasks(settings, config.eval, None)
        self._run, self._settings, self._stops, self._live = run, settings, stops, LiveModel(trainer.model)
        resources = self._resources()
        model = StartingModel(trainer, self._live, run, resources.dtype).find(request.config.model)
        assert model.base
        self._config = replace(config, model=model.base.name)
        self._sweep = Sweep(SweepConfig.of(config), run, tasks, model, resources, [task.name for task in tasks])
        self._pool = LivePool(resources, self._live)
        self._last = trainer.state.max_steps
        self._looks = self._count_looks(trainer.args, trainer.state)
        self._names = sorted(map(name_of, config.tasks))
        if stops:
            self._check_guard(trainer.args)

    def begin(self, state: Any) -> Feedback:
        """Scores the base, and the checkpoint that training resumes from."""
        run, step = self._run, state.global_step
        with run.working("eval"):
            last_kept = self._last_kept(state)
            earlier = self._elsewhere(step, last_kept)
            if stale := self._scored_steps(after=last_kept):
                warn(
                    f"training starts again from step {step}, so the results of step {step_list(stale)} are of a "
                    "training that was given up. They leave the report."
                )
            remember_evaluation(self._config, run)
            remember_report(self._config.report, self._settings.compared, run)
            history.record_left_over(run, {})
            present = locate(str(self._folder), run, may_be_empty=True)
            history.record_left_over(run, {n: each.stamp() for n, each in present.items() if n > step})
            run.save_guard_stop(None)
            self._sweep.follow_trainer(last_kept, earlier)
            self._score(self._saved(step) if step in present and self._is_wanted(step) else None)
        if stale and run.report.exists():
            report.refresh(run)
        if failure := self._sweep.failed.get(0):
            raise failure
        for name, why in self._series([]).lacking.items():
            warn(f"{name} is not {'guarded' if self._stops else 'checked'}, since {why}.")
        return self._feedback(step, self._scored_steps())

    def score_saved(self, state: Any) -> Feedback:
        """Without a guard, a checkpoint that cannot be scored is no reason to end someone's training."""
        if not self._is_wanted(step := state.global_step):
            return Feedback()
        try:
            with self._run.working("eval"):
                self._live.saved_in = Path(str(location := self._saved(step)))
                self._score(location)
            if (failure := self._sweep.failed.get(step)) and self._stops:
                raise failure
            return Feedback() if failure else self._feedback(step, [step])
        except (UserError, RunError, OSError) as error:
            if self._stops:
                raise RunError(f"step {step} is saved, but the guard cannot judge it: {error}") from None
            warn(f"step {step} is not scored: {error}")
            return Feedback()

    def end(self) -> Feedback:
        try:
            report.publish(self._run, self._config.report, self._settings.compared, show=lambda _: None)
            self._sweep.raise_if_incomplete()
        except (UserError, RunError, OSError) as error:  # the script has yet to save its model
            warn(str(error))
        return Feedback()

    def _resources(self) -> WorkerResources:
        engine, dtype = decided_engine_and_dtype(self._run)
        settings, device = self._settings.config.eval, self._live.model.device
        if (settings.engine or engine or "transformers") != "transformers":
            raise UserError(
                f"{self._run.path} is scored with vLLM, and the callback with transformers. One curve must not mix "
                "the two. Choose another out=."
            )
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        machine = Machine(int(bool(gpu_bytes)), torch.get_num_threads(), planned_gpu_bytes=gpu_bytes)
        alone = replace(settings, workers=None, gpus_per_worker=None)
        return WorkerResources.of(alone, machine, EngineDefaults("transformers", dtype))

    def _check_guard(self, args: Any) -> None:
        if judge := self._config.judge.model:
            raise UserError(f"{self._run.path} is graded by the judge {judge}, for which stop=True cannot wait.")
        guarded_tasks(replace(self._config, guard=Guard(self._config.tasks)), self._sweep.tasks)
        if self._looks == 1:
            warn("the guard has nothing to look at before training ends. Lower save_steps.")
        elif args.save_total_limit == 1:
            warn("save_total_limit=1 deletes the last good checkpoint before the guard sees a loss. Set 2 or more.")

    def _count_looks(self, args: Any, state: Any) -> int:
        """Of the whole training, whichever step it resumes from."""
        strategy = args.eval_strategy if args.save_strategy == "best" else args.save_strategy
        if strategy == "epoch":  # where each ends is not known here, so those that are not scored count too
            return max(1, math.ceil(state.num_train_epochs))
        every = int(state.eval_steps if args.save_strategy == "best" else state.save_steps) or self._last
        saves = {*range(every, self._last, every), self._last}
        if absent := sorted(set(self._config.eval.steps) - {0, *saves}):
            raise UserError(f"eval.steps: step {absent[0]} is not saved. The trainer saves {step_list(sorted(saves))}.")
        return sum(map(self._is_wanted, saves)) or 1

    def _is_wanted(self, step: int) -> bool:
        settings = self._config.eval
        return bool(select_steps({step: self._saved(step)}, settings.steps, settings.every, step < self._last))

    def _saved(self, step: int) -> Location:
        return Location(step, self._folder / f"checkpoint-{step}")

    def _scored_steps(self, after: int = 0) -> list[int]:
        return sorted(step for step in dict(stored_weights(self._run)) if step > after)

    def _last_kept(self, state: Any) -> int:
        """The newest step whose stored results, if it has any, lead to the weights that training goes on from."""
        step, known = state.global_step, self._run.state.evaluation.sweep.losses
        if (apart := first_difference(known, losses_in(state.log_history))) is not None:
            return max((each for each in known if each < apart), default=0)
        if step and (scored := dict(stored_weights(self._run)).get(step)):
            with suppress(UserError, OSError):
                return step if Trajectory(self._sweep.model).examine(step, self._saved(step)).weights == scored else 0
        return step

    def _elsewhere(self, step: int, last_kept: int) -> dict[int, Location]:
        """The scored checkpoints that lie in a folder which the trainer used before this one."""
        run, before = self._run, self._run.state.checkpoints
        scored = self._scored_steps()
        if scored and before != str(self._folder) and (not step or last_kept < step):
            raise UserError(
                f"{run.path} holds the results of another training, from {before}, and a run is one training. "
                "Choose another out=."
            )
        found = locate(before, run, may_be_empty=True) if scored else {}
        kept = {n: each for n, each in found.items() if n in scored and n <= last_kept}
        return {n: each for n, each in kept.items() if not Path(str(self._saved(n))).exists()}

    def _score(self, location: Location | None) -> None:
        try:
            with self._pool:
                self._sweep.score_saved(self._pool, location)
        finally:
            self._live.saved_in = None
            if torch.cuda.is_initialized():  # the engine's cache must not crowd the next training step
                gc.collect()
                torch.cuda.empty_cache()

    def _series(self, steps: Collection[int]) -> RunSeries:
        names = [task.name for task in self._sweep.tasks]
        return StoredRun(
            self._run,
            self._config.report.margin,
            lambda rows: rows[rows["task"].isin(names) & rows["step"].isin([0, *steps])],
        ).series

    def _feedback(self, step: int, unjudged: Collection[int]) -> Feedback:
        series = self._series([step])
        means = {f"forgetting/{each.measure}/{each.task}": each.means.get(step) for each in series.series.values()}
        measures = {name: value for name, value in means.items() if value is not None and math.isfinite(value)}
        if step and measures:
            say(describe_checks(series.checks(step), f"Step {step}", in_full=False).sentence)
        return Feedback(measures, stops=self._stops and bool(unjudged) and self._guard_stops(step, unjudged, series))

    def _guard_stops(self, step: int, unjudged: Collection[int], series: RunSeries) -> bool:
        """`series` has only `step`. Where that shows a loss, the earlier ones are read to say which to keep."""
        if list(unjudged) == [step] and not find_stop(series, [step], self._looks, self._names):
            return False
        steps = [each for each in self._scored_steps() if each not in self._sweep.failed]
        if not (steps and (stop := find_stop(self._series(steps), steps, self._looks, self._names))):
            return False
        self._run.save_guard_stop(replace(stop, last_step=step))
        keep = "Keep the base model"
        if stop.keep:
            path = swept_path(self._run, stop.keep)
            keep = f"Keep step {stop.keep}: {path}" if path else f"Step {stop.keep} showed no loss, but is deleted"
        say(
            f"The guard stops training after step {step}. At step {stop.step}: {stop.evidence}. {keep}. "
            "To train on, resume with stop=False."
        )
        return True
