"""The likeliest cause of a fall in accuracy, from the responses to the problems that were lost."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tf_train.analysis.takeover import main_signs, newly_signed, repeats_itself, risen_signs, signs_of
from tf_train.grading.rules.extraction import marked_answer
from tf_train.grading.rules.prose import contains
from tf_train.grading.rules.verbal import stated_passage
from tf_train.prompting.responses import after_thought
from tf_train.tasks.abilities.rules import RUNS_ON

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
    kinds = pd.Series(
        np.select(
            [runs_on, holds, in_format, after["answer"].notna()],
            [RUN_ON, FORM, FORMAT, WRONG],
            UNKNOWN,
        )
    )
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
