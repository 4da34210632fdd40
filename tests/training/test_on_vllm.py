"""The GPU users' own path on a CPU: VERL's GRPO on its vLLM server, with its weight updates, then a vLLM sweep."""

import json
import os
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest
from commands import TF_TRAIN, metrics
from grpo_study import KEYS, check_learning, make_study
from tiny import load_plainly, log_likelihood, write_rows
from transformers import AutoTokenizer

from tf_train import load_outcomes

pytestmark = [pytest.mark.vllm, pytest.mark.trainer]

# As Slurm leaves it on an NVIDIA node. VERL's workers refuse it beside the CUDA_VISIBLE_DEVICES that Ray sets.
SLURM = {"ROCR_VISIBLE_DEVICES": "0"}


def listening_ports(process):
    """Of the rollout servers that it has started."""
    ports = set()
    with suppress(psutil.Error):
        for server in process.children(recursive=True):
            if "".join(server.cmdline()).lower().startswith("ray::vllm"):
                ports |= {each.laddr.port for each in server.net_connections("tcp") if each.status == "LISTEN"}
    return ports


def run(folder, *arguments):
    command = [*TF_TRAIN, *arguments, "train.rollout=vllm", "out=out"]
    with psutil.Popen(command, cwd=folder, env=os.environ | SLURM) as process:
        ports = set()
        while process.poll() is None:
            ports |= listening_ports(process)
            time.sleep(0.5)
    assert process.returncode == 0
    assert len(ports) == 1, "a rollout server listens to Ray, as any actor does, and to nothing else"


@pytest.mark.extended
def test_sft_and_then_grpo_of_all_weights(vllm_on_cpu, tmp_path):
    """vLLM starts from random weights here, so every rollout that matches the trainer's has been sent its weights."""
    make_study(tmp_path)
    run(tmp_path, "train", *KEYS)
    check_learning(tmp_path, tmp_path / "out")


def test_grpo_with_lora_on_rows_with_a_system_turn_is_swept_and_reported(vllm_on_cpu, tmp_path):
    make_study(tmp_path)
    turns = [[{"role": "system", "content": "00"}, {"role": "user", "content": f"{a}+{7 - a}="}] for a in range(8)]
    write_rows(tmp_path / "chat.jsonl", [{"messages": messages, "answer": "7"} for messages in turns])
    training = ["train.data=chat.jsonl", "train.steps=4", "train.save_every=2", "train.batch_size=8", "train.lr=0.02"]
    training += ["train.lora_rank=4", "train.max_tokens=1", "train.verl.grpo.actor_rollout_ref.rollout.n=8"]
    run(
        tmp_path,
        "run",
        "study=grpo",
        "model=model",
        *training,
        "tasks=[chat.jsonl]",
        "eval.engine=vllm",
        "eval.max_tokens=1",
    )

    out, tokenizer = tmp_path / "out", AutoTokenizer.from_pretrained(tmp_path / "model")
    prompts = [tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] for messages in turns]
    lines = metrics(out)
    assert {(line["prompt_length/min"], line["prompt_length/max"]) for line in lines} == {(len(prompts[0]),) * 2}
    # Rollouts match the trainer while it moves away from the base, which is what a stale vLLM would have sampled.
    assert max(line["rollout_corr/log_ppl_abs_diff"] for line in lines) < 1e-5
    assert lines[-1]["actor/kl_loss"] > 0.01

    outcomes = load_outcomes(out)
    assert json.loads((out / f"protocols/{outcomes.protocol[0]}.json").read_text())["engine"] == "vllm"
    last = load_plainly(tmp_path / "model", out / "checkpoints/step_4")
    likeliest = [max(log_likelihood(last, prompt, [token]) for token in range(len(tokenizer))) for prompt in prompts]
    assert outcomes.query("step == 4").mean_log_prob.tolist() == pytest.approx(likeliest, abs=1e-4)
    assert pd.read_csv(out / "report/accuracy.csv").step.tolist() == [0, 2, 4]
