"""One verdict over a study's runs, from stored results whose gains and losses are known."""

import re

import numpy as np
import pandas as pd
import pytest
from commands import tf_train
from simulated import outcomes
from stored_outcomes import store_fine_tune

from tf_train import Run
from tf_train.config.schema import Report
from tf_train.pipeline.report import load_comparison
from tf_train.report.views import views
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import GuardStop

PLAIN = {"right": [30, 50], "kl": [1, 2], "taken_over": [10, 20]}


def said(run):
    return "\n".join(run.findings)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("verdict") / "my study"
    for seed, suffix in enumerate(["", "seed_1"]):
        plain = {"right": [30, 50, 48, 20], "kl": np.array([1, 2, 1, 0.2]) * (1 + seed / 50), "weights": [0.25, 0.75]}
        store_fine_tune(out / "runs" / suffix if seed else out, **plain, taken_over=[10, 20, 21], seed=seed)
        store_fine_tune(out / f"runs/slow{suffix}", [10, 15], [1 / 3, 1 / 2], lr=1e-5, seed=seed)
        store_fine_tune(out / f"runs/z{seed}", [40, 50 - seed], [0.2, 0.3 - seed / 100], replay=0.25, seed=seed)
    store_fine_tune(out / "runs/control", [60, 60], [0, 0])
    return Run(out)


def test_of_tied_checkpoints_the_one_that_lost_least_is_advised_with_its_path(study):
    advice = study.table("ship").iloc[0]
    path = study.path / "runs/z1/checkpoints/step_20"
    assert (advice.run, advice.step, advice.path, advice.tied_with) == ("runs/z1", 20, str(path), "runs/z0 step 20")
    assert advice.gain == pytest.approx(49 / 60)
    assert f"""It is at {path}. To write it as one model, run `tf-train export 'out="{study.path}"'`""" in "".join(
        study.answer
    )
    assert "Tie. A paired test cannot tell step 20 of z1 and step 20 of z0 from the highest gain." in said(study)


def test_variants_has_every_checkpoint_but_the_controls(study):
    table = study.table("variants")
    assert list(table.columns[:6]) == ["run", "step", "gain", "gain_low", "gain_high", "on_frontier"]
    assert table.groupby("recipe", sort=False).size().to_dict() == {"plain": 4, "blend": 4, "slow": 4, "z0": 4}
    frontier = table.loc[table.on_frontier, ["run", "step"]].values.tolist()
    assert frontier == [["runs/z0", 10], ["runs/z0", 20], ["runs/z1", 10], ["runs/z1", 20]]
    own = table[table.run == "."]
    assert (own.weight.fillna(0).tolist(), own.takeover.tolist()) == ([0, 0, 0.25, 0.75], [True, True, True, False])
    drift = study.table("drift").iloc[1:]
    assert own[["kl", "kl_low", "kl_high"]].values == pytest.approx(drift[["kl", "kl_low", "kl_high"]].values)


def test_losses_are_read_at_equal_gain(study):
    """The gain to keep is 45 rows. The slow recipe lies on the plain one's line, and only learns less."""
    table = study.table("equal_gain").query("measure == 'kl'").set_index("recipe")
    assert table.loss.tolist() == pytest.approx([1.75 * 1.01, (0.2 + 0.8 * 25 / 28) * 1.01, 0.5, 0.25])
    assert table.plain_loss["slow"] == pytest.approx(0.5 * 1.01)
    assert table.verdict[["slow", "z0"]].tolist() == ["inconclusive", "less"]
    assert table.settings[["slow", "z0"]].tolist() == ["lr=1e-05 instead of 0.0001", "replay=0.25 instead of 0"]
    assert "As measured at saved checkpoints, z0 keeps 90% of the gain" in said(study)
    assert "does not reach 90% of the gain of the plain fine-tune in 2 of 2 seeds, and is compared at 30%" in said(
        study
    )


def test_blends_are_no_later_phase(study):
    assert not {"claims", "recovery"} & {view.key for view in views(load_comparison(RunFolder(study), Report(), {}))}
    assert not re.search("After phase|In phase|Fell", said(study))
    assert "Steps 21 and 22 are no further training, but step 20 blended with 0.25 and 0.75 of the base" in said(study)


def test_the_page_opens_with_the_verdict_and_no_variant_keeps_an_outdated_page(tmp_path):
    store_fine_tune(tmp_path, **PLAIN)
    drawn, other = (store_fine_tune(tmp_path / "runs" / name, [20, 50], [0.1, 0.2]) for name in ("<a>", "b"))
    drawn.report.mkdir()
    (drawn.report / "index.html").write_text("old")
    tf_train("report", f"out={tmp_path}")
    page = (tmp_path / "report/index.html").read_text()
    assert page.index("step 20 of &lt;a&gt; is the best") < page.index("table-equal_gain") < page.index("table-drift")
    assert "The noise between seeds is unknown" in page
    assert ">advised checkpoint</text>" in (tmp_path / "report/frontier.svg").read_text()
    assert (drawn.report / "index.html").read_text() != "old"
    assert [(other.report / name).exists() for name in ("ship.csv", "index.html")] == [True, False]


def test_runs_that_cannot_be_paired_are_left_out_by_name(tmp_path):
    store_fine_tune(tmp_path / "main", **PLAIN, wiki=[0, 0])
    good = {"right": [55, 60], "kl": [0.1, 0.1]}
    store_fine_tune(tmp_path / "other_rows", **good, wiki=[0, 0], asked="another file")
    store_fine_tune(tmp_path / "other_model", **good, wiki=[0, 0]).save_settings({"model": "larger"})
    store_fine_tune(tmp_path / "unchecked", **good)
    others = [tmp_path / name for name in ("other_rows", "other_model", "unchecked")]
    run = Run(tmp_path / "main", compare=others)
    assert pd.isna(run.table("ship").step[0])
    for path, why in zip(others, ["under half of this run's problems", "another model", "on wiki"], strict=True):
        assert any(f"leave out {path.name}: " in note and why in note for note in run.notes)

    store_fine_tune(tmp_path / "fair", **good, wiki=[0, 0.01])
    advice = Run(tmp_path / "main", compare=[*others, tmp_path / "fair"]).table("ship").iloc[0]
    assert (advice.path, advice.deleted) == (str(tmp_path / "fair/checkpoints/step_20"), False)


def test_imported_runs_are_compared_and_have_no_path(tmp_path, computed, monkeypatch):
    monkeypatch.setattr("tf_train.report.writing.draw", lambda *_: None)
    for name, base, arc in (("a", 20, [60, 30]), ("b", 20, [60, 59]), ("larger", 50, [60, 60])):
        right = {"gsm": [base, base + 40], "arc": arc}
        tables = [outcomes(np.arange(100)[:, None, None] < np.array(c)[:, None], task=t) for t, c in right.items()]
        pd.concat(tables).to_csv(tmp_path / f"{name}.csv", index=False)
        tf_train("import", f"source={tmp_path / name}.csv", f"out={tmp_path / name}")
    run = Run(tmp_path / "a", compare=[tmp_path / "b", tmp_path / "larger"], report={"target": "gsm"})
    assert run.table("ship")[["run", "step", "path"]].values.tolist() == [[str(tmp_path / "b"), 1, ""]]
    assert "tf-train export" not in said(run)
    assert run.table("variants").accuracy_fall.tolist() == pytest.approx([0.3, 0.01])
    assert run.table("equal_gain").verdict.tolist() == ["", "less"]


def test_a_target_that_is_hardly_ever_right_is_compared_by_likelihood(tmp_path):
    store_fine_tune(tmp_path, [4, 0], [1, 2], holdout_nats=[-0.2, -0.4])
    store_fine_tune(tmp_path / "runs/slow", [0, 1], [0.1, 0.2], holdout_nats=[-0.3, -0.6], lr=1e-5)
    run = Run(tmp_path)
    advice = run.table("ship").iloc[0]
    assert (advice.run, advice.step, advice.measure, advice.gain) == (
        "runs/slow",
        20,
        "bits_per_byte",
        pytest.approx(0.3),
    )
    assert run.table("equal_gain").query("measure == 'kl'").loss.tolist() == pytest.approx([1.8, 0.12])
    assert "Too few answers are right to choose by accuracy: holdout went from 0.0% to 1.7%" in said(run)
    assert advice.tied_with == ""


def test_a_stop_by_the_guard_is_a_finished_run_and_names_no_rival_to_the_advice(tmp_path):
    run = store_fine_tune(tmp_path, [30, 50, 55], [0.1, 0.2, 2], taken_over=[30], steps=100)
    run.save_guard_stop(GuardStop(step=30, last_step=30, task="drift", keep=10, evidence="it is taken over"))
    (finding,) = (each for each in Run(tmp_path).findings if each.startswith("Guard"))
    assert finding == "Guard. The guard stopped training after step 30. At step 30: it is taken over."
    store_fine_tune(tmp_path / "runs/cut_short", [30], [0.1], steps=100, lr=1e-5)
    unfinished = [note for note in Run(tmp_path).notes if "is scored up to" in note]
    assert unfinished == ["cut_short is scored up to step 10 of 100, and is compared as far as that."]


def test_a_plain_run_that_gains_nothing_still_gives_advice(tmp_path):
    store_fine_tune(tmp_path, [0, 0], [1, 2])
    store_fine_tune(tmp_path / "runs/slow", [20, 40], [0.1, 0.2], lr=1e-5)
    run = Run(tmp_path)
    assert run.table("ship").run[0] == "runs/slow"
    assert "cannot be compared at equal gain, because the plain fine-tune ends with no clear gain" in said(run)


@pytest.mark.parametrize(
    ("right", "kl", "is_met"),
    [([46, 50, 50], [0.9, 0.4, 0.3], True), ([5, 60], [0.05, 0.6], False)],
    ids=["a loss that falls again", "a point between two checkpoints"],
)
def test_the_goal_is_met_by_checkpoints_that_exist(tmp_path, right, kl, is_met):
    store_fine_tune(tmp_path, [30, 50], [1, 2])
    store_fine_tune(tmp_path / "runs/other", right, kl, lr=1e-3)
    run = Run(tmp_path)
    row = run.table("equal_gain").query("measure == 'kl' and recipe == 'other'").iloc[0]
    assert (row.best_loss_share, row.loss_share <= 0.25) == (pytest.approx(kl[-1] / 2), not is_met)
    assert ("other keeps 90% of the gain" in said(run)) == is_met


def test_a_recovery_phase_is_compared_after_it_has_run(tmp_path):
    store_fine_tune(tmp_path, [30, 50], [1, 2])
    recovered = store_fine_tune(tmp_path / "runs/recovered", [30, 50, 45], [1, 2, 0.1])
    (sft,) = recovered.stored_settings()["trained"]
    recovery = {"name": "recovery", "method": "sft", "start": 20, "steps": 10, "parent": 20, "seed": 0, "replay": 1.0}
    recovered.save_settings({"trained": [sft | {"steps": 20}, recovery]})
    row = Run(tmp_path).table("equal_gain").query("measure == 'kl' and recipe == 'recovered'").iloc[0]
    assert (row.loss, row.verdict) == (pytest.approx(0.1), "less")


def test_seeds_whose_epochs_differ_in_length_are_one_recipe(tmp_path):
    store_fine_tune(tmp_path, [30, 50], [1, 2], max_rows=80, rows=80)
    store_fine_tune(tmp_path / "runs/seed_1", [30], [1], max_rows=80, rows=40, seed=1)
    store_fine_tune(tmp_path / "runs/longer", [30, 50, 50], [1, 2, 2], max_rows=80, rows=40, seed=2)
    recipes = Run(tmp_path).table("variants").groupby("run").recipe.first().to_dict()
    assert recipes == {".": "plain", "runs/seed_1": "plain", "runs/longer": "longer"}


def test_a_remedy_that_is_ruled_out_is_not_called_found(tmp_path):
    store_fine_tune(tmp_path, [30, 50], [1, 2], taken_over=[10, 20])
    store_fine_tune(tmp_path / "runs/slow", [1, 50], [0.1, 0.2], taken_over=[20], lr=1e-5)
    *_, remedy, _, choice = Run(tmp_path).answer
    assert remedy.startswith("Remedy ruled out.")
    assert re.match(r"No clear gain\. .* 3 of the 4 checkpoints are ruled out.*gains \+83.3 points\.", choice)
    assert "tf-train repair" in choice


def test_a_near_miss_is_named_and_an_unclear_gain_is_not_shipped(tmp_path):
    store_fine_tune(tmp_path, [30, 50], [1, 2], taken_over=[10, 20])
    store_fine_tune(tmp_path / "runs/slow", [1, 40], [0.1, 0.4], taken_over=[20], lr=1e-5)
    run = Run(tmp_path)
    assert "slow stays within that loss, with 80% of the gain." in said(run)
    assert "No clear gain. For holdout, step 10 of slow" in said(run)
    assert run.verdict["advice"]["step"] is None


def test_a_takeover_that_is_too_small_to_establish_leaves_the_advice_open(tmp_path):
    store_fine_tune(tmp_path, [50], [0.1], taken_over=[10], on_prompts=5)
    advice = Run(tmp_path).verdict["advice"]
    assert (advice["step"], advice["status"], advice["checks"][0]["change"]) == (10, "inconclusive", 5 / 24)


@pytest.mark.parametrize("limit", [24, None])
def test_the_way_to_settle_a_check_follows_the_settings_of_the_advised_run(tmp_path, limit):
    store_fine_tune(tmp_path, **PLAIN)
    store_fine_tune(tmp_path / "runs/slow", [30, 50], [0.1, 0.2], lr=1e-5)
    RunFolder(tmp_path).save_settings({"eval": {"limit": 24}})
    RunFolder(tmp_path / "runs/slow").save_settings({"eval": {"limit": limit}})
    answer = " ".join(Run(tmp_path).answer)
    assert (f"out={tmp_path}/runs/slow check.step=20 eval.limit=null`" in answer) == bool(limit)
    assert ("no more problems for drift" in answer) == (not limit)
