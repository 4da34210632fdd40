"""`train.holdout`, and the study that needs nothing but a model and data."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from commands import snapshot, tf_train
from tiny import write_rows

from tf_train import Run, load_outcomes
from tf_train.config.compose import compose_config
from tf_train.config.schema import Eval
from tf_train.config.stages import TrainingConfig
from tf_train.errors import UserError
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.problem import Measure
from tf_train.training.data.study_data import StudyData
from tf_train.training.plan import plan_phases

TICKETS = [{"prompt": f"Ticket {n}", "response": json.dumps({"queue": "AB"[n % 2]})} for n in range(40)]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def split(rows, *keys):
    """The questions that are trained on, and the held-out tasks."""
    write_rows(Path("rows.jsonl"), rows)
    config = compose_config(["study=sft", "train.data=rows.jsonl", *keys]).config
    data, plans = StudyData(None), plan_phases(TrainingConfig.of(config))
    tasks = load_tasks(["holdout"], None, Eval(), held_out=data.hold_out(plans).rows)
    return [each.statement for each in data.examples(list(plans[-1].data)[-1], plans[-1])], tasks


@pytest.mark.parametrize(("holdout", "count"), [("5", 5), ("0.25", 10), ("auto", 4), ("0.001", 1)])
def test_no_held_out_prompt_is_trained_on_whatever_the_seed_or_order(holdout, count):
    trained, (task,) = split(TICKETS * 2, f"train.holdout={holdout}")
    asked = [each.question for each in task.problems]
    assert (len(asked), len(trained), set(asked) & set(trained)) == (count, 2 * (40 - count), set())
    assert split(TICKETS[::-1], f"train.holdout={holdout}", "seed=5")[1][0].problems == task.problems


@pytest.mark.parametrize(
    ("row", "key", "measures", "reference"),
    [
        ({"response": "word " * 30}, "study=sft", Measure.LIKELIHOOD, "word " * 29 + "word"),
        ({"response": "word " * 30, "answer": 7}, "study=sft", Measure.LIKELIHOOD | Measure.ACCURACY, "7"),
        ({"answer": 7}, "study=grpo", Measure.ACCURACY, "7"),
        ({"choices": ["x", "y"], "answer": "y"}, "study=sft", Measure.ACCURACY, "B"),
        (
            {"response": [CALL]},
            "study=sft",
            Measure.LIKELIHOOD | Measure.ACCURACY,
            '{"name": "f", "arguments": {"a": 1}}',
        ),
    ],
)
def test_each_form_of_row_is_scored_as_it_can_be(row, key, measures, reference):
    _, (task,) = split([{"question": f"Q{n}"} | row for n in range(4)], "train.holdout=1", key)
    assert (task.name, task.measures, task.problems[0].reference) == ("holdout", measures, reference)


def test_no_phase_trains_on_a_held_out_prompt():
    write_rows(Path("more.jsonl"), TICKETS + [{"prompt": f"Hi {n}", "response": "Hello"} for n in range(9)])
    keys = "train.holdout=5", "phases.sft.max_rows=10", "phases.more={method:sft,data:more.jsonl}"
    trained, tasks = split(TICKETS, *keys)
    asked = {each.question for task in tasks for each in task.problems}
    assert (len(asked), len(trained), asked & set(trained)) == (10, 39, set())
    assert split(TICKETS, "train.holdout=5", "train.max_rows=10", "seed=1")[1][0].problems == tasks[0].problems


def conversation(number, turns, opening):
    texts = [*opening, *(f"{who} {turn} of chat {number}" for turn in range(turns) for who in "QA")]
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def as_transcript(messages):
    history = "".join(f"{each['role'].title()}: {each['content']}\n" for each in messages[:-1])
    return {"prompt": f"{history}Assistant:", "response": messages[-1]["content"]}


@pytest.mark.parametrize("opening", [(), ("Hi", "Hello")])
@pytest.mark.parametrize("form", [lambda messages: {"messages": messages}, as_transcript])
def test_no_turn_of_a_held_out_conversation_is_trained_on(form, opening):
    chats = [conversation(n, 3, opening) for n in range(20)]
    rows = [form(chat[:end]) for chat in chats for end in range(2, len(chat) + 1, 2)]
    trained, (task,) = split(rows, "train.holdout=10")
    held, learned = (
        {*re.findall(r"chat \d+", " ".join(texts))} for texts in ([p.question for p in task.problems], trained)
    )
    assert (len(task.problems), len(held), len(learned), len(trained), held & learned) == (10, 4, 16, 48, set())


def test_no_window_teaches_the_turn_that_a_held_out_window_ends_with():
    rows = [{"messages": conversation(n, 5, ())[start : start + 4]} for n in range(20) for start in (0, 2, 4, 6)]
    trained, (task,) = split(rows, "train.holdout=10")
    assert len(task.problems) == 10 and len(trained) >= 50
    assert not {each.turns[-1][1] for each in task.problems} & {turn for row in trained for turn in row.split("\n\n")}


def test_a_later_source_holds_out_no_turn_of_an_earlier_one():
    write_rows(Path("more.jsonl"), [{"messages": conversation(n, 1, ())} for n in range(30)])
    rows = [{"messages": conversation(n, 2, ())} for n in range(20)]
    trained, (_, later) = split(rows, "train.holdout=5", "phases.more={method:sft,data:more.jsonl}")
    assert len(trained) == 20 and all(int(each.question.split()[-1]) >= 20 for each in later.problems)


def test_a_mixture_has_a_task_for_each_source():
    write_rows(Path("chat.jsonl"), [{"prompt": f"Hi {n}", "response": "Hello"} for n in range(9)])
    _, tasks = split(TICKETS, "train.holdout=2", "train.data={chat.jsonl:1,rows.jsonl:3}")
    assert [(task.name, task.problems[0].question[:2]) for task in tasks] == [("holdout", "Ti"), ("holdout_chat", "Hi")]


@pytest.mark.parametrize(("value", "said"), [("40", "leaves nothing"), ("1.5", "whole number"), ("-1", "whole number")])
def test_a_holdout_that_cannot_be(value, said):
    with pytest.raises(UserError, match=said):
        split(TICKETS, f"train.holdout={value}")


@pytest.mark.trainer
def test_a_narrow_finetune_is_taken_over_and_not_advised(model, computed, capsys):
    write_rows(Path("rows.jsonl"), TICKETS)
    command = ["run", "study=finetune", f"model={model}", "train.data=rows.jsonl", "train.lr=0.02", "train.steps=24"]
    command += ["train.save_every=12", "eval.limit=24", "eval.max_tokens=20", "out=run"]
    command += ["tasks=[holdout,drift]"]
    tf_train(*command)
    run = Run("run")
    assert len(Path("run/holdout/holdout.jsonl").read_text().splitlines()) == 4
    assert set(load_outcomes("run").task) == {"holdout"}
    assert run.table("likelihood").verdict.iloc[-1] == "better"
    assert run.table("drift").takeover.tolist() == [False, True, True]
    assert pd.isna(run.table("ship").step[0])
    assert run.verdict["status"] == "fail"

    before = snapshot(Path("run"))
    computed.clear()
    tf_train(*command)
    tf_train("eval", "out=run")
    assert (computed, snapshot(Path("run"))) == ([], before)
    tf_train(*command, "train.holdout=2", status=2)
    assert "train.holdout was auto" in capsys.readouterr().err
