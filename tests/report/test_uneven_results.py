"""Results with gaps never pass for more than they show."""

import shutil

import numpy as np
import pandas as pd
import pytest
from importing import stored
from stored_outcomes import store_fine_tune

from tf_train import Run
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder


@pytest.fixture
def imported(tmp_path):
    def make(*tables, name="run", **settings):
        for number, table in enumerate(tables):
            table.to_csv(path := tmp_path / f"{name}{number}.csv", index=False)
            stored(path, tmp_path / name)
        return Run(tmp_path / name, **settings)

    return make


def rows(task, **by_step):
    """Each step has so many right, of so many problems."""
    return pd.concat(
        pd.DataFrame({"task": task, "step": int(step[1:]), "problem_id": range(of), "correct": np.arange(of) < right})
        for step, (right, of) in by_step.items()
    )


def status(run):
    return run.verdict["step"], run.verdict["status"]


def test_a_last_checkpoint_with_too_few_results_is_not_passed_over(imported):
    earlier = rows("t", s0=(500, 1000), s10=(700, 1000))
    lasts = {
        "few": rows("t", s20=(0, 150)),
        "ungraded": rows("t", s20=(0, 1000)).assign(correct=None),
        "whole": pd.DataFrame({"task": "t", "step": [20], "accuracy": 0.0}),
    }
    for name, last in lasts.items():
        tables = [earlier, last] if name == "whole" else [pd.concat([earlier, last])]
        assert status(imported(*tables, name=name)) == (20, "inconclusive")


def test_a_gap_at_another_step_hides_no_loss(imported):
    run = imported(rows("t", s0=(1000, 1000), s10=(250, 250), s20=(250, 1000)))
    assert status(run) == (20, "fail")
    assert [run.verdict["checks"][0][key] for key in ("change", "problems")] == [-0.75, 1000]


def test_a_group_is_not_tested_where_a_member_is_missing(imported):
    members = [rows("hendrycksTest-a", s0=(600, 1000), s10=(600, 1000), s20=(600, 1000))]
    members.append(rows("hendrycksTest-b", s0=(800, 1000), s20=(0, 1000)))
    run = imported(pd.concat(members))
    assert run.table("checks").status.tolist() == ["inconclusive", "fail"]


def test_each_whole_score_has_its_own_number_of_problems(imported):
    scores = {"task": "t", "step": [0, 10, 20], "accuracy": [0.5, 0.5, 0.6], "problems": [14_000, 14_000, 10]}
    run = imported(pd.DataFrame(scores))
    assert (status(run), run.verdict["advice"]["step"]) == ((20, "inconclusive"), None)


def test_a_run_that_was_checked_on_less_or_began_elsewhere_is_not_advised(imported):
    target = rows("t", s0=(200, 1000), s10=(600, 1000))
    sides = {"main": {"s0": (900, 1000), "s10": (100, 1000)}, "less": {"s0": (110, 110), "s10": (110, 110)}}
    sides |= {"elsewhere": {"s0": (200, 1000), "s10": (200, 1000)}, "fair": {"s0": (900, 1000), "s10": (900, 1000)}}
    main, *others = (imported(pd.concat([target, rows("side", **own)]), name=name) for name, own in sides.items())
    advised = [Run(main, report={"target": "t"}, compare=[each]).verdict["advice"]["step"] for each in others]
    assert advised == [None, None, 10]


def test_one_tasks_cut_offs_cast_no_doubt_on_another(tmp_path):
    run = store_fine_tune(tmp_path, [0], [0.1], holdout_nats=[-1])
    fixed = {"task": "side", "sample": 0, "protocol": "p"}
    OutcomeStore(run).append(
        [
            fixed | {"step": s, "problem_id": str(n), "correct": n > 0, "cut_off": not n}
            for s in (0, 10)
            for n in range(200)
        ]
    )
    assert Run(tmp_path).verdict["advice"]["step"] == 10


def test_a_low_accuracy_that_is_lost_fails_although_the_likelihood_rose(tmp_path):
    run = store_fine_tune(tmp_path, [50], [0.1], wiki=[-0.5])
    fixed = {"task": "wiki", "sample": 0, "protocol": "p"}
    OutcomeStore(RunFolder(run.path)).append(
        [fixed | {"step": s, "problem_id": str(n), "correct": n < 60 and not s} for s in (0, 10) for n in range(1000)]
    )
    assert status(Run(tmp_path)) == (10, "fail")


@pytest.mark.parametrize(
    ("phases", "backward_transfer"),
    [(["p1", "p2", "p3"], np.nan), (["a", "b", "a"], -0.15)],
    ids=["unknown", "repeated"],
)
def test_continual_measures_drop_no_phase(imported, phases, backward_transfer):
    scores = {"a": [0.9, 0.2, 0.8], "b": [0.1, 0.7, 0.5]}
    table = pd.concat(
        pd.DataFrame({"task": t, "step": [1, 2, 3], "phase": phases, "accuracy": a}) for t, a in scores.items()
    )
    assert imported(table).table("continual").backward_transfer[0] == pytest.approx(backward_transfer, nan_ok=True)


def test_a_gain_that_only_cut_offs_hide_needs_more_tokens_and_no_repair(tmp_path, refused):
    run = store_fine_tune(tmp_path, [60, 60], [0.1, 2], taken_over=[20])
    store = OutcomeStore(run)
    rows = store.load().assign(response="It is hard to", response_tokens=4)
    shutil.rmtree(run.outcomes)
    rows = rows[
        [
            "task",
            "step",
            "phase",
            "kind",
            "problem_id",
            "problem_content",
            "sample",
            "protocol",
            "correct",
            "response",
            "response_tokens",
        ]
    ]
    store.append(rows.assign(cut_off=rows.step == 0).to_dict("records"))
    said = refused("export", f"out={tmp_path}")
    assert "eval.per_task.holdout.max_tokens=512" in said and "tf-train repair" not in said


def test_a_gain_that_cut_offs_lower_says_so_and_its_interval_reaches_the_measured_one(tmp_path):
    """The base is never right, and is cut off on 60 of 100 problems. The checkpoint is always right."""
    run = RunFolder(tmp_path)
    run.save_settings({})
    fixed = {"task": "t", "sample": 0, "protocol": "p", "response": "It is hard to"}
    outcomes = [(step, n) for step in (0, 10) for n in range(100)]
    OutcomeStore(run).append(
        [fixed | {"step": s, "problem_id": str(n), "correct": s > 0, "cut_off": not s and n < 60} for s, n in outcomes]
    )
    advice = Run(tmp_path).verdict["advice"]
    assert (advice["gain"], advice["high"]) == (pytest.approx(0.4), 1)
    assert "As measured it is +100.0 points" in " ".join(Run(tmp_path).answer)


def test_a_checkpoint_without_enough_results_is_not_said_to_fail_no_check(imported):
    answer = " ".join(imported(rows("t", s0=(500, 1000), s10=(500, 1000), s20=(0, 150))).answer)
    assert "Step 20 cannot be judged. t is not tested" in answer
