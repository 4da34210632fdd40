"""The launch scripts, and a study on a Ray cluster of two local nodes."""

import json
import os
import re
import secrets
import subprocess
import tempfile
from contextlib import ExitStack

import pandas as pd
import psutil
import pytest
from commands import CHECKOUT, PATH, in_namespace, metrics, wait_until
from grpo_study import KEYS, check_learning, make_study
from tiny import make_run, sums, write_rows

from tf_train.runtime.ray_session import PRIVATE_ENVIRONMENT
from tf_train.training.processes import kill_family


def test_the_scripts_pass_shellcheck():
    scripts = [*CHECKOUT.glob("launch/*.sh"), CHECKOUT / ".ci/run"]
    try:
        assert subprocess.run(["shellcheck", *scripts]).returncode == 0
    except FileNotFoundError:
        pytest.skip("needs shellcheck")


@pytest.fixture
def cluster(tmp_path):
    """Two nodes on a network of their own, and how to run a command there. One cannot see the folder `unshared`."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    (tmp_path / "unshared").mkdir()
    environment = os.environ | PRIVATE_ENVIRONMENT | {"PATH": PATH, "HOME": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_ADDRESS": "127.0.0.2:6379"}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would refuse the logical GPU
    start = ["ray", "start", "--block", "--num-cpus=5", "--num-gpus=1", "--min-worker-port=0", "--max-worker-port=0"]
    start += ["--dashboard-agent-listen-port=0", "--object-store-memory=200000000"]

    def start_node(name, command):
        log = tmp_path / f"{name}.log"
        with log.open("w") as file:
            node = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
        stack.callback(node.wait)
        stack.callback(kill_family, node.pid)
        wait_until(lambda: "Ray runtime started" in log.read_text(), node)
        return node.pid

    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        head = ["--head", "--node-ip-address=127.0.0.2", "--include-dashboard=false", f"--temp-dir={scratch}"]
        network = start_node("head", [*in_namespace("--net", "ip link set lo up"), *start, *head])
        there = [
            "nsenter",
            f"--target={network}",
            "--net",
            *(["--user", "--preserve-credentials"] if os.geteuid() else []),
        ]
        blind = in_namespace("--mount", f'mount -t tmpfs tmpfs "{tmp_path}/unshared"')
        other = start_node("other", [*there, *blind, *start, "--node-ip-address=127.0.0.3", "--address=127.0.0.2:6379"])

        def run(command, meanwhile=lambda process: None):
            with subprocess.Popen(
                [*there, *command], env=environment, cwd=tmp_path, stderr=subprocess.PIPE, text=True
            ) as process:
                stack.callback(process.kill)
                meanwhile(process)
                said = process.communicate(timeout=900)[1]
            return subprocess.CompletedProcess(command, process.returncode, stderr=said)

        run.other_node = other
        yield run


def workers(log):
    return {int(pid) for pid in re.findall(r"worker (\d+): loaded", log.read_text())} if log.exists() else set()


def loses_the_other_node(cluster, log):
    def meanwhile(sweep):
        """Once a worker on each node has scored, or is about to."""
        wait_until(lambda: len(workers(log)) == 2, sweep)
        there = {each.pid for each in psutil.Process(cluster.other_node).children(recursive=True)}
        assert len(workers(log) & there) == 1
        kill_family(cluster.other_node)

    return meanwhile


def test_the_doctor_looks_at_every_node_and_a_sweep_survives_the_loss_of_one(cluster, tmp_path, model):
    """In one test, since the cluster takes as long to start as either part."""
    launch = CHECKOUT / "launch/cluster.sh"
    assert cluster([launch, "doctor", "dry_run=true", "out=new/out"]).returncode == 0
    assert not (tmp_path / "new").exists()
    assert cluster([launch, "doctor", "out=unshared"]).returncode == 1
    assert f"does not share {tmp_path}/unshared" in (tmp_path / "unshared/tf-train-doctor.txt").read_text()

    # Long enough that a worker which starts late still finds work, and is in the middle of it when it is killed.
    make_run(tmp_path / "out", model)
    write_rows(tmp_path / "sums.jsonl", sums((n, 1) for n in range(4)))
    sweep = [launch, "eval", "out=out", "tasks=[sums.jsonl]", "eval.samples=16", "eval.max_tokens=99"]
    done = cluster(sweep, loses_the_other_node(cluster, tmp_path / "out/logs/eval.log"))
    assert done.returncode == 0, done.stderr
    assert "again: its worker died" in done.stderr
    outcomes = pd.read_parquet(tmp_path / "out/outcomes").groupby(["step", "problem_id"])["sample"]
    assert outcomes.size().tolist() == outcomes.nunique().tolist() == [16] * 3 * 4


@pytest.mark.trainer
@pytest.mark.extended
def test_a_lora_study_runs_on_two_nodes_and_its_sweep_survives_the_loss_of_one(cluster, tmp_path):
    make_study(tmp_path)
    command = [
        CHECKOUT / "launch/cluster.sh",
        "run",
        *KEYS,
        "train.lora_rank=4",
        "tasks=[seven.jsonl]",
        "eval.max_tokens=1",
        "eval.samples=64",
    ]

    refused = cluster([*command, "out=unshared/out"])
    assert refused.returncode == 2
    assert f"does not share {tmp_path}/unshared/out" in refused.stderr

    lose_a_node = loses_the_other_node(cluster, tmp_path / "out/logs/eval.log")
    done = cluster([*command, "out=out", "phases.mix={method:blend,toward:warm,weights:[0.5]}"], lose_a_node)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("on 2 CPU processes of 2 nodes") == 2
    assert "GRPO's KL reference is the base model, not step 2" in done.stderr
    assert "8 of the 8 training rows of phase rl match a test problem of seven" in done.stderr
    out = tmp_path / "out"
    check_learning(tmp_path, out)
    assert metrics(out)[2]["actor/kl_loss"] > 1e-4
    assert json.loads((out / "checkpoints/step_12/checkpoint.json").read_text())["kl_reference"] == 0
    accuracy = pd.read_csv(out / "report/accuracy.csv")
    assert accuracy.phase.tolist() == ["base", "warm", "rl", "rl", "rl", "rl", "mix"]
    assert pd.read_csv(out / "report/forgetting.csv").steps[0] == "2 5 8 11 12"
    assert "again: its worker died" in done.stderr
    outcomes = pd.read_parquet(out / "outcomes").groupby(["step", "problem_id"])["sample"]
    assert set(outcomes.size()) == set(outcomes.nunique()) == {64}


@pytest.mark.trainer
@pytest.mark.extended
def test_seeds_train_side_by_side_on_a_node_each(cluster, tmp_path):
    make_study(tmp_path)
    study = ["study=sft", "model=model", "train.data=seven.jsonl", "train.steps=2", "train.batch_size=2", "out=out"]
    done = cluster([CHECKOUT / "launch/cluster.sh", "train", *study, "seeds=[0,1]"])
    assert done.returncode == 0, done.stderr
    assert "Up to 2 runs train side by side, on 1 of the 2 GPUs each." in done.stderr
    runs = [tmp_path / "out", tmp_path / "out/runs/seed_1"]
    assert max((run / "trainer/sft/job.json").stat().st_mtime for run in runs) < min(
        (run / "metrics.jsonl").stat().st_mtime for run in runs
    )
    assert metrics(runs[0])[0]["loss"] != metrics(runs[1])[0]["loss"]
