"""The whole command on vLLM, against transformers."""

import subprocess
from pathlib import Path

import pandas as pd
import pytest
import vllm_models
from commands import TF_TRAIN, tf_train
from stored_outcomes import store_responses
from tiny import make_adapter, make_model, sums, write_rows
from trainers import plain_scores, stored_scores

from tf_train import TemporalSampler, load_outcomes

pytestmark = pytest.mark.vllm


def test_adapters_and_full_weights_in_one_sweep(vllm_on_cpu, evaluate):
    base = make_model(Path("base").absolute(), head_dim=32)
    for step in (1, 2):
        make_adapter(Path(f"theirs/checkpoint-{step}"), base, step)
        make_model(Path(f"theirs/checkpoint-{step + 2}"), seed=step, head_dim=32)
    write_rows(Path("sums.jsonl"), sums((n, 1) for n in range(3)))
    keys = ["checkpoints=theirs", "tasks=[pick.jsonl,sums.jsonl]", "eval.max_tokens=8"]
    subprocess.run([*TF_TRAIN, "eval", *keys, "out=vllm", "eval.engine=vllm", "eval.vllm.max_num_seqs=4"], check=True)
    evaluate(*keys)
    ours, theirs = load_outcomes("vllm"), load_outcomes("out")
    same = ["step", "response", "correct", "cut_off", "response_tokens", "mean_log_prob", "choice_log_probs"]
    pd.testing.assert_frame_equal(ours[same], theirs[same], atol=1e-4)
    assert set(ours.protocol).isdisjoint(theirs.protocol)
    assert Path("vllm/logs/eval.log").read_text().count("starting vllm") == 2, "once for each kind of checkpoint"


def test_the_judge_and_the_sampler(vllm_on_cpu, computed, tmp_path):
    base = make_model(tmp_path / "base", head_dim=32)
    adapters = [make_adapter(tmp_path / f"checkpoint-{step}", base, step) for step in (1, 2)]
    results = []
    for engine in ("vllm", "transformers"):
        run = store_responses(tmp_path / engine, [f"\\boxed{{{n}}}" for n in range(5, 15)])
        tf_train("grade", f"out={run.path}", f"judge.model={base}", f"eval.engine={engine}")
        with TemporalSampler(adapters, k=3, include_base=True, temperature=0, max_tokens=6, engine=engine) as sampler:
            texts = [(each.step, each.text) for each in sampler.sample("1+1=")[0].responses]
        results.append((load_outcomes(run.path).judge_correct.tolist(), texts))
    assert results[0] == results[1]


def test_a_reload_that_corrupts_the_model_leaves_no_wrong_number(vllm_on_cpu, evaluate, computed):
    base = vllm_models.make_gemma_4(Path("base").absolute(), experts=True)
    folders = {0: base, 1: vllm_models.make_gemma_4(Path("theirs/checkpoint-1"), seed=1, experts=True)}
    computed.in_worker = vllm_models.spoil_the_router_in_a_reload
    said = evaluate("checkpoints=theirs", f"model={base}", "eval.engine=vllm")
    assert said.count("loaded anew and not swapped in") == 1
    assert stored_scores("out") == {n: pytest.approx(plain_scores(base, each), abs=1e-3) for n, each in folders.items()}


def test_a_kind_that_transformers_does_not_know(vllm_on_cpu, evaluate, computed):
    glm = vllm_models.make_glm(Path("glm/0").absolute())
    adapter = make_adapter(Path("glm/1"), glm, 1, target_modules=["o_proj", "gate_up_proj", "down_proj"])
    originals = {0: glm, 1: adapter, 2: vllm_models.make_glm(Path("glm/2"), seed=1)}
    for step, folder in originals.items():
        vllm_models.as_chatglm(folder, Path(f"theirs/checkpoint-{step}" if step else "base"))
    computed.in_worker = vllm_models.adapt_chatglm_on_a_cpu
    assert "checked only against itself" in evaluate("checkpoints=theirs", "model=./base", "eval.engine=vllm")
    assert stored_scores("out") == {
        n: pytest.approx(plain_scores(glm, each), abs=1e-3) for n, each in originals.items()
    }
    said = evaluate("checkpoints=theirs", "model=./base", "out=other", status=2)
    assert "does not know the model type 'chatglm', so upgrade transformers" in said
