"""`variants` and `seeds`: what each run trains, what the runs share, and what a failure costs."""

import threading
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from commands import metrics, tf_train
from tiny import sums, write_rows

from tf_train import load_outcomes
from tf_train.checkpoints.base_model import size_without_download
from tf_train.config.compose import compose_config, compose_keywords
from tf_train.config.stages import TrainingConfig
from tf_train.errors import RunError
from tf_train.pipeline.study_runs import study_runs
from tf_train.runtime.machine import Machine
from tf_train.training.plan import plan_phases
from tf_train.training.side_by_side import Demand, Sharing, share_machine, train_side_by_side

REMEDIES = ["study=remedies", "model=m", "train.data=gsm8k", "out=out"]


def phases_by_run(request):
    return {run.folder.path.name: plan_phases(TrainingConfig.of(run.config)) for run in study_runs(request.config)}


@pytest.mark.parametrize(
    ("keys", "plain", "low", "lora"),
    [([], 1e-5, 2e-6, 1e-4), (["train.lr=3e-4"], 3e-4, 6e-5, 3e-3), (["train.lora_rank=64"], 1e-4, 2e-5, 1e-4)],
)
def test_the_remedies_follow_the_users_rate(keys, plain, low, lora):
    runs = phases_by_run(compose_config([*REMEDIES, *keys, "variants.lora={train.lora_rank:16,train.lr:auto}"]))
    assert {name: [plan.method for plan in plans] for name, plans in runs.items()} == {
        "out": ["sft", "blend"],
        "anchor": ["sft", "blend"],
        "replay": ["sft", "blend"],
        "eaft": ["sft"],
        "low_lr": ["sft"],
        "lora": ["sft", "blend"],
    }
    assert [plans[0].lr for plans in runs.values()] == [plain, plain, plain, plain, low, lora]
    assert (runs["lora"][0].lora_rank, runs["replay"][0].replay, runs["out"][0].replay) == (16, 0.25, 0)


def test_a_variant_is_the_study_with_its_keys_however_they_are_written(tmp_path):
    keys = ["train.lr=1e-6", "train.steps=7", "train.data={a.jsonl:3,gsm8k:1}", "train.verl.sft.optim.weight_decay=0.5"]
    (wanted,) = phases_by_run(compose_config(["study=finetune", *REMEDIES[1:], *keys]))["out"]
    nested = {"lr": 1e-6, "steps": 7, "data": {"a.jsonl": 3, "gsm8k": 1}, "verl.sft.optim.weight_decay": 0.5}
    (tmp_path / "study.yaml").write_text(f"defaults: [finetune]\nvariants: {{v: {{train: {nested | {'lr': 1}}}}}}")
    requests = [
        compose_config(["study=finetune", *REMEDIES[1:], *(f"variants.v.{key}" for key in keys)]),
        compose_config([f"study={tmp_path / 'study.yaml'}", *REMEDIES[1:], "variants.v.train.lr=1e-6"]),
        compose_keywords(
            {"study": "finetune", "model": "m", "out": "out", "train.data": "x", "variants": {"v": {"train": nested}}}
        ),
    ]
    assert [phases_by_run(request)["v"] for request in requests] == [[wanted]] * 3


def test_seeds_repeat_each_variant_and_leave_the_scoring_seed():
    dropped = ["variants.lora=null", "variants.anchor=null", "variants.eaft=null", "~variants.replay"]
    request = compose_config([*REMEDIES, "seeds=[4,2]", "seed=9", *dropped])
    seeds = {name: plans[0].seed for name, plans in phases_by_run(request).items()}
    assert list(seeds.items()) == [("out", 4), ("low_lr", 4), ("seed_2", 2), ("low_lr-seed_2", 2)]
    assert {run.config.seed for run in study_runs(request.config)} == {9}
    assert list(phases_by_run(compose_config([*REMEDIES, "variants={}"]))) == ["out"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["variants.a.lr=1"], "Did you mean variants.a.train.lr?"),
        (["variants.a.train.lrr=1"], "variants.a: unknown key train.lrr"),
        (["variants.a.train.lr=fast"], "variants.a: train.lr=fast"),
        (["variants.a.train.lr=-1"], "variants.a: train.lr=-1.0 must be"),
        (["variants.a.eval.limit=3"], "All runs share eval.limit"),
        (["variants.a.train.holdout=3"], "All runs share train.holdout"),
        (["variants.a.train.verl.sft.optim.lr=3"], "variants.a: train.verl.sft.optim.lr is set by tf-train"),
        (["variants.a.phases.blnd=null"], "no phase blnd"),
        (["variants.a=3"], "variants.a takes keys"),
        (["variants.seed_1.train.lr=1", "seeds=[0,1]"], "two runs of the study would be in"),
        (["variants.a.seed=1", "seeds=[0,1]"], "Keep one of them"),
        (["seeds=[1,1]"], "a seed twice"),
    ],
)
def test_refusals(refused, keys, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in refused("run", *REMEDIES, *keys)
    assert not list(tmp_path.iterdir())


def test_runs_share_the_base_and_survive_a_failure(model, tmp_path, monkeypatch, trained, computed, capsys):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("sums.jsonl"), sums((n, 1) for n in range(12)))
    study = ["study=finetune", f"model={model}", "train.data=sums.jsonl", "train.holdout=4", "tasks=[holdout]"]
    study += ["train.steps=1", "train.lora_rank=4", "train.lr=0.1", "eval.max_tokens=2", "out=out"]
    study += ["variants.low.train.lr=0.5x", "seeds=[1,2]"]
    healthy = trained.adapter

    def main_run_fails(job, step):
        if job.run.path.name == "out":
            raise RunError("out of memory")
        return healthy(job, step)

    trained.adapter = main_run_fails
    tf_train("run", *study, status=1)
    assert "These failed: out. The first: out of memory" in capsys.readouterr().err.splitlines()[-1]
    assert [(job.plan.lr, job.plan.seed) for job in trained] == [(0.1, 1), (0.05, 1), (0.1, 2), (0.05, 2)]
    assert [job.checkpoint.step for job in computed] == [0, 0, 1, 1, 1, 1, 1, 1], (
        "answers and likelihoods, the base once"
    )
    assert set(load_outcomes("out/runs/low-seed_2").step) == {0, 1}

    trained.adapter = healthy
    del trained[:], computed[:]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    tf_train("run", "out=../out")
    assert ([job.run.path.name for job in trained], len(computed)) == (["out"], 2)
    monkeypatch.chdir(tmp_path)
    tf_train("run", *study)
    assert (len(trained), len(computed)) == (1, 2)
    assert pd.read_csv("out/report/runs.csv").run.nunique() == 4


def test_a_stored_variants_code_needs_trust(model, tmp_path, monkeypatch, trained, refused):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("sums.jsonl"), sums([(1, 1)]))
    key = "variants.v.train.verl.sft.model.external_lib=theirs"
    tf_train("train", "study=sft", f"model={model}", "train.data=sums.jsonl", "train.steps=1", key, "out=out")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    assert refused("train", "out=out").endswith(key)


def demands(count, weights, *keys, study="sft"):
    config = compose_config([f"study={study}", "model=m", "train.data=gsm8k", *keys]).config
    return [Demand(plan_phases(TrainingConfig.of(config)), config.train, size_without_download(weights))] * count


NODE = Machine(8, 64, planned_gpu_bytes=80 << 30)
CLUSTER = replace(NODE, nodes=2, address="auto", ray_gpus=8, ray_cpus=64)


@pytest.mark.parametrize(
    ("wanted", "machine", "asked", "each", "at_once"),
    [
        (lambda: demands(12, "org/m-1B"), NODE, None, 1, 8),
        (lambda: demands(3, "org/m-1B"), NODE, None, 2, 3),
        # 16 bytes for each of 7B weights are 104 GiB, which leaves two GPUs no room to work.
        (lambda: demands(12, "org/m-7B"), NODE, None, 4, 2),
        (lambda: demands(12, "org/m-7B", "train.lora_rank=16"), NODE, None, 1, 8),
        (lambda: demands(4, "org/unknown"), NODE, None, 8, 1),
        (lambda: demands(4, "org/unknown", "train.processes=2"), NODE, None, 2, 4),
        (lambda: demands(4, "org/m-1B"), NODE, 1, 8, 1),
        (lambda: demands(4, "org/m-1B"), CLUSTER, None, 4, 4),
        (lambda: demands(4, "org/m-1B", study="grpo"), CLUSTER, None, 16, 1),
        (lambda: [replace(each, resumes_with=2) for each in demands(2, "org/m-1B")], NODE, None, 2, 2),
        (lambda: demands(4, "org/m-1B"), Machine(0, 8), None, 0, 1),
        (lambda: demands(4, "org/m-1B"), Machine(0, 8), 2, 0, 2),
    ],
)
def test_shares_of_a_machine(wanted, machine, asked, each, at_once):
    sharing = share_machine(wanted(), machine, asked)
    assert (sharing.gpus_of(0), sharing.at_once) == (each, at_once)


def test_no_gpu_is_given_to_two_runs_at_once(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    sizes, busy, seen = [2, 4, 1, 1, 2], set(), {}
    first_three = threading.Barrier(3, timeout=30)

    def train(run, gpus):
        assert busy.isdisjoint(gpus)
        busy.update(gpus)
        seen[run] = gpus
        if run in (0, 2, 3):
            first_three.wait()
        busy.difference_update(gpus)

    train_side_by_side(Sharing(Machine(4, 8), [Machine(size, 2) for size in sizes], 4), train)
    assert [len(seen[run]) for run in range(5)] == sizes
    assert (seen[0], seen[2], seen[3], sorted(seen[1])) == (["4", "5"], ["6"], ["7"], ["4", "5", "6", "7"])


@pytest.mark.trainer
def test_real_trainers_side_by_side(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("sums.jsonl"), sums((n, 1) for n in range(12)))
    study = ["study=sft", f"model={model}", "train.data=sums.jsonl", "train.steps=2", "train.batch_size=4", "out=out"]
    tf_train("train", *study, "variants.fast.train.lr=0.1", "train.side_by_side=2")
    runs = [Path("out"), Path("out/runs/fast")]
    plain, fast = ([line["loss"] for line in metrics(run)] for run in runs)
    assert (plain[0] == fast[0], plain[1] == fast[1]) == (True, False)
    started, ended = (
        [(run / name).stat().st_mtime for run in runs] for name in ("trainer/sft/job.json", "metrics.jsonl")
    )
    assert max(started) < min(ended)
