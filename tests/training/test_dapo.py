"""DAPO in VERL's trainer. The reward logs each rollout that it sees, and the rest is worked out from that log."""

import json
import shutil
from collections import defaultdict
from contextlib import contextmanager
from statistics import fmean

import pandas as pd
import pytest
import torch
from commands import metrics, tf_train
from grpo_study import STALE
from safetensors.torch import load_file
from tiny import make_model, write_rows

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.results.rollouts import RolloutStore
from tf_train.run_folder.folder import RunFolder
from tf_train.training.checkpoint_commit import read_state
from tf_train.training.phase import Decision
from tf_train.training.run_trainer import RunTrainer

pytestmark = pytest.mark.trainer

# Some problems are always right, some never, and the others are right if the response starts with an odd digit.
REWARD = """\
import json, os
from pathlib import Path

def reward(data_source, solution_str, extra_info):
    right = {"easy": True, "hard": False}.get(data_source, solution_str[:1] in tuple("13579"))
    lines = Path(os.environ["RUN"], "metrics.jsonl")
    step = 1 + (lines.read_text().count("\\n") if lines.exists() else 0)
    with open(os.environ["RUN"] + ".log", "a") as log:
        log.write(json.dumps({"step": step, "number": extra_info["number"], "right": right}) + "\\n")
    return {"score": 2 * right - 1, "acc": right, "level": extra_info["level"], "note": "no number"}
"""
BATCH, GROUP, STEPS, LIMIT, BUFFER = 4, 4, 4, 6, 4
KEYS = ["study=grpo", "model=model", "train.data=train.jsonl", "train.algorithm=dapo", "train.reward=mine.py:reward"]
KEYS += [f"train.batch_size={BATCH}", f"train.steps={STEPS}", f"train.max_tokens={LIMIT}", "train.lr=0.01"]
KEYS += ["train.save_every=2", f"train.verl.grpo.reward.reward_kwargs.overlong_buffer_cfg.len={BUFFER}"]
KEYS += ["train.verl.grpo.trainer.rollout_data_dir=dumps"]
KEYS += ["train.verl.grpo.actor_rollout_ref.model.external_lib=planted"]


class CopyingGuard:
    """Copies the run to `again` while the trainer waits at step 2, and lets it go on."""

    looks_at = (2,)

    def may_start(self):
        return True

    def decide(self, is_waiting):
        if is_waiting:
            shutil.copytree("out", "again", ignore=shutil.ignore_patterns(".train.*"))  # without the lease
        return Decision.GO_ON


@contextmanager
def training_in(folder, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("RUN", str(folder / out))
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        yield patch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dapo")
    make_model(folder / "model", alphabet="0123456789+=\n", initializer_range=0.1, head_dim=32)
    kinds = ["easy", "hard", "open", "open"] * 4
    rows = [{"question": f"{n}+1=", "data_source": kind, "Number": n} for n, kind in enumerate(kinds)]
    write_rows(folder / "train.jsonl", [row | {"extra_info": {"level": 3}} for row in rows])
    (folder / "mine.py").write_text(REWARD)
    (folder / "planted.py").write_text(STALE)

    def train_guarded(trainer, *given, train=RunTrainer.train):
        trainer.supervisor = CopyingGuard()
        train(trainer, *given)

    with training_in(folder, "out") as patch:
        patch.setattr(RunTrainer, "train", train_guarded)
        tf_train("train", *KEYS, "out=out")
    return folder


def test_it_trains_only_on_prompts_with_both_right_and_wrong_rollouts(folder):
    lines = metrics(folder / "out")
    assert all(line["sampling/groups"] > BATCH and not line["sampling/missing_groups"] for line in lines)
    for step in range(1, STEPS + 1):
        groups = defaultdict(list)
        for row in map(json.loads, (folder / f"out/logs/dumps/{step}.jsonl").read_text().splitlines()):
            groups[row["uid"].partition("_")[0]].append(row["output"][:1] in tuple("13579"))
        assert len(groups) == BATCH and all(0 < sum(group) < GROUP for group in groups.values())
    assert max(line["actor/pg_clipfrac"] for line in lines) > 0
    assert not any("actor/kl_loss" in line for line in lines)


def test_long_responses_lose_reward(folder):
    dumps = pd.concat(pd.read_json(path, lines=True, dtype={"output": str}) for path in folder.glob("out/logs/dumps/*"))
    penalties = dumps.score - (2 * dumps.output.str[:1].isin(tuple("13579")) - 1)
    assert set(penalties) <= {-over / BUFFER for over in range(BUFFER + 1)} and penalties.nunique() > 1
    # A token is a character, and special ones are not in the dump.
    assert (penalties <= -(dumps.output.str.len() - (LIMIT - BUFFER)).clip(lower=0) / BUFFER).all()


def test_every_rollout_is_counted_whether_it_is_trained_on_or_not(folder):
    seen, store = pd.read_json(folder / "out.log", lines=True), RolloutStore(RunFolder(folder / "out"), "grpo")
    numbers = {row.problem_id: int(row.question.partition("+")[0]) for row in store.problems().itertuples()}
    for line, tally in zip(metrics(folder / "out"), store.tallies(range(STEPS + 1)), strict=True):
        own = seen[seen.step == line["step"]]
        counted = pd.Series(tally.right, [numbers[each] for each in tally.problems]).groupby(level=0).sum()
        assert counted.to_dict() == own.groupby("number").right.sum().to_dict()
        assert (line["reward/acc"], line["reward/level"]) == (pytest.approx(fmean(own.right)), 3)
        assert line["reward"] == pytest.approx(2 * fmean(own.right) - 1 + line["reward/length_penalty"])
        assert line["entropy"] == pytest.approx(line["actor/entropy"], abs=1e-5)


@pytest.fixture(scope="module")
def resumed(folder):
    """The copy goes on for two steps more than the original. Its last rollouts come from stale weights."""
    again = RunFolder(folder / "again")
    assert (read_state(again).step, saved_steps(again), len(metrics(again.path))) == (2, [2], 2)
    (folder / "stale").write_text(str(STEPS + 1))
    with training_in(folder, "again"):
        tf_train("train", *KEYS, f"train.steps={STEPS + 2}", "out=again", status=1)
    return again


def test_stale_rollouts_stop_the_run_and_nothing_of_their_step_is_kept(resumed):
    assert f"at step {STEPS + 2}, rollouts do not come from the current weights" in resumed.last_failure("train")
    assert (saved_steps(resumed), len(metrics(resumed.path))) == ([2, STEPS], STEPS)


def test_a_resumed_run_draws_the_same_prompts_and_ends_at_the_same_weights(folder, resumed):
    """Equal weights need the same optimiser state, data order, step count and rollouts."""
    runs = [resumed, RunFolder(folder / "out")]
    ours, theirs = (RolloutStore(run, "grpo").tallies(range(STEPS + 1)) for run in runs)
    assert ours == theirs
    weights = (load_file(run.checkpoints / f"step_{STEPS}/model.safetensors") for run in runs)
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
