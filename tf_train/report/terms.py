"""The report's terms. Each has one meaning, which the page gives wherever it uses the term."""

import re

GAINED, LOST, HELD, TOO_CLOSE, NOT_TESTED = "gained", "lost", "held", "too close to call", "not tested"
FELL_FROM_A_PEAK, FELL_AND_RECOVERED = "fell from a peak", "fell and recovered"
RECALIBRATED, NO_TAKEOVER, FORGOTTEN = "recalibrated", "no takeover", "forgotten"
RECOVERED_SHARE = 0.9  # of a fall that has come back, or of a gain that has stayed, for either to count as whole

# The CSV files keep the names on the left.
VERDICT_WORDS = {"degraded": "fell", "improved": "rose", "stable": HELD, "inconclusive": TOO_CLOSE}

MEANINGS = {
    GAINED: "A test shows that the task is better at the last checkpoint than at the first.",
    LOST: "A test shows that the task is worse at the last checkpoint than at the first.",
    "rose": "A test shows that accuracy is higher at the later of two given steps.",
    "fell": "A test shows that accuracy is lower at the later of two given steps.",
    HELD: "No change is shown, and its whole confidence interval lies within the margin.",
    TOO_CLOSE: "No change is shown, and the data are too few to rule one out.",
    NOT_TESTED: "There is only one step, no base model, or no way to tell the scores' noise.",
    FELL_FROM_A_PEAK: "A test shows a fall from an earlier checkpoint, and the task has not made up 90% of it.",
    FELL_AND_RECOVERED: "A test shows a fall from an earlier checkpoint, and by the last one 90% or more is made up.",
    FORGOTTEN: "A single problem that a test shows to be solved less often at the last checkpoint than at its best.",
    "margin": "The size of change that is too small to matter. report.margin sets it.",
    "points": "Percentage points: from 40% to 43% is 3 points.",
    "interval": "A confidence interval. It allows for the choice of problems, and not for the training seed.",
    "p": "The p-value of the test, corrected for testing several tasks.",
    "bits per byte": "How many bits the model needs to predict each byte of a text. Lower is better.",
    "log rank": "The mean logarithm of the right token's rank among the model's predictions. Lower is better.",
    "worse": "A test shows that the right tokens became less likely and also fell in rank.",
    "better": "A test shows that the right tokens became more likely.",
    RECALIBRATED: "The likelihood of the right tokens changed but their ranks did not follow: a change of confidence.",
    "KL": "KL divergence: how much less likely the base model's own responses have become, in nats per token.",
    "first-token KL": "The same for the first token of each response, which is where a takeover shows first.",
    "takeover": "One form of response, often the training data's, has replaced the answers to ordinary prompts.",
    "blend": "An average of a checkpoint's weights with an earlier model's. Its number is the earlier model's share.",
    "right to wrong": "The share of problems that are right before and wrong after. Luck alone makes some.",
    "wrong to right": "The share of problems that are wrong before and right after. Luck alone makes some.",
    "ever right": "The share of problems that some trained checkpoint gets right, with one try each.",
    "temporal forgetting": "The share of problems that some trained checkpoint gets right and the last gets wrong.",
    "luck alone": "What a model that never changed would show, because each checkpoint draws new samples.",
    "fall from each problem's best": (
        "How far the average problem ends below its own best checkpoint. Some samples pick the best and others "
        "measure the fall, so luck cannot make one."
    ),
    "raw counts": "That fall, read straight from the counts. Luck raises it, because the best of several is picked.",
    "Pass@": "Pass@k is the chance that any of k samples is right.",
    "Maj@": "Maj@k is the chance that the most frequent of k answers is right.",
    "BoN@": "BoN@k, or Best-of-N, is the chance that the one of k samples with the highest reward is right.",
    "acc_norm": "lm-eval's accuracy, where each choice's log-likelihood is divided by its length.",
    "acc": "lm-eval's accuracy, where the choice with the highest log-likelihood is the answer.",
    "recipe": "One set of training settings, with all its seeds.",
    "frontier": "The checkpoints that no other beats in both gain and loss.",
    "ruled out": "It shows a takeover, or is worse than the base on another task by more than the margin.",
}


def terms_in(text: str) -> dict[str, str]:
    """The terms that `text` uses, in their order above, with their meanings."""
    return {term: meaning for term, meaning in MEANINGS.items() if _PATTERNS[term].search(text)}


def _pattern(term: str) -> re.Pattern[str]:
    """A few are everyday words too, and are terms only where they stand alone, as a heading or a verdict."""
    if term in (GAINED, LOST, "worse", "better"):
        return re.compile(rf"(^|\. ){term}(\.|$)", re.IGNORECASE)
    return re.compile(rf"(?<![\w-]){re.escape(term)}(?![a-z_])", re.IGNORECASE)


_PATTERNS = {term: _pattern(term) for term in MEANINGS}
