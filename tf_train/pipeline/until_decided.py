"""`eval.until_decided`: score more of each task, round by round, until the report's own verdicts are decided."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tf_train.analysis.early_stopping import undecided
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import ACCURACY, LIKELIHOOD, TAKEOVER
from tf_train.config.per_task import is_scored_until_decided
from tf_train.config.schema import ABILITY_TASKS, Config, Report
from tf_train.errors import UserError
from tf_train.evaluation.sweep import Sweep
from tf_train.evaluation.workers.pool import WorkerPool
from tf_train.tasks.problem import Measure, Task
from tf_train.tasks.protocol import scores_given_text
from tf_train.terminal import listed, say, step_list, warn


def tasks_scored_whole(config: Config, tasks: Sequence[Task], guarded: Sequence[Task] = ()) -> list[str]:
    """Those that ask for `until_decided` and cannot have it. The user is told why."""
    reasons: dict[str, str] = {}
    if config.judge.model:
        answered = (task for task in tasks if Measure.ACCURACY in task.measures and not scores_given_text(task))
        judged = (task.name for task in answered if task.name not in ABILITY_TASKS)
        reasons |= dict.fromkeys(judged, "the judge gives its verdicts only after the sweep")
    if config.eval.watch and config.checkpoints:
        reasons |= {task.name: "a trainer that is watched may delete its checkpoints" for task in tasks}
    reasons |= {task.name: "the guard looks at each checkpoint only once" for task in guarded}
    asking = {task.name for task in tasks if is_scored_until_decided(config.eval, task.name, task.group)}
    # A group's score pools the problems of its members, so all must give the same share.
    whole_groups = {task.group for task in tasks if task.group and (task.name in reasons or task.name not in asking)}
    siblings = {task.name: f"another task of {task.group} is" for task in tasks if task.group in whole_groups}
    reasons = {name: reason for name, reason in (siblings | reasons).items() if name in asking}
    for reason in dict.fromkeys(reasons.values()):
        names = listed([name for name in reasons if reasons[name] == reason])
        say(f"Despite eval.until_decided, all problems of {names} are scored, since {reason}.")
    return list(reasons)


def score_until_decided(sweeps: Collection[Sweep], pool: WorkerPool, settings: Report) -> None:
    """Each has been run, the main run's first. All get the same problems, so that they can be compared."""
    if not any(sweep.is_partial for sweep in sweeps):
        return
    with ExitStack() as held:
        for sweep in sweeps:
            held.enter_context(sweep.folder.working("eval"))
            held.enter_context(sweep.keeping_checkpoints())
        stuck: set[str] = set()
        while sizes := _sizes_to_level(sweeps) or _sizes_of_next_look(sweeps, settings, stuck):
            say(f"Not decided yet. Going on to {', '.join(f'{n:,} problems of {name}' for name, n in sizes.items())}.")
            for sweep in sweeps:
                smaller = [name for name, subset in sweep.subsets.items() if subset.size < sizes.get(name, 0)]
                for name in smaller:
                    sweep.subsets[name].resize(sizes[name])
                if smaller:
                    sweep.score_more(pool)
    if not stuck and all(sweep.was_done for sweep in sweeps):
        say("Evaluation is already done: nothing is missing that a verdict needs.")


def _sizes_to_level(sweeps: Collection[Sweep]) -> dict[str, int]:
    sizes: dict[str, set[int]] = {}
    for sweep in sweeps:
        for name, subset in sweep.subsets.items():
            sizes.setdefault(name, set()).add(subset.size)
    return {name: max(own) for name, own in sizes.items() if len(own) > 1}


def _sizes_of_next_look(sweeps: Collection[Sweep], settings: Report, stuck: set[str]) -> dict[str, int]:
    """A task is added to `stuck` if one of its steps can get no more problems: all are compared on those they share."""
    sizes = {}
    for number, sweep in enumerate(sweeps):
        try:
            analysis = RunAnalysis(sweep.folder, replace(settings, trained_on={}) if number else settings)
        except UserError:
            if not sweep.failed:
                raise
            continue  # its failure is reported after the sweep
        still_open = undecided(analysis.series, analysis.advice)
        for name, subset in sweep.subsets.items():
            names = {name, *subset.tasks}
            if subset.size == subset.whole or name in stuck or not names & still_open:
                continue
            sizes[name] = subset.next_size
            own = (each for each in analysis.series.of(ACCURACY, LIKELIHOOD, TAKEOVER) if each.task in names)
            if gone := sorted({step for each in own for step in each.steps} - sweep.steps_at_hand):
                stuck.add(name)
                warn(
                    f"{name} stays undecided at {subset.size:,} problems, because step {step_list(gone)} can get no "
                    "more: it is gone, has failed or is left out of this sweep. Another out= starts without it."
                )
    return {name: size for name, size in sizes.items() if name not in stuck}
