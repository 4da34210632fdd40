import numpy as np
import pandas as pd
import pytest
from simulated import outcomes

import tf_train
from tf_train.analysis.claims import claim_table
from tf_train.run_folder.state import Overlap

CLEAN = {"phase": "recovery", "task": "arc", "rows": 0, "of": 1000}
STORY = {"arc": [600, 400, 580], "gsm8k": [100, 500, 480], "swag": [500, 500, 500]}


def study(curves):
    """The first so many of 1,000 problems are right at each step."""
    marks = {task: np.arange(1000)[:, None, None] < np.array(right)[:, None] for task, right in curves.items()}
    return pd.concat(outcomes(each, ["base", "math", "recovery"], task) for task, each in marks.items())


def claims(curves, overlaps=(CLEAN,), other=None):
    frame, known = study(curves), {"trained_on": {"math": "gsm8k", "recovery": "arc"}}
    tables = tf_train.phases(frame, **known), tf_train.selective_degradation(frame, **known), tf_train.recovery(frame)
    agreement = tf_train.verdict_agreement({"a": frame, "b": study(other)}) if other else pd.DataFrame()
    return claim_table(*tables, agreement, [Overlap(**each) for each in overlaps], []).result.tolist()


def test_each_claim_can_hold_and_can_fail():
    assert claims(STORY, other=STORY) == ["supported"] * 5
    all_fall = {"arc": [600, 400, 420], "gsm8k": [100, 500, 120], "swag": [500, 300, 300]}
    assert claims(all_fall, other=STORY)[:4] == ["not supported"] * 4
    assert claims({task: [500] * 3 for task in STORY})[:4] == ["not supported", *["not tested"] * 3]


@pytest.mark.parametrize(
    ("overlap", "result"),
    [
        ({"task": "arc", "rows": 6, "problems": 7}, "supported"),
        ({"earlier_phase": "math", "rows": 1}, "inconclusive"),
    ],
)
def test_a_return_counts_unless_an_earlier_phases_data_could_explain_it(overlap, result):
    assert claims(STORY, [CLEAN, {"phase": "recovery", "of": 1000, **overlap}])[1] == result
