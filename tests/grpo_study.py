"""Two steps of SFT, then ten of GRPO, on a task that a tiny model can learn: every sum is 7."""

import json
import math
from statistics import fmean

import pytest
from commands import metrics
from tiny import load_plainly, log_likelihood, make_model, sums, write_rows
from transformers import AutoTokenizer

from tf_train import is_correct
from tf_train.config.schema import Config
from tf_train.config.stages import ImportConfig
from tf_train.importers.source import read_source

KEYS = ["study=study.yaml", "model=model"]
_STUDY = """\
train: {batch_size: 8, save_every: 3, lr: 0.01}
phases:
  warm: {method: sft, data: others.jsonl, steps: 2}
  rl:
    method: grpo
    data: seven.jsonl
    steps: 10
    max_tokens: 1
    verl: {grpo: {actor_rollout_ref.rollout.n: 8, trainer.rollout_data_dir: rollouts}}
"""
# For `model.external_lib`, which VERL imports in each worker. While the file `stale` holds a step's number, the
# updates from that step on do not reach the rollouts.
STALE = """\
from pathlib import Path
from tf_train.training.trainers.cpu.rollout import TransformersRollout

update, stale = TransformersRollout.update_weights, Path(__file__).with_name("stale")

async def update_until_stale(self, weights, **details):
    if not stale.exists() or details["global_steps"] < int(stale.read_text()):
        await update(self, weights, **details)

TransformersRollout.update_weights = update_until_stale
"""


def make_study(folder):
    make_model(folder / "model", alphabet="0123456789+=\n", initializer_range=0.1, head_dim=32)
    write_rows(folder / "seven.jsonl", sums((a, 7 - a) for a in range(8)))
    write_rows(folder / "others.jsonl", sums((a, 0) for a in (1, 2, 3, 4, 5, 6, 8, 9)))
    (folder / "study.yaml").write_text(_STUDY)


def entropy(folder, checkpoint):
    """Of the one-token response, over the eight prompts of every batch. It takes in all 20 log-probabilities."""
    model, encode = load_plainly(folder / "model", checkpoint), AutoTokenizer.from_pretrained(folder / "model").encode
    prompts = [encode(f"<user>{a}+{7 - a}=<end>\n<assistant>") for a in range(8)]
    log_probs = [[log_likelihood(model, prompt, [token]) for token in range(20)] for prompt in prompts]
    return fmean(-sum(math.exp(each) * each for each in row) for row in log_probs)


def check_learning(folder, out):
    lines = metrics(out)
    assert [(line["step"], line["phase"]) for line in lines] == [(n, "warm" if n < 3 else "rl") for n in range(1, 13)]
    assert lines[-1]["reward"] > lines[2]["reward"] + 0.2
    # Rollouts from weights that are one step old would put this above 0.02.
    assert max(line["rollout_corr/log_ppl_abs_diff"] for line in lines[2:]) < 1e-5
    # GRPO's first log-probabilities are the SFT checkpoint's, and its last are those of its own step 11.
    for step in (2, 11):
        assert lines[step]["actor/entropy"] == pytest.approx(
            entropy(folder, out / f"checkpoints/step_{step}"), abs=1e-5
        )
    assert lines[2]["actor/entropy"] != pytest.approx(entropy(folder, folder / "model"), abs=1e-3)
    rollouts = [json.loads(line) for line in (out / "logs/rollouts/10.jsonl").read_text().splitlines()]
    assert [each["score"] for each in rollouts] == [is_correct(each["output"], "7") for each in rollouts]
    # VERL counts from the start of the phase, and a step's rollouts are drawn before its update.
    imported = read_source(ImportConfig.of(Config(source=str(out / "logs/rollouts")))).outcomes
    assert imported.groupby("step").correct.mean().to_dict() == {n: line["reward"] for n, line in enumerate(lines[2:])}
