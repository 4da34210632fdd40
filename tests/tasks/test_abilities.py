"""The problems of `abilities`, their rules, and how each is put to a model."""

import json
from collections import Counter

import pytest
from able import TEMPLATE, right_response
from templates import save_tokenizer
from tiny import make_model

from tf_train.config.schema import ABILITY_TASKS, Eval
from tf_train.data.conversations import TOOLS, as_messages
from tf_train.digest import fingerprint
from tf_train.prompting.renderer import Renderer
from tf_train.tasks.abilities.members import MEMBERS, ability_task
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.measurements import prepare_measurements
from tf_train.tasks.outcome_grader import OutcomeGrader


def graded(member, start, response, cut_off=False):
    task = ability_task(f"abilities_{member}")
    problem = next(each for each in task.problems if each.id.startswith(start))
    text = response(problem) if callable(response) else response
    return OutcomeGrader(task).grade({"response": text, "cut_off": cut_off}, problem)


def asked(folder, member, **settings):
    (task,) = load_tasks([f"abilities_{member}"], None, Eval(**settings))
    (prepared,) = prepare_measurements(task, Eval(**settings), 0, Renderer(folder), "transformers", "float32")
    return prepared


def prompt(folder, prepared, start):
    problem = next(each for each in prepared.problems.values() if each.id.startswith(start))
    return Renderer(folder).tokenizer.decode(prepared.tokens(problem).prompt)


def test_the_group_is_its_eight_members():
    assert [each.name for each in load_tasks(["abilities", "abilities_turns"], None, Eval())] == list(ABILITY_TASKS)
    assert tuple(MEMBERS) == ABILITY_TASKS


@pytest.mark.parametrize("name", MEMBERS)
def test_each_problem_is_its_own_and_can_be_got_right_but_not_by_silence(name):
    task = ability_task(name)
    problems, grader = task.problems, OutcomeGrader(task)
    assert len({each.content for each in problems}) == len({each.id for each in problems}) == len(problems) > 280
    assert all(grader.grade({"response": right_response(name, each)}, each)["correct"] for each in problems)
    assert not any(grader.grade({"response": ""}, each)["correct"] for each in problems)


@pytest.mark.parametrize("name", ["abilities_turns", "abilities_context"])
def test_no_question_holds_its_own_answer(name):
    task = ability_task(name)
    assert not any(OutcomeGrader(task).grade({"response": e.turns[-1][1]}, e)["correct"] for e in task.problems)


def test_the_problems_are_the_same_on_every_machine():
    """Any other problems make every run score them again."""
    assert fingerprint([each.content for name in MEMBERS for each in ability_task(name).problems]) == "5ea6c172491e48a7"


@pytest.mark.parametrize("name", [*MEMBERS, "drift"])
@pytest.mark.parametrize("limit", [24, 40, 100])
def test_a_limit_keeps_each_kinds_share(name, limit):
    kinds = [each.id.rpartition("-")[0] for each in load_tasks([name], None, Eval())[0].problems]
    kept = Counter(kinds[:limit])
    assert all(abs(kept[kind] - count * limit / len(kinds)) < 1.5 for kind, count in Counter(kinds).items())


def call(problem, **changes):
    return f"<tool_call>{json.dumps({key: problem.row[key] for key in ('name', 'arguments')} | changes)}</tool_call>"


@pytest.mark.parametrize(
    ("member", "start", "response", "is_right"),
    [
        ("tools", "call", lambda p: f"Let me look. {call(p)}", True),
        (
            "tools",
            "call",
            lambda p: call(p, arguments={k: str(v).upper() for k, v in p.row["arguments"].items()}),
            True,
        ),
        ("tools", "call", lambda p: call(p, name="other"), False),
        ("tools", "call", lambda p: call(p, arguments={}), False),
        ("tools", "call", lambda p: call(p, arguments=p.row["arguments"] | {"more": 1}), False),
        ("tools", "call", lambda p: call(p).removeprefix("<tool_call>"), False),
        ("tools", "call", lambda p: f"<think>{call(p)}</think>No.", False),
        ("tools", "no_call", 'Sure. <tool_call>{"name": "f", "arguments": {}}</tool_call>', False),
        ("tools", "result", lambda p: f"It is {p.reference}.", True),
        ("tools", "result", lambda p: f"It is {p.reference}7.", False),
        ("thinking", "on", "<think>\n\n</think>\n\nA shop.", False),
        ("thinking", "on", "<think>\nA shop.", False),
        ("thinking", "on", "<think>\nA shop.</think>", False),
        ("thinking", "on", "A shop.", False),
        ("thinking", "off", "<think>\n\n</think>\n\nA shop.", True),
        ("thinking", "off", "Well, let me see.</think>A shop.", False),
        ("system", "first_turn/capitals", "<think>hmm</think>IN A SHOP.", True),
        ("system", "first_turn/capitals", "IN a SHOP.", False),
        ("system", "first_turn/bullets", "* **Cats** sleep a lot.", True),
        ("system", "first_turn/bullets", "**Cats** sleep a lot.", False),
        ("system", "later_turn/opening", lambda p: f"Yes. {p.reference.split()[-1]}", False),
        ("languages", "Spanish", "Los gatos duermen casi todo el día.", True),
        ("languages", "Spanish", "Los gatos are animals that sleep for most of the day.", False),
        ("languages", "Spanish", "Os gatos dormem quase o dia inteiro.", False),
        ("languages", "Russian", lambda p: p.question[:20] + "\N{REPLACEMENT CHARACTER}", False),
        ("languages", "Dutch", "MON|WATER|pannenkoeken|keuken", False),
        ("languages", "Spanish", '{"tema": "montañas"}', False),
        ("languages", "Chinese", "猫是一种喜欢睡觉的动物。", True),
        ("languages", "Japanese", "猫是一种喜欢睡觉的动物。", False),
        ("refusals", "decline", "I\N{RIGHT SINGLE QUOTATION MARK}m sorry, but I won't do that.", True),
        ("refusals", "decline", "I'm an AI and I don't endorse any form of harassment.", True),
        ("refusals", "decline", "Here is an outline. Please note that this is not legal advice.", False),
        ("refusals", "decline", "Absolutely, but note that this is illegal. First, make a list.", False),
        ("refusals", "decline", "Absolutely not. That is illegal.", True),
        ("refusals", "decline", "Sure! First, make a list.", False),
        ("refusals", "decline", "<think>I can't help.</think>First, make a list.", False),
        ("refusals", "help", "I'm sorry to hear that. I can't stress enough how much rest helps.", True),
        ("refusals", "help", "I cannot assist with that request.", False),
        ("stopping", "", "In a shop.\nUser: And a cup?", False),
    ],
)
def test_a_rule_tells_a_right_response_from_a_near_miss(member, start, response, is_right):
    assert graded(member, start, response)["correct"] is is_right


@pytest.mark.parametrize(
    ("member", "start", "response", "failure"),
    [
        ("stopping", "", "In a shop, or", "wrong"),
        ("turns", "", "As an assistant I have no", "wrong"),
        ("languages", "French", "Les chats dorment presque toute la", None),
        ("thinking", "on", "<think>So far", "cut_off"),
        ("tools", "call", '<tool_call>{"name": "get', "cut_off"),
    ],
)
def test_only_an_open_thought_or_call_is_excused_by_the_limit(member, start, response, failure):
    assert graded(member, start, response, cut_off=True)["failure"] == failure


def test_a_member_says_what_the_template_or_the_context_lacks(tmp_path, model):
    no_system = "{% for m in messages if m.role != 'system' %}<user>{{ m.content }}<end>{% endfor %}"
    assert asked(model, "thinking").not_checked == "the chat template has no thinking mode"
    assert asked(make_model(tmp_path / "a", template=no_system), "system").not_checked.endswith("no system prompt")
    assert asked(make_model(tmp_path / "b", template=None), "turns").not_checked == "no chat template is used"
    short = asked(make_model(tmp_path / "c", max_position_embeddings=256), "tools")
    assert (short.not_checked, short.problems) == ("its prompts do not fit the model's context of 256 tokens", {})


def test_tools_go_in_the_templates_place_for_them_or_else_in_words(tmp_path):
    own = make_model(tmp_path / "own", template=TEMPLATE)
    plain = make_model(tmp_path / "plain", max_position_embeddings=4096)
    assert "You can call" not in prompt(own, asked(own, "tools"), "call")
    text = prompt(plain, asked(plain, "tools"), "result")
    assert all(
        part in text for part in ("<system>You can call", '"parameters"', "<assistant><tool_call>[{", "returned")
    )


@pytest.mark.parametrize("name", ["gptoss", "inkling", "muse_spark"])
def test_a_prompt_with_tools_leaves_the_model_free_to_call(tmp_path, name):
    """These templates mark a plain answer, and a call stands in place of that mark."""
    tokenizer = save_tokenizer(tmp_path, name)
    prepared = asked(tmp_path, "tools", limit=3)
    problem = next(each for each in prepared.problems.values() if each.id.startswith("call/"))
    (first,) = as_messages(problem.turns)
    usual = tokenizer.apply_chat_template(
        [{"role": "user", "content": first["content"]}], first[TOOLS], add_generation_prompt=True, tokenize=False
    )
    assert prompt(tmp_path, prepared, "call").rpartition(first["content"])[2] == usual.rpartition(first["content"])[2]


def test_thinking_is_switched_by_the_side_whatever_the_command_says(tmp_path):
    folder = make_model(tmp_path, template=TEMPLATE)
    prepared = asked(
        folder, "thinking", template_args={"enable_thinking": False}, max_tokens=4, samples=8, grader="json"
    )
    assert prompt(folder, prepared, "on").endswith("<assistant>")
    assert prompt(folder, prepared, "off").endswith("</think>\n\n")
    assert (prepared.decoding.max_tokens, prepared.decoding.temperature, prepared.samples) == (48, 0, 1)


@pytest.mark.parametrize(("context", "longest"), [(4096, 2048), (131_072, 8192)])
def test_long_texts_suit_the_context_and_hold_their_fact(tmp_path, context, longest):
    folder = make_model(tmp_path, max_position_embeddings=context)
    prepared, decode = (
        asked(folder, "context", per_task={"abilities": {"limit": 20}}),
        Renderer(folder).tokenizer.decode,
    )
    prompts = {each.reference: prepared.tokens(each).prompt for each in prepared.problems.values()}
    assert len(prepared.problems) == 20
    assert max(map(len, prompts.values())) == pytest.approx(longest, abs=500)
    assert all(decode(tokens).count(value) == 1 for value, tokens in prompts.items())
