"""What to keep in mind when reading a run's numbers, and how to get those that are missing."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain, groupby

import pandas as pd

from tf_train.analysis.accuracy import MMLU, MMLU_SUBJECTS
from tf_train.analysis.early_stopping import undecided
from tf_train.analysis.grid import Grid, counted
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import TAKEOVER
from tf_train.analysis.temporal import missing_rewards
from tf_train.analysis.uncertainty import EARLY_LEVEL
from tf_train.config.arguments import command
from tf_train.config.schema import ABILITY_TASKS
from tf_train.grading.custom import RIGHT_FROM
from tf_train.report.wording import Hint, percent
from tf_train.terminal import listed, step_list

_FEW_SAMPLES = 16
_RATES = {
    "cut_off": "of responses were cut off, at eval.max_tokens or in mid-thought",
    "no_answer": "of responses had no answer",
    "timed_out": "of answers ran past the grader's time limit and count as wrong",
    "prompt_truncated": "of prompts were too long and lost their start",
}


def notes(analysis: RunAnalysis, saved_steps: Collection[int]) -> list[str]:
    """A note that holds for several tasks stands once."""
    tasks_of, main, curves = defaultdict(list), set(analysis.main_tasks), dict(list(analysis.accuracy.groupby("task")))
    imported = analysis.state.imported
    steps = {*analysis.accuracy["step"], *analysis.scores.get("step", ())} if imported else set(saved_steps)
    said = list(dict.fromkeys(chain(*imported.notes.values(), _imported(analysis)))) if imported else []
    said += [*_scored_in_part(analysis), *_checkpoints(analysis)]
    for grid in (grid for grid in analysis.grids if grid.task in main):
        if unscored := sorted(steps - set(grid.steps)):
            way = "" if imported else f" {command('eval', out=analysis.run.path)} scores those that exist."
            said.append(
                f"{grid.task} is not scored at {len(unscored)} of the steps (first: {unscored[0]}), "
                f"and its last checkpoint here is step {grid.steps[-1]}.{way}"
            )
        curve = curves[grid.task].set_index("step").loc[grid.steps]
        more = chain(_power(grid, analysis), _graders(grid, analysis), _rates(curve))
        for note in chain(_gaps(grid, analysis), () if grid.task in ABILITY_TASKS else more):
            tasks_of[note].append(grid.task)
    said += _beyond_accuracy(analysis, steps)
    in_part = {part.task for part in analysis.logged_parts.values()}
    if whole := sorted(main - in_part - {grid.task for grid in analysis.grids}):
        said.append(
            f"{listed(whole)}: only the score of the whole task is known, so tests are unpaired and can miss a small "
            "change. Causes, forgotten problems and Temporal Sampling need per-problem results, as from lm-eval's "
            "--log_samples or lighteval's --save-details."
        )
    if unknown := [task for task in analysis.settings.tasks if task not in analysis.every_task]:
        said.append(f"report.tasks has no effect for {listed(unknown)}: this run has no such task.")
    phases = {*analysis.phases["phase"], *(phase.name for phase in analysis.state.training.trained)}
    if unknown := sorted(analysis.settings.trained_on.keys() - phases):
        said.append(f"report.trained_on has no effect for {listed(unknown)}: this run has no such phase.")
    targets, known = analysis.trained_on
    # A phase that has a task's name says what it trained on.
    labels = {phase.name: phase.label.lower() for phase in analysis.series.phases if not phase.blend}
    for phase in (
        each for each in labels if each not in known and labels[each] not in map(str.lower, targets.get(each, [each]))
    ):
        note = f"that phase {phase} trained on {listed([*targets[phase]])} is a guess. Set report.trained_on.{phase}."
        said += [note if analysis.continual else Hint(note)] * (len(main) > 1)
    return said + [type(note)(f"{listed(tasks)}: {note}") for note, tasks in tasks_of.items()]


def _scored_in_part(analysis: RunAnalysis) -> Iterator[str]:
    evaluated, shares = analysis.state.evaluation.evaluated, defaultdict(list)
    counts = {each.task: len(each.ids) for each in analysis.texts if each.is_partial}
    counts |= {grid.task: len(grid.problems) for grid in analysis.grids if grid.is_partial}
    counts |= {each.task: int(each.count) for each in analysis.series.of(TAKEOVER) if each.is_partial}
    still_open = undecided(analysis.series, analysis.advice) if counts else set()
    for name in (name for name in analysis.all_tasks if name in counts):
        whole = sum(evaluated[task].problems for task in analysis.groups.get(name, [name]))
        shares[name not in still_open].append(f"{counts[name]:,} of the {whole:,} problems of {name}")
    reasons = {
        True: f"Scoring stopped because the verdicts are decided, at a margin of {analysis.settings.margin:g}",
        False: "The verdicts are not all decided yet, and `tf-train eval` goes on as long as it has every step",
    }
    for is_decided, parts in shares.items():
        yield (
            f"{listed(parts, len(parts))} are scored, chosen at random. {reasons[is_decided]}. To allow for looking "
            f"several times, changes have {1 - EARLY_LEVEL:.0%} intervals. Before you compare with published scores, "
            "repeat the command with eval.until_decided=false, which scores the rest."
        )


def _beyond_accuracy(analysis: RunAnalysis, steps: set[int]) -> Iterator[str]:
    evaluated = analysis.state.evaluation.evaluated
    for measure, table in (("likelihood", analysis.likelihood), ("drift", analysis.drift)):
        for task, rows in table.groupby("task"):
            if unscored := sorted(steps - set(rows["step"])):
                what = task if task == measure else f"the {measure} of {task}"
                yield (
                    f"{what} is not known at {len(unscored)} of the steps (first: {unscored[0]}). "
                    f"{command('eval', out=analysis.run.path)} scores those that exist."
                )
            count = rows["texts" if measure == "likelihood" else "prompts"].iloc[0]
            if task in evaluated and count < evaluated[task].asked:
                yield f"{task}: only the {count:,} texts that every step has are compared."
    for group, members in analysis.groups.items():
        known_size = MMLU_SUBJECTS if group == MMLU else None
        size = evaluated[members[0]].group_size if members[0] in evaluated else known_size
        if size and len(members) < size:
            yield f"{group} has only {len(members)} of its {size} tasks here, unlike published scores."


def _imported(analysis: RunAnalysis) -> Iterator[str]:
    for source, names in analysis.lost_files.items():
        yield f"outcomes/ has lost {listed(names, 2)}, so results from {source} are missing here. Import it again."
    if analysis.logged_parts:
        name, first = min(analysis.logged_parts.items())
        yield (
            f"{listed(sorted(part.task for part in analysis.logged_parts.values()))}: only a part of the problems was "
            f"logged (first: {first.logged:,} of {first.scored:,}, at step {first.step}). The task keeps its tool's "
            f"score, with the part's beside it in accuracy.csv. Other tables have the part alone, as '{name}'."
        )
    if len(analysis.scores):
        yield from _scores_not_shown(analysis.scores, analysis.accuracy)


def _scores_not_shown(scores: pd.DataFrame, accuracy: pd.DataFrame) -> Iterator[str]:
    both = scores.merge(accuracy[["task", "step", "accuracy"]], "left", ["task", "step"], suffixes=("", "_shown"))
    if len(unused := both[both["accuracy_shown"].isna()]):
        first = unused.iloc[0]
        yield (
            f"{len(unused):,} scores of whole tasks are left out (first: {first['task']} at step {first['step']}). "
            "The task has outcomes at other steps, and these are not known to be on the same problems."
        )
    if len(other := both[(both["accuracy"] - both["accuracy_shown"]).abs() >= 0.0005]):
        first = other.iloc[0]
        yield (
            f"{len(other):,} accuracies differ from their tool's (first: {first['task']} at step {first['step']}, "
            f"{percent(first['accuracy_shown'])} here and {percent(first['accuracy'])} there). Ours count the stored "
            "outcomes, on the problems that all steps have. scores.parquet has the tool's."
        )


def _checkpoints(analysis: RunAnalysis) -> Iterator[str]:
    sweep, scored, steps_of = analysis.state.evaluation.sweep, analysis.steps, defaultdict(list)
    for step in sorted(scored & sweep.doubts.keys()):
        for doubt in sweep.doubts[step]:
            steps_of[doubt].append(step)
    yield from (f"the checkpoint at step {step_list(steps)} {doubt}." for doubt, steps in steps_of.items())
    yield from sweep.remarks
    for step in sorted(scored & sweep.failed.keys()):
        yield f"step {step} has outcomes, but the last sweep could not score it: {sweep.failed[step]}"
    faults = {(fault, each.task) for each in analysis.series.series.values() for fault in each.faults.values()}
    told = {each.change.doubt for each in analysis.summaries}
    for fault, pairs in groupby(sorted(faults), lambda pair: pair[0]):
        note = f"do not rely on the results of {listed([task for _, task in pairs])}: {fault}."
        yield Hint(note) if fault in told else note


def _rates(curve: pd.DataFrame) -> Iterator[str]:
    for rate, meaning in _RATES.items():
        if not (shares := curve[rate]).max() > 0:
            continue
        most = "under 0.1%" if percent(shares.max()) == percent(0) else percent(shares.max())
        text, worst = f"{most} {meaning}", shares.iloc[::-1].idxmax()
        if percent(shares.min()) == percent(shares.max()):
            yield f"{text}."
        else:
            others = shares.drop(worst)
            yield f"at step {worst}, {text}. At the other steps it is {_span(others.min(), others.max())}."
    if steps := list(curve.index[curve["at_chance"].astype(bool)]):
        where = "any step" if len(steps) == len(curve) else f"step {step_list(steps)}"
        yield f"not clearly above chance ({percent(curve['chance'].iloc[0])}) at {where}, so answers flip by luck."


def _span(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys([percent(low), percent(high)]))


def _gaps(grid: Grid, analysis: RunAnalysis) -> Iterator[str]:
    if grid.left_out:
        yield (
            f"{grid.left_out:,} problems are left out, because they are missing at some step. The other "
            f"{len(grid.problems):,} are compared."
        )
    if grid.steps_left_out:
        yield f"step {step_list(grid.steps_left_out)} is left out, because it has too few of the problems."
    if ungraded := sum(analysis.ungraded.get(task, 0) for task in analysis.groups.get(grid.task, [grid.task])):
        yield f"{ungraded:,} outcomes have no grade. They are missing, and not counted as wrong."
    if grid.has_answers.any() and not grid.has_answers.all():
        yield f"no answers are recorded at step {step_list(list(grid.steps[~grid.has_answers]))}, so it cannot vote."
    if grid.has_partial_credit:
        yield Hint(
            "answers get partial credit. Accuracy, verdicts and advice use the mean score. Where single problems are "
            f"counted as right or wrong, a score of {RIGHT_FROM} or more is right."
        )
    if not grid.has_base:
        yield "the base model (step 0) is not scored, so changes count from the first checkpoint."


def _power(grid: Grid, analysis: RunAnalysis) -> Iterator[str]:
    places = counted(grid, analysis.settings.checkpoints)
    if not places:
        return
    if grid.task in analysis.thinned:
        yield Hint(
            f"forgotten problems and Temporal Sampling count {len(places)} evenly spaced checkpoints: "
            f"{step_list(list(grid.steps[places]))}."
        )
    samples, more = int(grid.drawn[:, places].min()), f"eval.samples={max(_FEW_SAMPLES, len(places))}"
    noise = analysis.forgetting.set_index("task").get("engine_noise", {}).get(grid.task)
    if pd.notna(noise):
        yield (
            f"{percent(noise)} of the last checkpoint's outcomes flipped when it was scored again. That is the "
            "engine's own noise."
        )
    elif grid.drawn[:, places].max() == 1:
        ways = f"For generated answers, {more} allows both. eval.recheck=true measures the engine's own noise."
        yield Hint(
            "with one outcome a problem, no single problem can be named as forgotten, and luck alone cannot be "
            f"measured. {'More samples would allow both.' if analysis.state.imported else ways}"
        )
    elif samples < max(_FEW_SAMPLES, len(places)):
        floor = f", and measuring luck alone needs {len(places)}" if samples < len(places) else ""
        yield Hint(f"with as few as {samples} samples, few forgotten problems can be named{floor}. {more} would do.")


def _graders(grid: Grid, analysis: RunAnalysis) -> Iterator[str]:
    rows, places = grid.rows, counted(grid, analysis.settings.checkpoints)
    if grid.awaiting_judge:
        yield (
            f"{grid.awaiting_judge:,} answers await the judge, so the rules alone count at every step. `tf-train "
            "grade` goes on."
        )
    elif (rows["judge_correct"] == 1).any() and rows["rule_correct"].notna().any():
        accepted = int(((rows["judge_correct"] == 1) & (rows["rule_correct"] == 0)).sum())
        yield (
            f"the judge accepted {accepted:,} answers that the rules rejected. rule_accuracy in accuracy.csv is "
            "without them."
        )
    if unread := int((rows["judged"] & rows["judge_correct"].isna() & (rows["rule_correct"] == 0)).sum()):
        yield (
            f"{unread:,} answers have no verdict from the judge, which could not read them. The rules' verdict stands."
        )
    if places and rows["reward"].notna().any():
        if reason := missing_rewards(grid, places):
            yield Hint(f"there is no Best-of-N, because {reason}.")
        elif lacking := int(rows["reward"][rows["cell"] % len(grid.steps) >= places[0]].isna().sum()):
            yield (
                f"{lacking:,} responses have no reward, as when they are too long for its model. Best-of-N "
                "ranks them last."
            )
    elif places and grid.drawn.max() > 1 and not analysis.state.imported:
        yield Hint("Best-of-N needs rewards: `tf-train grade reward.model=log_prob`, or a reward model.")
