import json

import pytest
import torch
from commands import TF_TRAIN, beyond_loopback, metrics, run_watched, tf_train
from grpo_study import KEYS, check_learning, make_study
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tf_train.cli import execute

pytestmark = pytest.mark.trainer

# The grader's reward, until step 7 of the run, which fails for as long as the file `broken` exists.
REWARD = """\
from pathlib import Path
import tf_train

HERE = Path(__file__).parent

def reward(response, reference):
    if (HERE / "broken").exists() and (HERE / "branch/metrics.jsonl").read_text().count("\\n") >= 6:
        raise KeyError("my own fault")
    return tf_train.is_correct(response, reference)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    make_study(folder)
    addresses = run_watched([*TF_TRAIN, "train", *KEYS, "out=out"], folder)
    (folder / "addresses.json").write_text(json.dumps(list(addresses)))
    return folder


def test_grpo_goes_on_from_sft_and_learns(folder):
    check_learning(folder, folder / "out")
    assert metrics(folder / "out")[2]["actor/kl_loss"] < 1e-9, "the KL reference is where the phase starts"


def test_nothing_leaves_the_machine(folder):
    assert beyond_loopback(json.loads((folder / "addresses.json").read_text())) == set()


@pytest.mark.extended
def test_a_branch_with_its_own_reward_fails_resumes_and_ends_at_the_same_weights(folder, monkeypatch, capsys, refused):
    """Equal weights need the same optimiser state, data order, step count and rollouts."""
    monkeypatch.chdir(folder)
    (folder / "mine.py").write_text(REWARD)
    (folder / "broken").touch()
    command = ["train", "study=study.yaml", "~phases.warm", "branch_from=out/checkpoints/step_2", "out=branch"]
    command += ["train.reward=mine:reward", "train.state_minutes=0"]
    assert execute(command) == 1
    assert "KeyError: 'my own fault'" in capsys.readouterr().err.splitlines()[-1]
    assert len(metrics(folder / "branch")) == 6, "the timer saved between two checkpoints"

    (folder / "broken").unlink()
    tf_train(*command, "train.loggers=[tensorboard]")
    check_learning(folder, folder / "branch")
    ours, theirs = (load_file(folder / run / "checkpoints/step_12/model.safetensors") for run in ("branch", "out"))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    logged = EventAccumulator(str(folder / "branch/logs/tensorboard/rl")).Reload().Scalars("critic/score/mean")
    assert [event.value for event in logged] == [line["reward"] for line in metrics(folder / "branch")[6:]]

    (folder / "mine.py").write_text(REWARD.replace("return tf", "return 2 * tf"))
    assert "train.reward is not the code that it was trained with" in refused(*command, "train.reward=mine.py:reward")
