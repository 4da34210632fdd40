"""Which of lm-eval's metrics say right or wrong for a problem, and which give partial credit."""

from collections.abc import Mapping, Sequence
from typing import Any

PREFERRED = ("acc_norm", "acc", "prompt_level_strict_acc", "exact_match", "em", "math_verify", "pass@1", "pass_at_1")
_BY_DEGREE = ("f1", "bleu", "rouge", "chrf", "perplexity", "ppl", "bits_per_byte", "mcc", "brier", "bert", "likelihood")


def right_or_wrong(offered: Sequence[str]) -> list[str]:
    """Those that may, the best first."""
    usable = [name for name in offered if name != "ter" and not any(word in name.lower() for word in _BY_DEGREE)]
    return [name for name in dict.fromkeys((*PREFERRED, *usable)) if name in usable]


def metric_name(entry: Mapping[str, Any]) -> str:
    """Of an entry in a task's `metric_list`, whose `metric` is a name, a function or a function's path."""
    metric = entry.get("metric")
    return getattr(metric, "__name__", None) or str(metric).rpartition(".")[2]


def averaged(metric_list: Sequence[Mapping[str, Any]] | None) -> list[str]:
    """Those whose score is the mean of a value for each problem, and rises with merit, such as a question's F1."""
    entries = (each for each in metric_list or () if each.get("aggregation") == "mean")
    return [metric_name(each) for each in entries if each.get("higher_is_better", True)]
