"""System prompts, template arguments, per-task values, reasoning models, mapped columns and a user's own grader."""

from pathlib import Path

import pytest
from commands import tf_train
from tiny import TEMPLATE, make_model, sums, write_rows
from transformers import AutoTokenizer

from tf_train import load_outcomes
from tf_train.config.schema import Eval
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Generation
from tf_train.prompting.responses import decode_response
from tf_train.tasks.measurements import prepare_task
from tf_train.tasks.problem import Choice, Problem, Task

SWITCH = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"  # as in Qwen 3
OPENER = TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"  # as in DeepSeek-R1


def prompts(computed, model):
    decode = AutoTokenizer.from_pretrained(model).decode
    return [decode(request.tokens) for job in computed if job.decoding for request in job.requests]


def test_a_tasks_own_settings_are_its_protocol_and_no_other_tasks(evaluate, computed, model):
    for name in "ab":
        write_rows(Path(f"{name}.jsonl"), sums([(1, 2)]))
    keys = [f"model={model}", "tasks=[a.jsonl,b.jsonl]", "eval.max_tokens=4"]
    evaluate(*keys)
    evaluate(*keys, "eval.per_task.b={system_prompt:'Be brief.',samples:2,top_k:3,stop:'\\n\\n'}")
    assert prompts(computed, model) == ["<s><system>Be brief.<end>\n<user>1+2=<end>\n<assistant>"] * 2
    assert (computed[0].decoding.top_k, computed[0].decoding.stop_texts) == (3, ("\n\n",))
    assert load_outcomes("out").groupby("task").size().to_dict() == {"a": 1, "b": 2}
    assert "no such task in tasks=" in evaluate(*keys, "eval.per_task.A.samples=2", status=2)
    assert "Did you mean samples" in evaluate(*keys, "eval.per_task.b.sample=2", status=2)
    assert "eval.per_task.b.samples=0" in evaluate(*keys, "eval.per_task.b.samples=0", status=2)


def prepared(tmp_path, template, problem, **settings):
    renderer = Renderer(make_model(tmp_path / "thinker", template=template))
    task = Task("t", (problem,), stop=("Q:",))
    return prepare_task(task, Eval(chat_template=True, **settings), 0, renderer, "transformers", "float32"), renderer


@pytest.mark.parametrize("template", [SWITCH, OPENER])
def test_thinking_is_off_for_likelihoods(tmp_path, template):
    problem = Problem("0", "q", "A", (Choice("x", "q", "x"), Choice("y", "q", "y")))
    asked, renderer = prepared(tmp_path, template, problem)
    request = asked.requests(None, [(problem, 0)])[0]
    assert renderer.tokenizer.decode(request.context).endswith("</think>")


def test_template_arguments_reach_the_template(tmp_path):
    problem = Problem("0", "q", "4")
    thinking, quiet = (
        prepared(tmp_path, SWITCH, problem, template_args=a)[0] for a in ({}, {"enable_thinking": False})
    )
    assert quiet.protocol.chat_template == f"{thinking.protocol.chat_template}<think></think>"
    assert (thinking.decoding.stop_texts, quiet.decoding.stop_texts) == ((), ("Q:",))


@pytest.mark.parametrize(
    ("text", "correct", "failure"),
    [(r"so \boxed{4}", False, "cut_off"), ("Q: 5?</think>It is 4. Q: 6", True, None), ("4</think>5", False, "wrong")],
)
def test_a_thought_that_the_template_opened(tmp_path, text, correct, failure):
    problem = Problem("0", "q", "4")
    asked, _ = prepared(tmp_path, OPENER, problem)
    outcome = asked._read(problem, iter([Generation(text, [1], [0.0], cut_off=False)]))
    marked = asked.grader.grade(outcome, problem)
    assert (marked["correct"], marked["failure"], marked["cut_off"]) == (correct, failure, failure == "cut_off")


def test_special_thought_tokens_stay_in_the_response(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    assert decode_response(tokenizer, tokenizer.encode("<think>a</think>b<end>"), (), ()) == "<think>a</think>b"


def test_messages_and_mapped_columns(evaluate, computed, model):
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    write_rows(Path("chat.jsonl"), [{"Messages": turns, "answer": 1}])
    Path("own.csv").write_text("My quiz\nKey;Text;First;Second;Right;answer\nk;Which?;x;y;y;unused\n")
    columns = "eval.per_task.own.columns={id:key,question:Text,choices:[first,second],answer:RIGHT}"
    evaluate(f"model={model}", "tasks=[chat.jsonl,own.csv]", "eval.max_tokens=2", columns)
    assert prompts(computed, model) == ["<s><system>s<end>\n<user>u<end>\n<assistant>a<end>\n<user>u<end>\n<assistant>"]
    own = load_outcomes("out").query("task == 'own'").iloc[0]
    assert (own.problem_id, own.question, list(own.choices), own.reference) == ("k", "Which?", ["x", "y"], "B")


def test_a_users_grader_that_fails_loses_nothing_and_marks_nothing_wrong(evaluate, computed, model):
    write_rows(Path("t.jsonl"), [{"question": f"q{n}", "wanted": n} for n in range(3)])
    Path("verdict.py").write_text("def right(response, row):\n    return 1 / row['wanted']\n")
    keys = [f"model={model}", "tasks=[t.jsonl]", "eval.max_tokens=2", "eval.grader=verdict.py:right"]
    assert "failed on 1 response," in evaluate(*keys, status=1)
    assert load_outcomes("out").correct.tolist() == [None, True, True]
    assert load_outcomes("out").score.tolist()[1:] == [1, 0.5]
    Path("verdict.py").write_text("def right(response, row):\n    return row['wanted'] == 2\n")
    evaluate(*keys)
    assert (load_outcomes("out").correct.tolist(), computed) == ([False, False, True], [])


def test_a_grader_for_one_task_stays_with_it_and_can_be_taken_back(evaluate, model):
    for name in "pq":
        write_rows(Path(f"{name}.jsonl"), [{"question": name, "answer": 12345}])
    Path("verdict.py").write_text("def right(response):\n    return True\n")
    evaluate(f"model={model}", "tasks=[p.jsonl,q.jsonl]", "eval.max_tokens=2")
    tf_train("grade", "out=out", "tasks=[p.jsonl]", "eval.grader=verdict.py:right")
    tf_train("grade", "out=out")
    assert load_outcomes("out").correct.tolist() == [True, False]
    tf_train("grade", "out=out", "eval.per_task.p.grader=null")
    assert load_outcomes("out").correct.tolist() == [False, False]
