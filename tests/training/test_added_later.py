"""What a finished study takes on: a recovery phase, a variant with other data, and the end of a variant."""

from pathlib import Path

import pytest
from commands import tf_train
from tiny import sums, write_rows

from tf_train import load_outcomes
from tf_train.errors import RunError
from tf_train.pipeline import replay
from tf_train.run_folder.folder import RunFolder

OUT = "out=runs/first"


@pytest.fixture
def finished(model, tmp_path, monkeypatch, trained, computed):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("sums.jsonl"), sums((n, 1) for n in range(12)))
    write_rows(Path("replay/prompts.jsonl"), [{"prompt": "hello"}, {"prompt": "world"}])  # the user's own folder
    keys = ["train.data=sums.jsonl", "train.holdout=4", "train.lora_rank=4", "train.steps=1", "train.batch_size=2"]
    scoring = ["tasks=[holdout]", "eval.max_tokens=2", "eval.dtype=bfloat16"]
    tf_train("run", "study=finetune", f"model={model}", *keys, *scoring, OUT)


def test_a_recovery_phase_whose_replay_is_drawn_as_the_run_is_scored(finished, monkeypatch):
    dtypes, real = [], replay.ScoringJob
    monkeypatch.setattr(replay, "ScoringJob", lambda *given: dtypes.append(given[2].dtype) or real(*given))
    recovery = "{method:sft,replay:1,steps:1,replay_tokens:4,replay_prompts:replay/prompts.jsonl}"
    tf_train("run", OUT, f"phases.recovery={recovery}")
    assert [phase.name for phase in RunFolder("runs/first").state.training.trained] == ["sft", "recovery"]
    assert (dtypes, set(load_outcomes("runs/first").step)) == (["bfloat16"], {0, 1, 2})
    assert [path.name for path in Path("replay").iterdir()] == ["prompts.jsonl"]


def test_later_variants_are_scored_on_the_rows_that_an_earlier_one_held_out(finished):
    write_rows(Path("general.jsonl"), sums((n, 7) for n in range(12)))
    tf_train("run", OUT, "variants.mixed.train.data={sums.jsonl:9,general.jsonl:1}")
    tf_train("run", OUT, "variants.low.train.lr=0.5x")
    tasks = [set(load_outcomes(Path("runs/first", each)).task) for each in (".", "runs/mixed", "runs/low")]
    assert tasks == [{"holdout", "holdout_general"}] * 3


def test_dropped_variants_stay_dropped(finished, trained):
    def fail(job, step):
        raise RunError("out of memory")

    trained.adapter = fail
    tf_train("run", OUT, "variants.bad.train.lr=0.5x", status=1)
    tf_train("run", OUT, "variants={}")
    tf_train("run", OUT)
