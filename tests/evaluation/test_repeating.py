"""What a repeated or changed command computes. The real engine runs here in the test's own process."""

import shutil

import pandas as pd
import pytest
from commands import snapshot, tf_train
from tiny import make_adapter, make_model, make_run, sums, write_rows

from tf_train import Run, load_outcomes
from tf_train.grading import grader
from tf_train.results.store import OutcomeStore

PROBLEMS = sums((n, 1) for n in range(6))


@pytest.fixture
def sweep(model, tmp_path, computed):
    """`sweep(*keys)` runs `eval` on a base and two adapters, and returns how many outcomes it computed."""

    def sweep(*keys, status=0):
        computed.clear()
        tf_train("eval", f"out={sweep.run.path}", f"tasks=[{sweep.task}]", "eval.max_tokens=6", *keys, status=status)
        return sum(len(job.requests) // (1 if job.decoding else 2) for job in computed)

    sweep.run = make_run(tmp_path / "run", model)
    sweep.task = write_rows(tmp_path / "sums.jsonl", PROBLEMS)
    sweep.outcomes = lambda: load_outcomes(sweep.run.path)
    return sweep


def test_only_what_is_missing_runs(sweep, model, tmp_path):
    assert sweep("eval.limit=4", "eval.samples=2") == 3 * 4 * 2
    stored = snapshot(sweep.run.outcomes)
    assert sweep("eval.limit=4", "eval.samples=2", "eval.workers=2") == 0
    assert snapshot(sweep.run.outcomes) == stored
    assert sweep("eval.samples=2") == 3 * 2 * 2
    assert sweep("eval.samples=3") == 3 * 6
    piecemeal = sweep.outcomes()

    sweep.run = make_run(tmp_path / "at once", model)
    sweep("eval.samples=3")
    columns = ["step", "problem_id", "sample", "response", "seed"]
    pd.testing.assert_frame_equal(piecemeal[columns], sweep.outcomes()[columns])
    assert piecemeal.seed.is_unique
    assert (piecemeal.groupby(["step", "problem_id"]).response.nunique() > 1).all()


def test_an_interrupted_sweep_reports_the_whole_span_and_goes_on(sweep, computed):
    def interrupt_after(jobs):
        def interfere(job):
            if len(computed) == jobs:
                raise KeyboardInterrupt

        return interfere

    write_rows(sweep.task, sums((n, 1) for n in range(150)))
    computed.interfere = interrupt_after(8)  # three shards each at steps 0 and 4, and two at step 2
    sweep("eval.max_tokens=1", status=130)
    computed.interfere = lambda _: None
    assert sweep("eval.max_tokens=1") == 150 - 2 * 64

    sweep.run = make_run(sweep.run.path.with_name("early"), sweep.run.state.model)
    computed.interfere = interrupt_after(7)
    sweep("eval.max_tokens=1", "eval.cache_gb=0", status=130)
    tf_train("report", f"out={sweep.run.path}")
    assert "sums is not scored at 1 of the steps (first: 2)" in " ".join(Run(sweep.run.path).notes)
    assert pd.read_csv(sweep.run.report / "accuracy.csv").problems.tolist() == [150, 150]


def test_four_samples_graded_wrong_right_right_right(sweep):
    write_rows(sweep.task, PROBLEMS[:1])
    sweep("eval.samples=4", "eval.temperature=1", "eval.steps=[0]")
    stored = sweep.outcomes()
    assert stored.response.nunique() == 4
    for path in sweep.run.outcomes.iterdir():
        path.unlink()
    rows = stored.assign(response=["7", "1", "1.0", r"\boxed{1}"], grader="older").replace({float("nan"): None})
    OutcomeStore(sweep.run).append(rows.to_dict("records"))
    assert sweep("eval.samples=4", "eval.temperature=1", "eval.steps=[0]") == 0
    assert pd.read_csv(sweep.run.report / "accuracy.csv").accuracy.tolist() == [0.75]


@pytest.mark.parametrize("change", ["eval.max_tokens=5", "eval.chat_template=false", "eval.dtype=bfloat16", "seed=1"])
def test_another_protocol_supersedes_and_never_deletes(sweep, change):
    sweep("eval.samples=2")
    first = sweep.outcomes()
    assert sweep("eval.samples=2", change) == len(first)
    assert set(sweep.outcomes().protocol).isdisjoint(first.protocol)
    assert len(sweep.outcomes()) == len(pd.read_parquet(sweep.run.superseded)) == len(first)
    assert sweep("eval.samples=2") == 0
    pd.testing.assert_frame_equal(sweep.outcomes(), first)


def test_settings_that_cannot_change_a_response_keep_it(sweep, tmp_path):
    sweep()
    assert sweep("seed=1", "eval.top_p=0.5", "eval.temperature=0") == 0
    sweep.task = write_rows(tmp_path / "pick.jsonl", [{"question": "q", "choices": ["x", "y"], "answer": "A"}])
    assert sweep() == 3
    assert sweep("eval.max_tokens=9", "eval.samples=4", "seed=2") == 0
    assert sweep.outcomes().groupby("task").size().to_dict() == {"pick": 3, "sums": 18}


def test_a_lower_limit_reports_only_those_problems(sweep):
    sweep()
    assert sweep("eval.limit=2") == 0
    assert set(pd.read_csv(sweep.run.report / "accuracy.csv").problems) == {2}
    assert sweep() == 0
    assert len(sweep.outcomes()) == 18


def test_replaced_weights_are_scored_again_and_deleted_ones_are_kept(sweep, model):
    sweep()
    make_adapter(sweep.run.checkpoints / "step_2", model, seed=99)
    shutil.rmtree(sweep.run.checkpoints / "step_4")
    assert sweep() == 6
    assert sweep.outcomes().groupby("step").size().to_dict() == {0: 6, 2: 6, 4: 6}


def test_a_response_follows_its_problem_and_a_new_reference_only_regrades(sweep):
    sweep()
    before = sweep.outcomes().query("step == 0").set_index("question").response
    edited = [{"problem": "new", "answer": "1"}, *PROBLEMS[::-1]]
    edited[1] = edited[1] | {"answer": before[edited[1]["problem"]]}
    write_rows(sweep.task, edited)
    assert sweep() == 3
    after = sweep.outcomes().query("step == 0")
    assert after.question.tolist() == [row["problem"] for row in edited]
    assert after.response.tolist()[1:] == before.tolist()[::-1]
    assert after.correct.iloc[1]


def test_a_new_grader_generates_nothing(sweep, monkeypatch):
    sweep()
    monkeypatch.setattr(grader, "GRADER_VERSION", "better")
    assert sweep() == 0
    assert sweep.outcomes().grader.tolist() == ["better"] * 18


def test_long_prompts_and_cut_responses_are_marked(sweep):
    write_rows(sweep.task, [{"problem": "a" * 2000, "answer": "1"}, PROBLEMS[0]])
    sweep()
    outcomes = sweep.outcomes()
    assert outcomes.prompt_truncated.tolist() == [True, False] * 3
    assert outcomes.cut_off.any()
    assert (outcomes[outcomes.cut_off].response_tokens == 6).all()
    assert Run(sweep.run.path).table("accuracy").prompt_truncated.tolist() == [0.5] * 3
    assert "50.0% of prompts were too long" in " ".join(Run(sweep.run.path).notes)


def test_another_base_never_joins_a_run(sweep, refused, tmp_path):
    sweep()
    stored = snapshot(sweep.run.path)
    assert "holds a different run" in refused(
        "eval", f"out={sweep.run.path}", f"model={make_model(tmp_path / 'm', seed=1)}"
    )
    assert snapshot(sweep.run.path) == stored


def test_another_file_cannot_take_a_tasks_name_but_a_moved_one_keeps_it(sweep, refused, tmp_path):
    sweep()
    other = write_rows(tmp_path / "elsewhere/sums.jsonl", sums([(8, 8)]))
    assert "has another task named sums" in refused("eval", f"out={sweep.run.path}", f"tasks=[{other}]")
    sweep.task = write_rows(other, PROBLEMS)
    assert sweep() == 0


def test_a_model_that_trained_without_its_template_is_by_default_asked_without_it(sweep):
    phase = {"name": "sft", "method": "sft", "start": 0, "steps": 4, "chat_template": False}
    sweep.run.save_settings({"trained": [phase]})
    assert sweep()
    assert sweep("eval.chat_template=false") == 0


def test_prompts_unlike_those_of_training_and_a_lost_last_checkpoint_are_pointed_out(sweep, capsys):
    phase = {"name": "sft", "method": "sft", "start": 0, "steps": 4, "chat_template": None}
    sweep.run.save_settings({"trained": [phase]})
    state = {"step": 4, "folder": "", "device": "cpu", "processes": 1}
    write_rows(sweep.run.trainer / "state.json", [state])
    shutil.rmtree(sweep.run.checkpoints / "step_4")
    sweep("eval.chat_template=false")
    assert "without the chat template, which is not how the model is trained" in capsys.readouterr().err
    assert "its last checkpoint here is step 2" in " ".join(Run(sweep.run.path).notes)


def test_grade_takes_a_mended_answer_key_and_needs_neither_the_model_nor_the_file(sweep, computed, monkeypatch):
    sweep()
    write_rows(sweep.task, [PROBLEMS[0] | {"answer": sweep.outcomes().response[0]}, *PROBLEMS[1:]])
    shutil.rmtree(sweep.run.checkpoints)
    computed.clear()
    tf_train("grade", f"out={sweep.run.path}")
    assert sweep.outcomes().correct[0]
    assert len(pd.read_parquet(sweep.run.superseded)) == 3
    sweep.task.unlink()
    monkeypatch.setattr(grader, "GRADER_VERSION", "rules-next")
    tf_train("grade", f"out={sweep.run.path}")
    assert (set(sweep.outcomes().grader), sweep.outcomes().correct[0], computed) == ({"rules-next"}, True, [])


def test_a_recheck_scores_the_last_checkpoint_again_apart_from_the_outcomes(sweep, computed):
    sweep()
    assert sweep("eval.recheck=true") == 6
    assert [(job.checkpoint.step, len(job.requests)) for job in computed] == [(4, 3), (4, 3)]
    assert sweep("eval.recheck=true") == 0
    assert len(sweep.outcomes()) == 18
    assert pd.read_csv(sweep.run.report / "forgetting.csv").engine_noise.tolist() == [0]
