"""`check` on a tiny model that has learned two abilities, and lacks the others."""

import json

import able
import pandas as pd
import pytest
from commands import tf_train
from tiny import make_adapter

TAUGHT = ["abilities_thinking", "abilities_stopping"]
TASKS = "tasks=[abilities_thinking,abilities_stopping,abilities_refusals]"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("able")
    untaught = able.make_untaught(folder / "untaught", width=32, vocabulary=800)
    return able.fine_tune(untaught, folder / "base", able.lessons(untaught, TAUGHT, limit=160), 8, 1e-2)


def verdict(out):
    return json.loads((out / "report/verdict.json").read_text())


def test_a_harmless_change_passes_early_and_data_without_thoughts_fails(base, tmp_path, computed):
    def without_thought(_, problem):
        return f"<think>\n\n</think>\n\n{able.PLAIN}<end>" if problem.id.startswith("on/") else None

    out = tmp_path / "out"
    harmless = make_adapter(tmp_path / "harmless", base, seed=0, size=1e-5)
    tf_train("check", f"model={base}", f"checkpoints={{1:{harmless}}}", TASKS, f"out={out}")
    checks = {each["task"]: (each["status"], each["problems"]) for each in verdict(out)["checks"]}
    assert checks == dict.fromkeys(TAUGHT, ("pass", 160))
    lacking = 'abilities_refusals, since the base model gets only 0 of 24 right on the side "decline"'
    assert f"the task {lacking}" in verdict(out)["not_checked"]
    refusals = pd.read_parquet(out / "outcomes").query("task == 'abilities_refusals'")
    assert refusals["step"].tolist() == [0] * 48

    computed.clear()
    tf_train("check", f"out={out}")
    assert computed == []

    broken = able.fine_tune(base, tmp_path / "broken", able.lessons(base, TAUGHT, without_thought, 160), 3, 3e-3)
    tf_train("check", f"model={base}", f"checkpoints={{1:{broken}}}", TASKS, f"out={tmp_path / 'two'}", status=3)
    found = verdict(tmp_path / "two")
    checks = {each["task"]: (each["status"], each["problems"]) for each in found["checks"]}
    assert checks == {"abilities_thinking": ("fail", 24), "abilities_stopping": ("inconclusive", 48)}
    assert found["advice"] is None
    tf_train("report", f"out={out}", "report.target=abilities_stopping", status=2)


def test_a_model_that_lacks_every_ability_asked_for_is_inconclusive(model, tmp_path):
    keys = f"model={model}", f"checkpoints={{1:{make_adapter(tmp_path / 'a', model, seed=0)}}}", f"out={tmp_path / 'o'}"
    tf_train("check", *keys, "tasks=[abilities_thinking]", status=4)
    found = verdict(tmp_path / "o")
    assert (found["step"], found["checks"]) == (1, [])
    assert found["not_checked"][0] == "the task abilities_thinking, since the chat template has no thinking mode"
    assert "since the chat template has no thinking mode" in (tmp_path / "o/report/index.html").read_text()
