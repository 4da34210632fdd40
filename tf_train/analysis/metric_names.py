"""What each task's score is called, where an evaluation tool has several, such as lm-eval's acc and acc_norm."""

import pandas as pd

from tf_train.results.schema import IMPORTED


def metric_names(outcomes: pd.DataFrame, scores: pd.DataFrame) -> dict[str, str]:
    """From an imported score's record, or else from the name of the outcomes' grader. Our own rules name none."""
    names = scores.groupby("task")["metric"].first().dropna().to_dict() if len(scores) else {}
    graders = outcomes.groupby("task", observed=True)["grader"].first().dropna() if len(outcomes) else {}
    for task, grader in graders.items():
        tool, _, metric = grader.partition(":")
        if tool in ("acc", "acc_norm"):
            names[task] = tool
        elif tool == "lm-eval":
            names[task] = metric.partition(":")[0]  # a fingerprint may follow
        elif tool not in ("lighteval", "inspect", IMPORTED):  # graded anew, so the imported name no longer holds
            names.pop(task, None)
    return {task: metric.removesuffix(",none") for task, metric in names.items()}
