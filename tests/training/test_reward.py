import asyncio

import pytest
from commands import tf_train
from tiny import sums, write_rows

from tf_train.errors import UserError
from tf_train.grading.user_function import UserFunction

SOURCE = """
def two(reference, response): return reference > response
def swapped(prompt, completion): return 1
def unfilled(response, answer=None): return 1
def named(prompt, response): return len(prompt) + len(response)
async def verls(data_source, solution_str, ground_truth, extra_info=None): return {"score": len(ground_truth)}
def nothing(response): return None
def greedy(response, weather): return 1
"""


@pytest.fixture(autouse=True)
def rewards(tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "nowhere")  # puts sys.path back afterwards


def score(name):
    function = UserFunction.find(name, "train.reward")
    return asyncio.run(function.reward(response="ab", reference="cde", prompt="fghij"))["score"]


@pytest.mark.parametrize(
    ("name", "expected"), [("my_rewards.py:two", 1), ("my_rewards:named", 7), ("my_rewards.verls", 3)]
)
def test_the_forms_of_a_reward_function(name, expected):
    assert score(name) == expected


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("my_rewards.py", "name a function"),
        ("my_rewards.py:swapped", "passed for 'completion'"),
        ("my_rewards.py:unfilled", "passed for 'answer'"),
        ("absent:f", "No module named"),
        ("my_rewards.py:f", "has no function f"),
        ("my_rewards.py:greedy", "weather"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused(name, said):
    with pytest.raises(UserError, match=said):
        UserFunction.find(name, "train.reward")


def test_a_reward_that_is_no_number_is_never_taken_as_zero():
    with pytest.raises(ValueError, match="returned None"):
        score("my_rewards.py:nothing")


def test_a_run_does_not_go_on_with_an_edited_reward(model, tmp_path, trained, refused):
    keys = ["study=grpo", f"model={model}", f"train.data={write_rows(tmp_path / 'sums.jsonl', sums([(1, 2)]))}"]
    keys += ["train.steps=1", "train.lora_rank=4", "train.reward=my_rewards.py:two", "out=out"]
    tf_train("train", *keys)
    (tmp_path / "my_rewards.py").write_text(SOURCE.replace("reference > response", "reference < response"))
    assert "train.reward is not the code" in refused("train", *keys)
