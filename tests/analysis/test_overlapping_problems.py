"""Each series leaves out those of its own problems that overlap the training data."""

import numpy as np
import pytest
from simulated import outcomes
from stored_outcomes import store_fine_tune

from tf_train.analysis.stored_run import StoredRun
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder


def trained_on(run, task, ids):
    count = {"phase": "sft", "task": task, "rows": len(ids), "of": 999, "problems": len(ids)}
    run.save_settings({"overlap": [count | {"problem_ids": list(map(str, ids))}]})
    return StoredRun(run, 0.03).series


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (range(20, 30), {"accuracy": (10, "gained"), "likelihood": (4, "gained")}),
        (range(24), {"accuracy": (24, "gained"), "likelihood": (0, "not tested")}),
    ],
)
def test_a_task_with_60_answers_and_24_texts(tmp_path, ids, expected):
    run = trained_on(store_fine_tune(tmp_path, [50], [0.1], holdout_nats=[-0.5]), "holdout", ids)
    own = {measure: run.series["holdout", measure] for measure in expected}
    assert {name: (each.overlapping, run.whole_run(each).verdict) for name, each in own.items()} == expected


def test_memorised_problems_that_only_some_steps_have_are_no_gain(tmp_path):
    table = outcomes(np.arange(200)[:, None, None] >= [[200], [200], [100]]).query("step != 1 or problem_id < 100")
    (folder := RunFolder(tmp_path)).save_settings({})
    OutcomeStore(folder).append(table.astype({"problem_id": str}).to_dict("records"))
    (check,) = trained_on(folder, "t", range(100, 200)).checks(2).changes
    assert (check.change, check.compared.count) == (0, 100)
