"""The report's terms. Each has one meaning, which the page gives wherever it uses the term."""

import re

from tf_train.analysis.change import FAIL, GAINED, HELD, INCONCLUSIVE, LOST, NOT_TESTED, PASS, RECALIBRATED, TOO_CLOSE
from tf_train.analysis.losses import FELL_AND_RECOVERED, FELL_FROM_A_PEAK

MEANINGS = {
    GAINED: "A test shows that the task is better at the later step.",
    LOST: "A test shows that the task is worse at the later step.",
    HELD: "No change is shown, and its whole confidence interval lies within the margin.",
    TOO_CLOSE: "No change is shown, and the data are too few to rule one out.",
    NOT_TESTED: "A step is missing, the scores' noise is not known, or the results cannot bear a verdict.",
    FELL_FROM_A_PEAK: "A test shows a fall from an earlier checkpoint, and the task has not made up 90% of it.",
    FELL_AND_RECOVERED: "A test shows a fall from an earlier checkpoint, and by the last one 90% or more is made up.",
    "forgotten": "A single problem that a test shows to be solved less often at the last checkpoint than at its best.",
    "margin": "The size of change that is too small to matter. report.margin sets it.",
    "points": "Percentage points: from 40% to 43% is 3 points.",
    "interval": "A confidence interval. It allows for the choice of problems, and not for the training seed.",
    "p": "The p-value of the test, corrected for testing several tasks.",
    "bits per byte": "How many bits the model needs to predict each byte of a text. Lower is better.",
    "log rank": "The mean logarithm of the right token's rank among the model's predictions. Lower is better.",
    RECALIBRATED: "The likelihood of the right tokens changed but their ranks did not follow: a change of confidence.",
    "KL": "KL divergence: how much less likely the base model's own responses have become, in nats per token.",
    "first-token KL": "The same for the first token of each response, which is where a takeover shows first.",
    "takeover": "One form of response, often the training data's, has replaced the answers to ordinary prompts.",
    "blend": "An average of a checkpoint's weights with an earlier model's. Its number is the earlier model's share.",
    "average of": "An average of checkpoints is one model, whose weights are the mean of theirs.",
    "right to wrong": "The share of problems that are right before and wrong after. Luck alone makes some.",
    "wrong to right": "The share of problems that are wrong before and right after. Luck alone makes some.",
    "ever right": "The share of problems that some trained checkpoint gets right, with one try each.",
    "temporal forgetting": "The share of problems that some trained checkpoint gets right and the last gets wrong.",
    "luck alone": "What a model that never changed would show, because each checkpoint draws new samples.",
    "fall from each problem's best": (
        "How far the average problem ends below its own best checkpoint. Some samples pick the best and others "
        "measure the fall, so luck cannot make one."
    ),
    "Pass@": "Pass@k is the chance that any of k samples is right.",
    "Maj@": "Maj@k is the chance that the most frequent of k answers is right.",
    "BoN@": "BoN@k, or Best-of-N, is the chance that the one of k samples with the highest reward is right.",
    "acc_norm": "lm-eval's accuracy, where each choice's log-likelihood is divided by its length.",
    "acc": "lm-eval's accuracy, where the choice with the highest log-likelihood is the answer.",
    "recipe": "One set of training settings, with all its seeds.",
    "frontier": "The checkpoints that no other beats in both gain and loss.",
    PASS: "Against the base model, the interval excludes a loss beyond the margin.",
    FAIL: "Against the base model, a test shows a loss, and as measured it is beyond the margin.",
    INCONCLUSIVE: "A loss beyond the margin is neither shown nor excluded.",
    "ruled out": "The checkpoint fails a check.",
    "best candidate": "The best checkpoint that fails no check, where some check is still inconclusive.",
    "takeover rate": "The share of ordinary prompts whose response is taken over. Lower is better.",
    "backward transfer": "The mean change of each task from the end of its own phase to the end of the last.",
}


def terms_in(text: str) -> dict[str, str]:
    """The terms that `text` uses, in their order above, with their meanings."""
    return {term: meaning for term, meaning in MEANINGS.items() if _PATTERNS[term].search(text)}


def _pattern(term: str) -> re.Pattern[str]:
    """A few are everyday words too, and are terms only where they stand alone, as a heading or a verdict."""
    if term in (GAINED, LOST, PASS, FAIL):
        return re.compile(rf"(^|\. ){term}(\.|$)", re.IGNORECASE)
    return re.compile(rf"(?<![\w-]){re.escape(term)}(?![a-z_])", re.IGNORECASE)


_PATTERNS = {term: _pattern(term) for term in MEANINGS}
