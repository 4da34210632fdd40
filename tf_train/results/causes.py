"""Why a wrong outcome failed, for results that do not say."""

import numpy as np
import pandas as pd

CAUSES = ("wrong", "no_answer", "cut_off", "timed_out")


def failure_causes(table: pd.DataFrame) -> pd.Categorical:
    """From `answer` and `cut_off`. Unknown at a step whose answers were not recorded, as opposed to not given."""
    answered, right = table["answer"].notna(), table["correct"] == 1
    steps = [table["task"], table["step"]]
    recorded = answered.groupby(steps, observed=True).transform("any")
    task_has_answers = answered.groupby(table["task"], observed=True).transform("any")
    none_given = task_has_answers & ~right.groupby(steps, observed=True).transform("any")
    cut_off = table["cut_off"] == 1 if "cut_off" in table else np.zeros(len(table), bool)
    unknown = (table["correct"] != 0) | ~(recorded | none_given)
    return pd.Categorical.from_codes(np.select([unknown, cut_off, ~answered], [-1, 2, 1], 0).astype(np.int8), CAUSES)
