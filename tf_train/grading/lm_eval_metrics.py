"""Which of lm-eval's metrics say right or wrong for a problem."""

from collections.abc import Sequence

PREFERRED = ("acc_norm", "acc", "prompt_level_strict_acc", "exact_match", "em", "math_verify", "pass@1", "pass_at_1")
_BY_DEGREE = ("f1", "bleu", "rouge", "chrf", "perplexity", "ppl", "bits_per_byte", "mcc", "brier", "bert", "likelihood")


def right_or_wrong(offered: Sequence[str]) -> list[str]:
    """Those that may, the best first."""
    usable = [name for name in offered if name != "ter" and not any(word in name.lower() for word in _BY_DEGREE)]
    return [name for name in dict.fromkeys((*PREFERRED, *usable)) if name in usable]
