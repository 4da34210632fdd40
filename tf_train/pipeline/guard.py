"""`guard.tasks`: score each checkpoint while the run trains, and stop it once a loss is established."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import pandas as pd

from tf_train.analysis.advice import failures
from tf_train.analysis.change import FAIL
from tf_train.analysis.early_stopping import first_alarm
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.stored_run import StoredRun
from tf_train.checkpoints.checkpoint import saved_steps, step_folder
from tf_train.config.per_task import settings_for
from tf_train.config.schema import ABILITIES, Config
from tf_train.errors import UserError, did_you_mean
from tf_train.results.schema import DRIFT_RESPONSES, IDENTITY, LIKELIHOODS, OUTCOMES
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import GuardStop
from tf_train.runtime import stop_request
from tf_train.tasks.catalog import RETENTION, distinct_sources, name_of
from tf_train.tasks.problem import Measure, Task
from tf_train.terminal import say, warn
from tf_train.training import checkpoint_commit
from tf_train.training.phase import Decision

_MOST_UNSCORED = 2  # checkpoints that a trainer may be ahead of GPUs that were set aside for scoring
_SECONDS_BETWEEN_LOOKS = 1.0
_FEWEST_PROBLEMS = 20


def is_stopped(config: Config, run: RunFolder) -> bool:
    """By the guard that this command has. Another guard judges the stored scores anew."""
    stop = run.state.guard
    return bool(stop and (stop.tasks, stop.margin) == (_names(config), config.report.margin))


def announce(stop: GuardStop, run: RunFolder) -> None:
    keep = f"Keep step {stop.keep}: {step_folder(run, stop.keep)}" if stop.keep else "Keep the base model"
    say(
        f"The guard stopped training after step {stop.last_step}. At step {stop.step}: {stop.evidence}. {keep}. "
        "To train on without the guard, repeat the command with 'guard.tasks=[]'."
    )


def find_stop(series: RunSeries, steps: Sequence[int], looks: int, tasks: list[str]) -> GuardStop | None:
    """As if training had ended with the last of `steps`."""
    if not (alarm := first_alarm(series, steps, looks)):
        return None
    checks, keep = alarm
    task, evidence = checks.with_status(FAIL)[0].task, f"it {failures([checks], ' and ')}"
    return GuardStop(checks.step, steps[-1], task, keep, evidence, tasks, series.margin)


def guarded_tasks(config: Config, tasks: Sequence[Task]) -> list[Task]:
    guarded: dict[str, Task] = {}
    for name in _names(config):
        if not (own := [task for task in tasks if name in (task.name, name_of(task.source))]):
            raise UserError(f"guard.tasks: there is no task {name}.{did_you_mean(name, [each.name for each in tasks])}")
        guarded |= {task.name: task for task in own}
    for task in (each for each in guarded.values() if not each.group):
        if (count := len(task.problems[: settings_for(config.eval, task.name).limit])) < _FEWEST_PROBLEMS:
            warn(f"guard.tasks: {task.name} has only {count} problems, on which a loss can hardly be established.")
    return list(guarded.values())


def _names(config: Config) -> list[str]:
    suites = (
        distinct_sources([each], config.eval) if each in (RETENTION, ABILITIES) else [each]
        for each in config.guard.tasks
    )
    return sorted({name_of(source) for sources in suites for source in sources})


class Guard:
    """Judges the stored scores of whole checkpoints, against the model that the run started from."""

    def __init__(
        self, config: Config, run: RunFolder, tasks: Sequence[Task], start: int, planned: Sequence[int]
    ) -> None:
        steps, every = config.eval.steps, config.eval.every
        scored = [step for step in (start, *planned) if step in steps or (step % every == 0 if every else not steps)]
        if start and start not in scored:
            raise UserError(f"the guard compares with step {start}, where this branch starts. Add it to eval.steps.")
        self.looks_at = [step for step in scored if step != start]
        self._config, self._run, self._tasks, self._start = config, run, tasks, start
        self._alarm: GuardStop | None = None
        self._judged: set[int] = set()
        if set(self.looks_at) <= set(planned[-1:]):
            warn("the guard has nothing to look at before training ends. Lower train.save_every.")

    def unjudged(self) -> list[int]:
        return sorted(set(saved_steps(self._run)).intersection(self.looks_at) - self._judged)

    def has_found_loss(self) -> bool:
        if self._alarm or not self.unjudged():
            return bool(self._alarm)
        unasked = {name for name, task in self._run.state.evaluation.evaluated.items() if task.not_checked}
        if not (tasks := [task for task in self._tasks if task.name not in unasked]):
            warn("the guard has nothing to look at, since the model lacks every ability in guard.tasks.")
            self._judged = set(self.looks_at)
            return False
        whole = set.intersection(*map(self._whole_steps, tasks)) & {self._start, *self.looks_at}
        if self._start not in whole:
            return False
        self._judged = whole
        names = [task.name for task in tasks]

        def select(rows: pd.DataFrame) -> pd.DataFrame:
            """The run's start becomes step 0."""
            rows = rows[rows["task"].isin(names) & rows["step"].isin(whole)]
            return rows.assign(step=rows["step"].replace(self._start, 0))

        series = StoredRun(self._run, self._config.report.margin, select).series
        if stop := find_stop(series, sorted(whole - {self._start}), len(self.looks_at), _names(self._config)):
            self._alarm = replace(stop, keep=stop.keep or self._start)
        return bool(stop)

    def record_stop(self) -> None:
        assert self._alarm
        stop = replace(self._alarm, last_step=checkpoint_commit.last_step(self._run))
        self._run.save_guard_stop(stop)
        announce(stop, self._run)

    def _whole_steps(self, task: Task) -> set[int]:
        """A part of a checkpoint's problems would be one more look."""
        if not (own := self._run.state.evaluation.evaluated.get(task.name)):
            return set()
        is_graded, is_written = (each in task.measures for each in (Measure.ACCURACY, Measure.BEHAVIOUR))
        store = OutcomeStore(self._run, OUTCOMES if is_graded else DRIFT_RESPONSES if is_written else LIKELIHOODS)
        counts = store.load(IDENTITY, [task.name])["step"].value_counts()
        return set(counts.index[counts >= own.problems * (own.samples if is_graded else 1)])


class AlternatingSupervisor:
    """For devices that training and scoring share. On GPUs the trainer ends at each checkpoint, to free them."""

    def __init__(self, guard: Guard, score: Callable[[], None], needs_the_gpus: bool) -> None:
        self.looks_at, self._guard, self._score, self._needs_the_gpus = guard.looks_at, guard, score, needs_the_gpus

    def may_start(self) -> bool:
        if is_lost := self._look():
            self._guard.record_stop()
        return not is_lost

    def decide(self, is_waiting: bool) -> Decision:
        return Decision.END if is_waiting and (self._needs_the_gpus or self._look()) else Decision.GO_ON

    def _look(self) -> bool:
        if self._guard.unjudged():
            self._score()
        return self._guard.has_found_loss()


class ConcurrentSupervisor:
    """For GPUs that are set aside: another process scores, and the trainer waits only if that falls behind."""

    def __init__(self, guard: Guard, check_scoring: Callable[[], None]) -> None:
        self.looks_at, self._guard, self._check_scoring = guard.looks_at, guard, check_scoring
        self._next_look = 0.0

    def may_start(self) -> bool:
        self._next_look = 0.0
        while (decision := self.decide(is_waiting=True)) is Decision.WAIT:
            stop_request.honour()
            time.sleep(0.2)
        if decision is Decision.END:
            self._guard.record_stop()
        return decision is Decision.GO_ON

    def decide(self, is_waiting: bool) -> Decision:
        if (started := time.monotonic()) >= self._next_look:
            self._check_scoring()
            if self._guard.has_found_loss():
                return Decision.END
            # Reading a large run's scores takes a while, which should stay a small share of the time.
            self._next_look = time.monotonic() + max(_SECONDS_BETWEEN_LOOKS, 10 * (time.monotonic() - started))
        return Decision.WAIT if is_waiting and len(self._guard.unjudged()) >= _MOST_UNSCORED else Decision.GO_ON
