"""Multiple choice: which option the likelihoods pick."""

from collections.abc import Sequence


def pick(log_likelihoods: Sequence[float], options: Sequence[str], per_character: bool) -> int:
    """The likeliest option's index. As in lm-eval, the first wins a tie."""
    scores = [
        score / max(len(option), 1) if per_character else score
        for score, option in zip(log_likelihoods, options, strict=True)
    ]
    return scores.index(max(scores))
