import json

import pytest
from commands import tf_train
from tiny import make_run, write_rows
from transformers import AutoTokenizer

from tf_train import TemporalSampler, load_outcomes
from tf_train.engines.proven_engine import ProvenEngine


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_run(tmp_path / "run", model, steps=[2])


@pytest.fixture
def asked(model, monkeypatch):
    """The prompts and the decoding of the last job that the engine got."""
    jobs, submit, tokenizer = [], ProvenEngine.submit, AutoTokenizer.from_pretrained(model)
    monkeypatch.setattr(ProvenEngine, "submit", lambda engine, job: jobs.append(job) or submit(engine, job))
    return lambda: ([tokenizer.decode(each.tokens) for each in jobs[-1].requests], jobs[-1].decoding)


def test_it_repeats_the_runs_own_samples(run, tmp_path, computed, capsys):
    write_rows(tmp_path / "data/gsm8k/test.jsonl", [{"question": "1+1?", "answer": "#### 2"}])
    write_rows(tmp_path / "data/gsm8k/train.jsonl", [{"question": "2+2?", "answer": "#### 4"}])
    keys = ["data_dir=data", "seed=7", "eval.chat_template=false", "eval.temperature=0.9", "eval.samples=2"]
    keys += ["eval.system_prompt=Think", "eval.per_task.gsm8k.max_tokens=6", "eval.per_task.gsm8k.few_shot=1"]
    tf_train("eval", "out=run", "tasks=[gsm8k]", *keys)
    stored = load_outcomes(run.path).query("step == 2").sort_values("sample").response.tolist()
    for where in ("out=run", "checkpoints=run"):
        capsys.readouterr()
        tf_train("sample", where, "tasks=[gsm8k]", "sample.k=2")
        printed = capsys.readouterr()
        assert [each["text"] for each in json.loads(printed.out)["responses"]] == stored
        assert "As in the run: data_dir, seed, " in printed.err


@pytest.mark.parametrize(
    ("keys", "prompt", "max_tokens"),
    [
        ([], "<s><system>Own<end>\n<user>x<end>\n<assistant>", 3),
        (["eval.system_prompt=null", "eval.max_tokens=2"], "<s><user>x<end>\n<assistant>", 2),
        (["eval.chat_template=false"], "<s>Own\n\nx", 3),
        (["eval.per_task.mine.chat_template=false", "eval.per_task.mine.max_tokens=1"], "<s>Own\n\nx", 1),
        (["eval.chat_template=false", "eval.columns.question=other"], "<s>Own\n\ny", 3),
    ],
)
@pytest.mark.parametrize("source", ["tasks=[mine.jsonl]", "sample.prompts=mine.jsonl"])
def test_the_command_comes_first_and_a_sweeps_own_keys_stay_behind(
    run, tmp_path, asked, capsys, source, keys, prompt, max_tokens
):
    write_rows(tmp_path / "mine.jsonl", [{"q": "x", "other": "y", "answer": "1"}] * 2)
    per_task = {"mine": {"system_prompt": "Own", "max_tokens": 3, "limit": 1, "temperature": 0}, "mines": {"top_k": 1}}
    shared = {"system_prompt": "All", "template_args": {"a": 1}, "columns": {"question": "q", "id": "absent"}}
    sweeps = {"limit": 1, "temperature": 0.0, "engine": "vllm", "workers": 8, "few_shot": 5}
    run.save_settings({"eval": shared | sweeps | {"per_task": per_task}})
    tf_train("sample", "out=run", source, "sample.k=2", *keys)
    prompts, decoding = asked()
    assert (prompts, decoding.max_tokens, decoding.temperature) == ([prompt] * 4, max_tokens, 0.6)
    assert "eval.per_task.mines:" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [({}, "<s>Be brief\n\nx"), ({"chat_template": None, "system_prompt": None}, "<s><user>x<end>\n<assistant>")],
)
def test_from_python(run, asked, settings, prompt):
    run.save_settings({"eval": {"chat_template": False, "system_prompt": "Be brief", "max_tokens": 2}})
    with TemporalSampler(run.path, k=1, **settings) as sampler:
        sampler.sample("x")
    assert asked()[0] == [prompt]
