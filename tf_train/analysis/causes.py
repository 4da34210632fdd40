"""The likeliest cause of each kind of loss, with its evidence and examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tf_train.analysis.change import Change
from tf_train.analysis.drift import Responses
from tf_train.analysis.likelihood import ScoredTexts
from tf_train.analysis.series import Series
from tf_train.analysis.takeover import main_signs, newly_signed, repeats_itself, risen_signs, signs_of
from tf_train.grading.rules.extraction import marked_answer
from tf_train.grading.rules.prose import contains
from tf_train.grading.rules.verbal import stated_passage
from tf_train.prompting.responses import after_thought
from tf_train.results.schema import IDENTITY
from tf_train.results.store import OutcomeStore
from tf_train.tasks.abilities.rules import RUNS_ON
from tf_train.tasks.competitions import statement_in

FORMAT = "the training format took over"
FORM = "the answer is there, but not in the form that the metric wants"
RUN_ON = "responses run on or repeat"
DIVERSITY = "the model is less diverse"
WRONG = "the answers are simply wrong"
UNKNOWN = "cause unknown"

_FEWEST_LOST = 3
_MOST_EXAMPLES = 3
_CONCLUSION = 200  # characters at the end of a response. Further up, the reference may be a step of the working
_EVIDENCE = {
    FORM: "hold the reference near their end, and are graded wrong all the same",
    RUN_ON: "are now cut off, or repeat themselves",
    WRONG: "give another answer",
}
_MOST_PROBLEMS, _MOST_SAMPLES = 1000, 2
_TEXTS = ["question", "response", "answer", "reference", "correct", "cut_off", "choice_log_probs"]


@dataclass(frozen=True)
class ResponsePair:
    problem_id: str
    question: str
    before: str
    after: str
    reference: str = ""
    task: str = ""  # where it is a graded problem. Of a group, the member


@dataclass(frozen=True)
class Cause:
    name: str
    evidence: str
    examples: list[ResponsePair] = field(default_factory=list)


def cause_of_less_diversity(fall: Change, accuracy: Series) -> Cause:
    grid, end = accuracy.grid, accuracy.place[fall.to_step]
    assert grid
    evidence = (
        f"{fall.series.metric} fell from {fall.before:.1%} to {fall.after:.1%}, while Pass@1 went from "
        f"{grid.solved[:, 0].mean():.1%} to {grid.solved[:, end].mean():.1%}."
    )
    change = fall.series.differences(0, fall.to_step)

    def solved(number: int, at: int) -> str:
        return f"Right in {grid.right[number, at]} of {grid.drawn[number, at]} samples."

    examples = [
        ResponsePair(grid.problems[n], "", solved(n, 0), solved(n, end), task=grid.task)
        for n in np.lexsort([-grid.solved[:, 0], change])[:_MOST_EXAMPLES]
        if change[n] < 0
    ]
    return Cause(DIVERSITY, evidence, examples)


def cause_of_takeover(responses: Responses) -> Cause:
    own, base, affected = responses.own, responses.base, np.flatnonzero(responses.affected)
    evidence = f"At step {responses.step}, {len(affected):,} of {len(own):,} responses {responses.description}."
    examples = [
        ResponsePair(own["problem_id"][n], own["question"][n], base["response"][n], own["response"][n])
        for n in affected[:_MOST_EXAMPLES]
    ]
    return Cause(FORMAT if responses.is_of_format else RUN_ON, evidence, examples)


def cause_of_worse_likelihood(task: ScoredTexts, step: int) -> Cause:
    """No response is written, so none says why."""
    place = list(task.steps).index(step)
    bits = task.nats / np.log(2) / task.sizes[:, None]
    rises = task.nats[:, place] - task.nats[:, 0]
    examples = [
        ResponsePair(task.ids[n], task.texts[n], *(f"{bits[n, at]:.2f} bits per byte" for at in (0, place)))
        for n in np.argsort(bits[:, 0] - bits[:, place], kind="stable")[:_MOST_EXAMPLES]
    ]
    at_first_token = (task.first_nats[:, place] - task.first_nats[:, 0]).sum() / rises.sum()
    if at_first_token > 0.5 and task.tokens[:, 0].mean() > 4:
        evidence = f"{min(at_first_token, 1):.0%} of the rise is at the first token, so it would begin in another way."
        return Cause(FORMAT, evidence, examples)
    evidence = (
        f"{int((rises > 0).sum()):,} of {len(rises):,} texts became less likely, and the right tokens fell in rank, "
        "so it is more than a change of confidence."
    )
    return Cause(UNKNOWN, evidence, examples)


def causes_of_falls(falls: Sequence[Change], store: OutcomeStore) -> Iterator[Cause]:
    """For falls in accuracy, from the responses at both ends, in one pass over the store. Of many, a seeded sample."""
    if not falls:
        return
    keys = list(map(_sampled_problems, falls))
    tasks, problems = (sorted({name for own in keys for name in own[column]}) for column in ("task", "problem_id"))
    steps = sorted({step for fall in falls for step in (fall.from_step, fall.to_step)})
    rows = store.load([*IDENTITY, *_TEXTS], tasks, steps, problems, range(_MOST_SAMPLES)).dropna(subset="correct")
    rows = rows.assign(question=rows["question"].fillna("").map(statement_in), correct=rows["correct"].astype(bool))
    for fall, own in zip(falls, keys, strict=True):
        before, after = (
            own.merge(rows[rows["step"] == step]).set_index(["task", "problem_id", "sample"])
            for step in (fall.from_step, fall.to_step)
        )
        before, after = before.align(after, join="inner", axis=0)
        is_sample = len(after) < fall.series.count * fall.series.samples(fall.from_step, fall.to_step)
        yield cause_of_fall(before.reset_index(), after.reset_index(), is_sample, fall.series.is_ability)


def _sampled_problems(fall: Change) -> pd.DataFrame:
    grid = fall.series.grid
    assert grid
    ids = np.random.default_rng(0).permutation(grid.problems)[:_MOST_PROBLEMS]
    pairs = [name.split("/", 1) if grid.pooled else (grid.task, name) for name in ids]
    return pd.DataFrame(pairs, columns=["task", "problem_id"])


def cause_of_fall(
    before: pd.DataFrame, after: pd.DataFrame, is_sample: bool = False, is_ability: bool = False
) -> Cause:
    """Both hold outcomes with their texts, for the same problems and samples in the same order."""
    lost = (before["correct"].eq(True) & after["correct"].eq(False)).to_numpy()
    if lost.sum() < _FEWEST_LOST:
        return Cause(UNKNOWN, "Too few answers went from right to wrong to tell.")
    if after["response"][lost].isna().any():
        return Cause(UNKNOWN, "The responses are not stored.")
    if after["choice_log_probs"].notna().all():
        return _cause_in_choices(before, after, lost, is_sample)
    before, after = (each.assign(response=each["response"].map(_said)) for each in (before, after))
    in_format, sign = _in_a_new_format(before, after)
    runs_on, holds = _runs_on(after) & ~_runs_on(before), _holds_the_answer(after, lost)
    if is_ability:  # most are read only up to a short limit, and their reference only describes a right response
        runs_on, holds = (after["answer"] == RUNS_ON).to_numpy(bool), np.zeros(len(after), bool)
    fitting = {RUN_ON: runs_on, FORM: holds, FORMAT: in_format, WRONG: after["answer"].notna()}
    kinds = pd.Series(np.select(list(fitting.values()), list(fitting), UNKNOWN))
    counts, total = kinds[lost].value_counts(), int(lost.sum())
    name, count = str(counts.index[0]), int(counts.iloc[0])
    is_known = name != UNKNOWN and 2 * count > total
    shown = counts.head(1) if is_known else counts
    parts = (f"{n:,} {sign if kind == FORMAT else _EVIDENCE.get(kind, 'give no answer')}" for kind, n in shown.items())
    evidence = f"Of {'a sample of ' * is_sample}{total:,} responses that went from right to wrong, {'; '.join(parts)}."
    chosen = lost & (kinds == name).to_numpy() if is_known else lost
    return Cause(name if is_known else UNKNOWN, evidence, _examples(before, after, chosen))


def _said(response: object) -> str:
    text = response if isinstance(response, str) else ""
    return after_thought(text) or text


def _runs_on(outcomes: pd.DataFrame) -> np.ndarray:
    return (outcomes["cut_off"].eq(True) | outcomes["response"].map(repeats_itself)).to_numpy(bool)


def _in_a_new_format(before: pd.DataFrame, after: pd.DataFrame) -> tuple[np.ndarray, str]:
    """A new format in which the model is still often right is not what makes it wrong."""
    now, then = signs_of(after, before), signs_of(before, before)
    risen = [sign for sign in risen_signs(now, then) if sign.is_of_format]
    signed = newly_signed(now, then, risen)
    if not signed.any() or after["correct"][signed].mean() > before["correct"][signed].mean() / 4:
        return np.zeros(len(after), bool), ""
    return signed, f"take a new form in which hardly any is right: most {main_signs(now, then, risen)[0].does}"


def _conclusion(response: str) -> str:
    """Where a response states another answer, the reference in its working does not make it right."""
    return marked_answer(response) or stated_passage(response)[-_CONCLUSION:]


def _holds_the_answer(after: pd.DataFrame, lost: np.ndarray) -> np.ndarray:
    """Unless wrong responses hold other problems' references about as often, as a list of all the labels would."""
    references, endings = after["reference"].fillna("").to_numpy(), after["response"].map(_conclusion).to_numpy()
    held = np.array(list(map(contains, endings, references)))
    others = np.roll(references, len(references) // 2)
    differing = after["correct"].eq(False).to_numpy() & (others != references)
    by_chance = np.mean(list(map(contains, endings[differing], others[differing]))) if differing.any() else 0.0
    return held & (held[lost].mean() > 2 * by_chance)


def _cause_in_choices(before: pd.DataFrame, after: pd.DataFrame, lost: np.ndarray, is_sample: bool) -> Cause:
    """Nothing is written here, so only a habit of picking one option can be told from not knowing."""
    examples, favourite = _examples(before, after, lost), after["response"].value_counts().index[0]
    now, then = (after["response"] == favourite).mean(), (before["response"] == favourite).mean()
    if now >= 0.5 and now - then >= 0.25:
        return Cause(FORMAT, f"It picks '{favourite}' on {now:.0%} of the problems, up from {then:.0%}.", examples)
    problems = f"{int(lost.sum()):,} problems" + f" of a sample of {len(lost):,}" * is_sample
    evidence = f"On {problems} it now finds a wrong choice likelier, and no one choice dominates."
    return Cause(WRONG, evidence, examples)


def _examples(before: pd.DataFrame, after: pd.DataFrame, chosen: np.ndarray) -> list[ResponsePair]:
    texts = after.assign(before=before["response"])
    texts = texts.reindex(columns=["problem_id", "question", "before", "response", "reference", "task"]).astype(object)
    rows = texts[chosen].drop_duplicates(["task", "problem_id"]).head(_MOST_EXAMPLES).fillna("")
    return [ResponsePair(*row) for row in rows.itertuples(index=False)]
