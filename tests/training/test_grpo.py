import json

import pytest
import torch
from commands import TF_TRAIN, beyond_loopback, metrics, run_watched, tf_train
from grpo_study import KEYS, STALE, check_learning, make_study
from safetensors.torch import load_file

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.cli import execute
from tf_train.run_folder.folder import RunFolder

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
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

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


def test_stale_rollouts_stop_lora_in_the_precision_of_gpus_and_it_resumes(tmp_path, monkeypatch, capsys):
    make_study(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (tmp_path / "planted.py").write_text(STALE)
    (tmp_path / "stale").write_text("2")
    own = {"actor.fsdp_config.mixed_precision.param_dtype": "bf16", "rollout.dtype": "bfloat16", "rollout.n": 8}
    own |= {"model.external_lib": "planted"}
    command = ["train", "study=grpo", "model=model", "train.data=seven.jsonl", "train.lora_rank=4", "train.lr=0.1"]
    command += ["train.steps=4", "train.save_every=1", "train.batch_size=8", "train.max_tokens=1", "out=out"]
    command += [f"train.verl.grpo.actor_rollout_ref.{key}={value}" for key, value in own.items()]
    tf_train(*command, status=1)
    assert "at step 3, rollouts do not come from the current weights" in capsys.readouterr().err
    run = RunFolder("out")
    assert (saved_steps(run), len(metrics(run.path))) == ([1, 2], 2)

    (tmp_path / "stale").unlink()
    tf_train(*command)
    assert max(line["rollout_corr/log_ppl_abs_diff"] for line in metrics(run.path)) > 1e-4, "16 bits are in use"
    adapter = load_file(run.checkpoints / "step_4/adapter_model.safetensors")
    assert not any(each.equal(each.bfloat16().float()) for each in adapter.values())
