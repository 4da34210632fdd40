"""`eval.until_decided`: score more of each task, round by round, until the report's own verdicts are decided."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tf_train.config.per_task import settings_for
from tf_train.config.schema import Config, Report
from tf_train.errors import UserError
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.report.run_analysis import RunAnalysis
from tf_train.tasks.problem import Measure, Task
from tf_train.tasks.protocol import is_scored
from tf_train.terminal import say


def tasks_scored_whole(config: Config, tasks: Sequence[Task], guarded: Sequence[Task] = ()) -> dict[str, str]:
    """Those that ask for `until_decided` and cannot have it, with the reason."""
    reasons = {}
    if config.judge.model:
        answered = (task for task in tasks if Measure.ACCURACY in task.measures and not is_scored(task))
        reasons |= {task.name: "the judge gives its verdicts only after the sweep" for task in answered}
    reasons |= {task.name: "the guard looks at each checkpoint only once" for task in guarded}
    asking = {task.name for task in tasks if settings_for(config.eval, task.name, task.group).until_decided}
    return {name: reason for name, reason in reasons.items() if name in asking}


def announce_scored_whole(reasons: dict[str, str]) -> None:
    for reason in dict.fromkeys(reasons.values()):
        names = ", ".join(name for name in reasons if reasons[name] == reason)
        say(f"Despite eval.until_decided, all problems of {names} are scored, since {reason}.")


def score_until_decided(sweeps: Collection[Sweep], pool: WorkerPool, settings: Report) -> None:
    """Each has been run, the main run's first. All get the same problems, so that they can be compared."""
    if not any(sweep.is_partial for sweep in sweeps):
        return
    with ExitStack() as held:
        for sweep in sweeps:
            held.enter_context(sweep.folder.working("eval"))
            held.enter_context(sweep.keeping_checkpoints())
        while sizes := _sizes_to_level(sweeps) or _sizes_of_next_look(sweeps, settings):
            say(f"Not decided yet. Going on to {', '.join(f'{n:,} problems of {name}' for name, n in sizes.items())}.")
            for sweep in sweeps:
                smaller = [name for name, subset in sweep.subsets.items() if subset.size < sizes.get(name, 0)]
                for name in smaller:
                    sweep.subsets[name].resize(sizes[name])
                if smaller:
                    sweep.score_more(pool)
    if all(sweep.was_done for sweep in sweeps):
        say("Evaluation is already done: nothing is missing that a verdict needs.")


def _sizes_to_level(sweeps: Collection[Sweep]) -> dict[str, int]:
    sizes: dict[str, set[int]] = {}
    for sweep in sweeps:
        for name, subset in sweep.subsets.items():
            sizes.setdefault(name, set()).add(subset.size)
    return {name: max(own) for name, own in sizes.items() if len(own) > 1}


def _sizes_of_next_look(sweeps: Collection[Sweep], settings: Report) -> dict[str, int]:
    sizes = {}
    for number, sweep in enumerate(sweeps):
        try:
            undecided = RunAnalysis(sweep.folder, replace(settings, trained_on={}) if number else settings).undecided
        except UserError:
            if not sweep.failed:
                raise
            continue  # its failure is reported after the sweep
        for name in sorted(undecided & sweep.subsets.keys()):
            if (subset := sweep.subsets[name]).size < subset.whole:
                sizes[name] = subset.next_size
    return sizes
