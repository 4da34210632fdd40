"""The answer and the findings against numbers counted here, on simulated runs of many shapes."""

import re

import numpy as np
import pandas as pd
import pytest
from commands import tf_train
from simulated import draw, outcomes
from stored_outcomes import store_fine_tune

from tf_train import Run
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder

SHAPES = {
    "rises": [0.1, 0.4, 0.6, 0.8, 0.9],
    "falls": [0.9, 0.7, 0.3, 0.2, 0.1],
    "returns": [0.9, 0.4, 0.0, 0.6, 0.95],
    "returns_a_quarter": [0.9, 0.5, 0.1, 0.2, 0.3],
    "peaks": [0.1, 0.6, 0.95, 0.7, 0.5],
    "loses_its_rise": [0.1, 0.5, 0.95, 0.4, 0.2],
    "ends_below_its_start": [0.4, 0.7, 0.95, 0.4, 0.05],
    "flat": [0.5] * 5,
    "creeps": [0.5, 0.49, 0.47, 0.45, 0.44],
    "perfect": [1.0] * 5,
    "hopeless": [0.0] * 5,
}
PHASES = ["base", "math", "math", "recovery", "recovery"]
SHARE = r"(\d+\.\d)%"


def stored(folder, correct, phases=None, first_step=0):
    run = RunFolder(folder)
    run.save_settings({})
    table = pd.concat(outcomes(each, phases, task) for task, each in correct.items())
    table = table.assign(problem_id=table.problem_id.astype(str), step=table.step + first_step, protocol="p")
    OutcomeStore(run).append(table.to_dict("records"))
    return Run(folder)


def written(share):
    return f"{100 * share:.1f}"


@pytest.fixture(scope="module", params=range(16))
def simulated(request, tmp_path_factory):
    """A run, and each task's outcomes as problems by steps by samples. Every shape comes with and without phases."""
    random, names = np.random.default_rng(request.param), list(SHAPES)
    problems, samples = random.choice([12, 40, 120]), random.choice([1, 4, 16])
    ease = np.linspace(0.02, 0.98, problems)[:, None]
    tasks = [names[(request.param // 2 * 3 + n) % len(names)] for n in range(3 - (request.param > 11) * 2)]
    correct = {task: draw(np.clip(0.5 + 8 * (SHAPES[task] - ease), 0, 1), samples, random) for task in tasks}
    return stored(tmp_path_factory.mktemp("run"), correct, PHASES if request.param % 2 else None), correct


def test_the_answer_tells_each_tasks_true_story(simulated):
    run, correct = simulated
    answer, summary = "\n".join(run.answer), run.table("summary").query("measure == 'accuracy'").set_index("task")
    for task, each in correct.items():
        curve, row = each.mean((0, 2)), summary.loc[task]
        assert re.search(rf"\b{task}\b", answer)
        assert (row.before, row.after) == pytest.approx(curve[[0, -1]])
        for heading, verb, sign in (("Gained", "rose", 1), ("Lost", "fell", -1)):
            said = re.findall(rf"{heading}\. {task} {verb} from {SHARE} to {SHARE}", answer)
            assert said == [(written(curve[0]), written(curve[-1]))] * (row.verdict == heading.lower())
            assert not said or sign * (curve[-1] - curve[0]) > 0
            assert said or sign * (curve[-1] - curve[0]) < 0.7 or len(each) < 40
        dip = rf"(Fell [a-z ]+)\. {task} fell from {SHARE} at step (\d) to {SHARE} at step (\d)"
        for heading, peak, start, trough, end in re.findall(dip, answer):
            high, low = curve[int(start)], curve[int(end)]
            assert (peak, trough, high > low) == (written(high), written(low), True)
            assert (heading == "Fell and recovered") == (curve[-1] - low >= 0.9 * (high - low) - 1e-9)
        is_plain_fall = len(each) >= 40 and (np.maximum.accumulate(curve) - curve).max() > 0.35
        assert not is_plain_fall or re.search(rf"(Lost|Fell [a-z ]+)\. {task} fell", answer)


def made_up(least, most):
    """For the shares at first, after a phase and after a later one."""
    return lambda first, changed, last, *_: least - 0.01 <= (last - changed) / (first - changed) <= most + 0.01


# What the shares in a sentence must bear out, by its heading.
CLAIMS = {
    **dict.fromkeys(["Rose", "Gained"], lambda before, after, *_: after > before),
    **dict.fromkeys(["Fell", "Lost"], lambda before, after, *_: after < before),
    "Held": lambda before, after, *_: abs(after - before) <= 3,
    "Recovered": made_up(0.9, np.inf),
    "Partly recovered": made_up(0, 0.9),
    "Fell further": made_up(-np.inf, 0),
    "Rise kept": made_up(-np.inf, 0.1),
    "Rise partly kept": made_up(0.1, 0.5),
    "Rise mostly undone": made_up(0.5, 1),
    "Rise undone": made_up(1, np.inf),
}
NO_CLAIM = {"Too close to call", "No recovery shown", "No problem named", "Inconclusive", "No advice"}
TESTED_ELSEWHERE = {
    *("Temporal sampling", "Sample from", "Forgotten", "Below their best", "Selective", "Continual learning"),
    *("Pass", "Fail", "Ship", "Best candidate", "None advised", "No clear gain", "Ruled out", "Tie"),
    *("Checks", "Not checked", "But note"),
}


def test_no_heading_denies_the_numbers_of_its_sentence(simulated):
    run, _ = simulated
    assert not re.search(r"\b(nan|inf|None)\b|-[\d.]+ points \(.*?\) below|(up|keeps) -\d", "\n".join(run.findings))
    for heading, _, text in (each.partition(". ") for each in run.findings):
        assert heading in NO_CLAIM | TESTED_ELSEWHERE or CLAIMS[heading](*map(float, re.findall(SHARE, text)))


def test_temporal_sampling_is_set_beside_the_best_single_checkpoint(simulated):
    run, _ = simulated
    table, sentences = run.table("temporal_sampling"), [each for each in run.findings if each.startswith("Temporal")]
    assert len(sentences) == table.query("t > 1 and k >= t and gain.notna()").task.nunique()
    for text in sentences:
        (task, k), (spread, best, *_) = re.search(r"On (\w+), (\d+) samples", text).groups(), re.findall(SHARE, text)
        alone = run.table("checkpoints_alone").query(f"task == '{task}' and metric == 'pass' and k == {k}")
        assert written(alone.value.max()) == best
        assert ("does as well alone" in text) == (float(best) >= float(spread)) or spread == best


def test_with_one_phase_the_answer_and_the_phase_agree(simulated):
    run, _ = simulated
    phases, summary = run.table("phases"), run.table("summary").query("measure == 'accuracy'").set_index("task")
    words = {"improved": "gained", "degraded": "lost", "stable": "held", "inconclusive": "too close to call"}
    if phases.phase.nunique() == 1:
        assert phases.verdict.map(words).tolist() == summary.verdict[phases.task].tolist()
    else:
        assert phases.groupby("task").change.sum().to_dict() == pytest.approx(summary.change.to_dict())


def by_count(*right, samples=1):
    return (np.arange(100)[:, None, None] < np.array(right)[:, None]).repeat(samples, 2)


@pytest.mark.parametrize(
    ("right", "heading"),
    [
        ((10, 95, 20), "Rise mostly undone"),
        ((10, 95, 70), "Rise partly kept"),
        ((10, 95, 93), "Rise kept"),
        ((30, 95, 5), "Rise undone"),
        ((90, 13, 33), "Partly recovered"),
        ((90, 10, 88), "Recovered"),
        ((90, 50, 10), "Fell further"),
        ((90, 10, 11), "No recovery shown"),
    ],
)
def test_a_heading_says_what_a_later_phase_did(tmp_path, right, heading):
    run = stored(tmp_path, {"t": by_count(*right)}, ["base", "math", "recovery"])
    (sentence,) = (each for each in run.findings if "after phase recovery" in each)
    assert sentence.startswith(f"{heading}. t ")
    assert re.findall(SHARE, sentence)[:3] == [f"{each}.0" for each in right]


def test_a_task_that_fell_to_nothing_and_returned_is_not_called_untouched(tmp_path):
    run = stored(tmp_path, {"t": by_count(90, 0, 90, samples=16)}, ["base", "math", "recovery"])
    assert re.fullmatch(
        r"Fell and recovered\. t fell from 90.0% at step 0 to 0.0% at step 1 .* ends at 90.0%\.", run.answer[1]
    )


def test_small_falls_in_two_phases_add_up_to_a_loss_that_has_a_step(tmp_path):
    """Five problems flip in each phase. McNemar's p is 2 / 2**5 for either, and 2 / 2**10 for both."""
    run = stored(tmp_path, {"t": by_count(60, 55, 50)}, ["base", "one", "two"])
    assert set(run.table("phases").verdict) == {"inconclusive"}
    assert run.table("summary")[["verdict", "p_value", "first_step"]].values.tolist() == [["lost", 2 / 2**10, 2]]


def test_one_step_and_no_base_model(tmp_path):
    assert stored(tmp_path / "a", {"t": by_count(40)}).answer == [
        "Only the base model is scored, so nothing can be compared yet.",
        "Not tested. t is at 40.0% at step 0.",
        "Inconclusive. A check needs both the base model, as step 0, and a checkpoint.",
    ]
    assert stored(tmp_path / "b", {"t": by_count(40, 80)}, first_step=7).answer[0].startswith("From step 7 to step 8")


@pytest.mark.parametrize("first_step", [0, 100])
def test_an_answer_that_names_no_checkpoint_says_what_that_would_take(tmp_path, first_step):
    answer = stored(tmp_path, dict.fromkeys("tu", by_count(40, 80)), first_step=first_step).answer
    (advice,) = (each for each in answer if each.startswith("No advice."))
    assert "report.target=TASK" in advice
    assert ("the base model's results as step 0" in advice) == (first_step > 0)


def test_a_task_that_stops_early_is_told_at_its_own_last_step(tmp_path):
    """Two problems are lost for good and two are gained, so neither task changes as a whole."""
    swapped = by_count(50, 50, 50, samples=32)
    swapped[:2, 1:], swapped[-2:, 1:] = False, True
    answer = stored(tmp_path, {"long": swapped, "short": swapped[:, :2]}).answer
    for task, step in (("long", 2), ("short", 1)):
        assert f"No clear change. At step {step}, it is too close to call on {task}." in answer
        forgotten = f"At step {step}, some problems are clearly below their own best: 2 of 100 on {task}."
        assert f"Forgotten. {forgotten}" in answer


def test_the_terminal_prints_a_scorecard_and_findings_md_has_the_rest(tmp_path, capsys, computed):
    store_fine_tune(tmp_path, [30, 50, 45], [0.1, 2, 0.2], weights=[0.5], taken_over=[20], wiki=[0, 0.2, 0])
    tf_train("report", f"out={tmp_path}")
    run, lines = Run(tmp_path), capsys.readouterr().out.partition("\n\n")[0].splitlines()
    assert len(lines) <= 12
    assert lines[0] == "Fail: step 20 against the base model. Take step 21 (blend 0.5) (inconclusive)."
    assert [re.split(" {2,}", line.strip()) for line in lines[2:4]] == [
        ["holdout", "pass", "0.0% to 83.3%", "+83.3 points (+72.5 to +94.1)", "######|", "o-", "pass, +75.0 points"],
        [
            *("drift (takeover rate)", "fail", "0.0% to 100.0%", "+100.0 points (+87.8 to +100.0)"),
            *("o-####|", "inconclusive, +0.0 points"),
        ],
    ]
    assert re.findall("`(tf-train .*?)`", "\n".join(lines)) == [f"tf-train export out={tmp_path}"]
    assert [each.partition(".")[0] for each in run.answer[1:6]] == ["Gained", "Lost", "Lost", *["When and why"] * 2]
    assert run.answer[0] == "From the base model to step 20, the last checkpoint:"
    assert any(each.startswith("Best candidate. For holdout, step 21 (blend 0.5) is") for each in run.answer)
    text = re.sub(r"\\|\*\*", "", (tmp_path / "report/findings.md").read_text()).lower()
    assert [each for each in (*run.answer, *run.findings, *run.notes) if each.lower() not in text] == []


def test_with_many_tasks_the_terminal_keeps_to_a_dozen_lines_and_to_the_worst(tmp_path, capsys):
    stored(tmp_path, {f"task_{n}": by_count(90, 90 - 2 * n) for n in range(20)} | {"goal": by_count(10, 90)})
    tf_train("report", f"out={tmp_path}", "report.target=goal")
    lines = capsys.readouterr().out.partition("\n\n")[0].splitlines()
    *rows, others = (line.split() for line in lines[2:] if line.startswith("  "))
    assert (len(lines), [row[0] for row in rows[:3]]) == (12, ["goal", "task_19", "task_18"])
    assert len(rows) + int(others[0]) == 21


def test_a_vote_that_old_checkpoints_spoil_is_told_beside_the_pass_rate(tmp_path):
    """Three checkpoints agree on a wrong answer, and the last is always right."""
    right = by_count(0, 0, 0, 0, 100, samples=8)
    run = RunFolder(tmp_path)
    run.save_settings({})
    table = outcomes(right, answer=np.where(right, "1", "2")).astype({"problem_id": str})
    OutcomeStore(run).append(table.assign(protocol="p").to_dict("records"))
    (sentence,) = (each for each in Run(tmp_path).findings if each.startswith("Temporal"))
    assert re.search(r"Pass@8 of 100.0%.*majority vote is right on 0.0%: -100.0 points", sentence)


def test_a_loss_that_only_a_blend_shows_is_not_laid_to_training(tmp_path):
    store_fine_tune(tmp_path, [50, 30], [0.1, 2], weights=[0.5], taken_over=[11], wiki=[0, 0.3])
    run = Run(tmp_path)
    assert set(run.table("losses").at_step) == {11}
    assert not {"lost"} & set(run.table("summary").verdict) and not run.table("summary").on_the_way.any()


def test_runs_that_fall_by_very_different_amounts_do_not_simply_agree(tmp_path):
    for name, right in {"a": 5, "b": 65, "c": 8}.items():
        stored(tmp_path / name, {"t": by_count(90, right)})
    for other, differ in (("b", True), ("c", False)):
        row = Run(tmp_path / "a", compare=[tmp_path / other]).table("agreement").iloc[0]
        assert (row.agreement, row.sizes_differ, row.lowest_change) == ("agree", differ, pytest.approx(-0.85))
