import json
import math
from statistics import fmean

import pytest
from commands import TF_TRAIN, beyond_loopback, metrics, run_watched, tf_train
from tiny import load_plainly, log_likelihood, make_model, sums, write_rows
from transformers import AutoTokenizer

from tf_train import is_correct

pytestmark = pytest.mark.trainer


@pytest.fixture
def keys(tmp_path):
    """Every sum is 7, and a response is one token of 20."""
    model = make_model(tmp_path / "model", alphabet="0123456789+=\n", initializer_range=0.1)
    data = write_rows(tmp_path / "seven.jsonl", sums((a, 7 - a) for a in range(8)))
    return [
        *("train", "study=grpo", f"model={model}", f"train.data={data}", f"out={tmp_path / 'out'}"),
        *("train.steps=10", "train.batch_size=8", "train.save_every=3", "train.max_tokens=1", "train.lr=0.01"),
        "train.verl.grpo.actor_rollout_ref.rollout.n=8",
        f"train.verl.grpo.trainer.rollout_data_dir={tmp_path / 'rollouts'}",
    ]


def check_learning(folder):
    lines = metrics(folder / "out")
    assert [line["step"] for line in lines] == list(range(1, 11))
    assert lines[-1]["reward"] > lines[0]["reward"] + 0.3
    # Rollouts from weights that are one step old would put this above 0.02.
    assert max(line["rollout_corr/log_ppl_abs_diff"] for line in lines) < 1e-5

    # Step 10 drew its rollouts from the weights of step 9.
    rollouts = [json.loads(line) for line in (folder / "rollouts/10.jsonl").read_text().splitlines()]
    assert [each["score"] for each in rollouts] == [is_correct(each["output"], "7") for each in rollouts]
    model = load_plainly(folder / "model", folder / "out/checkpoints/step_9")
    encode = AutoTokenizer.from_pretrained(folder / "model").encode
    prompts = [encode(f"<user>{a}+{7 - a}=<end>\n<assistant>") for a in range(8)]
    log_probs = [[log_likelihood(model, prompt, [token]) for token in range(20)] for prompt in prompts]
    entropy = fmean(-sum(math.exp(each) * each for each in row) for row in log_probs)
    assert entropy == pytest.approx(lines[-1]["actor/entropy"], abs=1e-5)


def test_full_weights_learn_and_nothing_leaves_the_machine(keys, tmp_path):
    assert beyond_loopback(run_watched([*TF_TRAIN, *keys], tmp_path)) == set()
    check_learning(tmp_path)


def test_an_adapter_learns_on_two_processes(keys, tmp_path):
    tf_train(*keys, "train.lora_rank=4", "train.processes=2")
    check_learning(tmp_path)
