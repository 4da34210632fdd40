"""Whole commands in bfloat16, on a GPU or the CPU: a sweep, a reward model and an export. None may import Ray."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from commands import TF_TRAIN
from tiny import add_outliers, load_plainly, make_adapter, make_model, make_run, sums, write_rows
from trainers import plain_scores, write_task
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from tf_train import load_outcomes


@pytest.fixture
def command(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    (shadows := tmp_path / "shadows").mkdir()
    for name in ("ray", "verl"):
        (shadows / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    monkeypatch.setenv("PYTHONPATH", str(shadows), prepend=os.pathsep)
    one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": one_gpu if device == "cuda" else ""}
    return lambda *keys: subprocess.run([*TF_TRAIN, *keys], env=environment, check=True)


def test_a_sweep_with_rewards_and_its_export(command, device):
    base = add_outliers(
        make_model(Path("base").absolute(), attention_bias=True, hidden_size=128, initializer_range=0.1)
    )
    run, scorer = make_run("out", base, steps=[2]), make_model(Path("scorer"))
    adapter = make_adapter(run.checkpoints / "step_2", base, 1, target_modules=["v_proj", "up_proj"])
    config = AutoConfig.from_pretrained(scorer, num_labels=1, pad_token_id=0, initializer_range=0.05)
    (classifier := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(scorer)
    tasks = f"tasks=[{write_task(Path())},{write_rows(Path('sums.jsonl'), sums([(1, 2), (30, 4)]))}]"
    keys = ["eval.engine=transformers", "eval.dtype=bfloat16", "eval.samples=3", "eval.max_tokens=8"]
    command("eval", "out=out", tasks, *keys, "reward.model=./scorer")

    log = (run.path / "logs/eval.log").read_text()
    assert (log.count("passed its probe"), "with GPUs" in log, "differs from" in log) == (2, device == "cuda", False)
    outcomes = load_outcomes("out")
    for step, folder in {0: base, 2: adapter}.items():
        (scores,) = outcomes.query(f"task == 'pick' and step == {step}").choice_log_probs
        assert list(scores) == pytest.approx(plain_scores(base, folder), rel=0.03)

    tokenizer, answers = AutoTokenizer.from_pretrained(scorer), outcomes.query("task == 'sums'")
    assert len(answers) == 2 * 2 * 3
    for row in answers[~answers.response.str.contains("<")].itertuples():  # special tokens are read as text
        turns = [{"role": "user", "content": row.question}, {"role": "assistant", "content": row.response}]
        expected = classifier(tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]).logits.item()
        assert row.reward == pytest.approx(expected, abs=0.02)

    command("export", "out=out", "export.step=2")
    tokens = torch.arange(7, 47, device=device)[None]
    exported, tuned = (load_plainly(base, each).to(device)(tokens).logits for each in (run.path / "export", adapter))
    torch.testing.assert_close(exported, tuned, atol=0.02, rtol=0)
