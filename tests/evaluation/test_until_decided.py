"""eval.until_decided through the commands, with the real engine. The first look is made small, to be quick."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest
from commands import tf_train
from tiny import make_adapter, make_run, write_rows

from tf_train import Run, load_outcomes
from tf_train.checkpoints.checkpoint import step_folder, write_manifest
from tf_train.evaluation import problem_subsets
from tf_train.pipeline import scoring

PROBLEMS = [{"question": f"{n}?", "choices": ["a", "b"], "answer": "AB"[n % 2]} for n in range(200)]


@pytest.fixture
def sweep(model, tmp_path, computed, monkeypatch, capsys):
    """Scores a base and an adapter that changes next to nothing. Returns the number of requests computed."""
    monkeypatch.setattr(problem_subsets, "FIRST_LOOK_PROBLEMS", 20)

    def add_step(step, size=1e-6):
        make_adapter(step_folder(sweep.run, step), model, seed=step, size=size)
        base = sweep.run.stored_settings()["base"]
        write_manifest(step_folder(sweep.run, step), {"step": step, "phase": "sft", "kind": "trained", "base": base})

    def sweep(*keys, status=0):
        computed.clear()
        capsys.readouterr()
        tf_train("eval", f"out={sweep.run.path}", *keys, status=status)
        sweep.said = " ".join("".join(capsys.readouterr()).split())
        return sum(len(job.requests) for job in computed)

    sweep.run, sweep.add_step = make_run(tmp_path / "run", model, steps=()), add_step
    add_step(2)
    sweep.task = f"tasks=[{write_rows(tmp_path / 'pick.jsonl', PROBLEMS)}]"
    sweep.notes = lambda: " ".join(Run(sweep.run.path).notes)
    sweep.sizes = lambda: {name: (e.scored, e.problems) for name, e in sweep.run.state.evaluation.evaluated.items()}
    sweep.ids = lambda: load_outcomes(sweep.run.path).groupby("step").problem_id.agg(frozenset).tolist()
    return sweep


def test_it_stops_resumes_and_extends(sweep, computed, capsys):
    # With no answer changed, the exact 98% bound is 1 - 0.02 ** (1 / n): 3.1 points at 125 problems, and 2.5 at 156.
    def interrupt(job):
        if len(computed) == 5:
            raise KeyboardInterrupt

    computed.interfere = interrupt
    first = sweep(sweep.task, "eval.until_decided=true", status=130)
    computed.interfere = lambda _: None
    assert "not all decided yet" in sweep.notes()

    assert first + sweep() == 2 * 156 * 2
    assert "156 of the 200 problems of pick" in sweep.notes()
    assert "Scoring stopped because the verdicts are decided" in sweep.notes()
    (check,) = Run(sweep.run.path).verdict["checks"]
    assert (check["task"], check["status"]) == ("pick", "pass")
    assert (check["low"], check["high"]) == pytest.approx((-0.021, 0.021), abs=5e-4)
    at_base, at_last = sweep.ids()
    assert at_base == at_last != set(map(str, range(156)))
    assert pd.read_csv(sweep.run.report / "phases.csv")[["verdict", "problems"]].values.tolist() == [["stable", 156]]
    assert not sweep.run.superseded.exists()
    tf_train("status", f"out={sweep.run.path}")
    assert "312 of 312 outcomes, on 156 of its 200 problems" in capsys.readouterr().out

    assert sweep(sweep.task, "eval.until_decided=true") == 0
    assert "already done" in sweep.said
    sweep.add_step(4)
    assert sweep() == 156 * 2
    assert sweep("eval.until_decided=false") == 3 * 44 * 2
    assert sweep.sizes() == {"pick": (None, 200)}
    assert "chosen at random" not in sweep.notes()
    assert sweep("eval.until_decided=true") == 0
    assert set(map(len, sweep.ids())) == {200}


def test_the_margin_and_the_seed_are_the_user_s(sweep):
    assert sweep(sweep.task, "eval.per_task.pick.until_decided=true", "report.margin=0.1") == 2 * 40 * 2
    chosen = sweep.ids()[0]
    sweep("seed=1")
    assert len(sweep.ids()[0]) == 40
    assert sweep.ids()[0] != chosen


def test_a_first_part_that_is_stored_does_not_bias_the_sample(sweep):
    sweep(sweep.task, "eval.until_decided=true", "report.margin=0.1")
    chosen = sweep.ids()[0]
    shutil.rmtree(sweep.run.outcomes)
    sweep(sweep.task, "eval.limit=100")
    lacking = sum(int(each) >= 100 for each in chosen)
    assert sweep(sweep.task, "eval.until_decided=true", "eval.cache_gb=0") == 2 * lacking * 2
    assert sweep.ids() == [chosen, chosen]


def test_texts(sweep, tmp_path):
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": f"Number {n} of many texts."} for n in range(200)])
    assert sweep(f"tasks=[{texts}]", "eval.until_decided=true") == 2 * 25
    assert sweep.sizes() == {"texts": (25, 200)}
    assert "texts that every step has" not in sweep.notes()


def test_the_runs_of_a_study_get_the_same_problems(sweep, model):
    other = make_run(sweep.run.runs / "noisy", model, steps=[2])
    sweep(sweep.task, "eval.until_decided=true", "report.margin=0.1")
    theirs = load_outcomes(other.path).groupby("step").problem_id.agg(frozenset).tolist()
    assert theirs == sweep.ids()
    assert len(theirs[0]) > 40


def test_a_group_is_sampled_in_proportion_or_not_at_all(sweep, tmp_path, monkeypatch):
    real = scoring.load_tasks
    monkeypatch.setattr(scoring, "load_tasks", lambda *a, **k: [replace(each, group="g") for each in real(*a, **k)])
    tasks = [write_rows(tmp_path / "few.jsonl", PROBLEMS[:20]), write_rows(tmp_path / "many.jsonl", PROBLEMS[20:80])]
    keys = f"tasks=[{tasks[0]},{tasks[1]}]", "eval.until_decided=true", "report.margin=0.1"
    sweep(*keys)
    assert load_outcomes(sweep.run.path).query("step == 0").task.value_counts().to_dict() == {"few": 10, "many": 30}
    assert "40 of the 80 problems of g" in sweep.notes()
    sweep(*keys, "eval.per_task.few.until_decided=false")
    assert len(load_outcomes(sweep.run.path)) == 2 * 80
    assert "all problems of many are scored, since another task of g is" in sweep.said


def test_nothing_more_is_scored_once_a_checkpoint_is_gone(sweep):
    sweep.add_step(4)
    sweep(sweep.task, "eval.until_decided=true", "report.margin=0.1")
    shutil.rmtree(step_folder(sweep.run, 4))
    assert sweep("report.margin=0.03") == 0
    assert "pick stays undecided at 40 problems, because step 4 can get no more" in sweep.said


def test_an_interrupted_last_round_resumes_there(sweep, computed):
    def interrupt(job):
        if len(computed) == 3:
            raise KeyboardInterrupt

    computed.interfere = interrupt
    sweep(sweep.task, "eval.until_decided=true", "eval.limit=45", status=130)
    computed.interfere = lambda _: None
    assert sweep() == 25 * 2
    assert not sweep.run.superseded.exists()


def test_a_watched_trainer_is_refused(sweep, model, tmp_path, refused):
    keys = f"out={tmp_path / 'other'}", f"model={model}", f"checkpoints={tmp_path}", sweep.task, "eval.watch=true"
    assert "may have deleted it" in refused("eval", *keys, "eval.until_decided=true")
