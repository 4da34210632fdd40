"""Likelihoods and drift through whole commands. Plain transformers and lm-eval give the expected values."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from commands import snapshot, tf_train
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tiny import change_tensors, load_plainly, log_likelihood, make_adapter, make_model, make_run, write_rows

from tf_train import Run, load_outcomes
from tf_train.config.schema import Eval
from tf_train.errors import UserError
from tf_train.report.writing import draw
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.measurements.likelihood import rolling_windows
from tf_train.tasks.problem import Measure

PASSAGES = [f"Passage {n} tells of {thing}, at some length." for n, thing in enumerate(["tea", "a fox", "rain"] * 4)]
PROSE = "It is a long answer that nobody could be expected to give in the very same words."


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("\n\n".join(PASSAGES))


def bits_per_byte(model, tokenizer, pairs):
    nats = 0
    for context, text in pairs:
        nats -= log_likelihood(model, *(tokenizer.encode(each, add_special_tokens=False) for each in (context, text)))
    return nats / math.log(2) / sum(len(text.encode()) for _, text in pairs)


@given(st.integers(1, 60), st.integers(2, 20))
def test_windows_roll_as_lm_evals(length, size):
    tokens = list(range(1, length + 1))
    theirs = map(make_disjoint_window, get_rolling_token_windows(tokens, 0, size, context_len=1))
    assert [(each.context, each.tokens) for each in rolling_windows([0], tokens, size)] == list(theirs)


def test_texts_responses_and_solutions(model, renderer, computed, capsys):
    run = make_run("run", model, steps=[2])
    write_rows(Path("prose.jsonl"), [{"instruction": f"Why {n}?", "output": PROSE} for n in range(3)])
    write_rows(Path("labels.jsonl"), [{"prompt": f"Ticket {n}", "completion": "BILLING"} for n in range(3)])
    write_rows(Path("sums.jsonl"), [{"question": "1+1=", "answer": "2", "solution": "One and one is 2."}])
    write_rows(Path("pick.jsonl"), [{"question": "Which?", "choices": ["one", "two"], "answer": "B"}])
    tasks = "tasks=[notes.txt,prose.jsonl,labels.jsonl,sums.jsonl,pick.jsonl]"
    command = "eval", "out=run", tasks, "eval.max_tokens=2", "eval.likelihood=true"
    tf_train(*command)

    def chat(question):
        return f"<s><user>{question}<end>\n<assistant>"

    pairs = {
        "notes": [("<s>", each) for each in PASSAGES],
        "prose": [(chat(f"Why {n}?"), PROSE) for n in range(3)],
        "labels": [(chat(f"Ticket {n}"), "BILLING") for n in range(3)],
        "sums": [(chat("1+1="), "One and one is 2.")],
    }
    table = pd.read_csv("run/report/likelihood.csv").set_index(["task", "step"])
    for step, folder in ((0, model), (2, run.checkpoints / "step_2")):
        plain = load_plainly(model, folder)
        expected = {task: bits_per_byte(plain, renderer.tokenizer, own) for task, own in pairs.items()}
        expected["pick"] = bits_per_byte(plain, renderer.tokenizer, [("<s>Question: Which?\nAnswer:", " two")]) * 4 / 3
        assert table.bits_per_byte.xs(step, level="step").to_dict() == pytest.approx(expected, rel=1e-4)
    assert set(load_outcomes("run").task) == {"labels", "sums", "pick"}

    before = snapshot(Path("run"))
    computed.clear()
    tf_train(*command)
    assert (computed, snapshot(Path("run"))) == ([], before)
    Path("notes.txt").write_text("\r\n \r\n".join(["A new one.", *PASSAGES]))
    tf_train("eval", "out=run")
    assert [len(job.requests) for job in computed] == [1, 1]
    capsys.readouterr()
    tf_train("status", "out=run")
    assert "notes: 26 of 26 likelihoods" in capsys.readouterr().out


def test_a_perplexity_task_equals_lm_evals(real_data, computed, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.api.metrics import bits_per_byte as aggregate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks.wikitext.preprocess_wikitext import process_results, wikitext_detokenizer

    from tf_train.tasks.harness.definitions import built_in_folder

    model = make_model(tmp_path / "short", max_position_embeddings=300)
    pages = [{"page": page[:1000]} for page in pd.read_json(real_data / "wikitext/test.jsonl", lines=True).page[:3]]
    write_rows(Path("data/wikitext/test.jsonl"), pages)
    Path("wikitext.yaml").write_text(yaml.safe_dump({"include": str(built_in_folder() / "wikitext/wikitext.yaml")}))
    tf_train("eval", "out=run", f"model={model}", "tasks=[wikitext.yaml]", "data_dir=data")
    requests = [Instance("loglikelihood_rolling", page, (wikitext_detokenizer(page),), 0) for page in pages]
    theirs = HFLM(str(model), device="cpu", dtype="float32").loglikelihood_rolling(requests)
    expected = aggregate(
        [process_results(page, [each])["bits_per_byte"] for page, each in zip(pages, theirs, strict=True)]
    )
    assert Run("run").table("likelihood").bits_per_byte.tolist() == [pytest.approx(expected, rel=1e-5)]


def test_scaled_logits_are_recalibrated_and_other_weights_are_worse(model, renderer, computed):
    """The texts are the model's own, so that it has something to lose."""
    plain, chance = load_plainly(model, model), torch.manual_seed(0)
    tokens = torch.ones((24, 1), dtype=torch.long)
    for _ in range(40):
        probs = plain(tokens).logits[:, -1].softmax(-1).detach()
        probs[:, :7] = probs[:, -5:] = 0
        tokens = torch.cat([tokens, probs.multinomial(1, generator=chance)], 1)
    write_rows(Path("own.jsonl"), [{"text": renderer.tokenizer.decode(each[1:])} for each in tokens])
    scaled = Path(shutil.copytree(model, "theirs/checkpoint-1"))
    change_tensors(scaled, lambda tensors: tensors | {"model.norm.weight": 2 * tensors["model.norm.weight"]})
    make_model(Path("theirs/checkpoint-2"), seed=1)
    tf_train("eval", "out=run", f"model={model}", "checkpoints=theirs", "tasks=[own.jsonl]")
    run = Run("run")
    assert run.table("likelihood").verdict.tolist() == ["stable", "recalibrated", "worse"]
    assert run.table("losses")[["measure", "first_step"]].values.tolist() == [["likelihood", 2]]


def test_kl_agrees_with_the_sum_over_the_vocabulary(model, renderer, computed):
    run = make_run("run", model, steps=[2])
    command = "eval", "out=run", "tasks=[drift]", "eval.max_tokens=12"
    tf_train(*command)
    samples = pd.read_parquet("run/drift/base_samples")
    assert (len(samples), set(samples.step)) == (200, {0})

    (task,) = load_tasks(["drift"], None, Eval())
    prompts = {each.id: renderer.generation_prompt(each.question, True, each.turns).tokens for each in task.problems}
    models, exact = [load_plainly(model, each) for each in (model, run.checkpoints / "step_2")], []
    for row in samples.itertuples():
        read = torch.tensor([[*prompts[row.problem_id], *row.token_ids[:-1]]])
        with torch.no_grad():
            p, q = (each(read).logits[0, -len(row.token_ids) :].log_softmax(-1) for each in models)
        exact.append((p.exp() * (p - q)).sum(-1).numpy())
    base, trained = Run("run").table("drift").itertuples()
    assert (base.kl, base.first_token_kl, base.takeover) == (0, 0, False)
    assert trained.kl_low < np.concatenate(exact).mean() < trained.kl_high
    assert trained.kl_high - trained.kl_low < 0.25 * trained.kl
    assert trained.first_token_kl_low < np.mean([each[0] for each in exact]) < trained.first_token_kl_high


def test_drift_is_drawn_once_and_extended(model, computed, refused):
    for step in (1, 2):
        make_adapter(Path(f"theirs/checkpoint-{step}"), model, step)
    write_rows(Path("mine.jsonl"), [{"prompt": f"Say {n}", "category": "chat"} for n in range(6)])
    command = "eval", "out=run", f"model={model}", "checkpoints=theirs", "tasks=[mine.jsonl]", "eval.max_tokens=3"
    tf_train(*command, "eval.limit=4", "eval.steps=[1]", "eval.samples=8")
    assert sum(len(job.requests) for job in computed) == 4 + 2 * (4 + 4)
    computed.clear()
    tf_train(*command)
    assert sum(len(job.requests) for job in computed) == 2 + 2 * (2 + 2) + (6 + 6)
    assert Run("run").table("drift")[["step", "prompts"]].values.tolist() == [[0, 6], [1, 6], [2, 6]]

    make_model(Path("full/checkpoint-1"))
    assert "Name that with model=" in refused("eval", "out=other", "checkpoints=full", "tasks=[drift]")


def test_kl_on_a_tasks_own_prompts_is_no_check_for_a_takeover(model, computed):
    make_run("run", model, steps=[2])
    write_rows(Path("sums.jsonl"), [{"question": f"{n}+1=", "answer": n + 1} for n in range(4)])
    tf_train("eval", "out=run", "tasks=[sums.jsonl]", "eval.kl=true", "eval.max_tokens=2", "report.target=sums")
    run = Run("run")
    assert run.table("drift").takeover.tolist() == [False, False]
    assert "ordinary prompts" in run.table("ship").not_checked[0]


@pytest.mark.parametrize(
    ("row", "settings", "measures"),
    [
        ({"Text": "A page.", "url": "u"}, {}, Measure.DOCUMENTS),
        ({"body": "A page."}, {"columns": {"text": "body"}}, Measure.DOCUMENTS),
        ({"prompt": "Hi"}, {}, Measure.DRIFT),
        ({"messages": [{"role": "user", "content": "Hi"}]}, {}, Measure.DRIFT),
        ({"prompt": "Hi", "response": PROSE}, {}, Measure.LIKELIHOOD),
        ({"prompt": "Hi", "response": PROSE}, {"grader": "contains"}, Measure.LIKELIHOOD | Measure.ACCURACY),
        ({"prompt": "Hi", "response": f'{{"a": "{PROSE}"}}'}, {}, Measure.LIKELIHOOD | Measure.ACCURACY),
        ({"question": "Hi", "answer": PROSE, "response": "Some model's"}, {}, Measure.ACCURACY),
        ({"prompt": "Hi", "response": "这是一个很长的回答" * 4}, {}, Measure.LIKELIHOOD),
    ],
)
def test_what_a_file_holds_decides_what_is_measured(row, settings, measures):
    path = str(write_rows(Path("file.jsonl"), [row]))
    assert load_tasks([path], None, Eval(**settings))[0].measures == measures


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Is it?", "label": 1}, "may be a question, or a document"),
        ({"question": "Hi", "target": "4"}, "no 'answer'"),
        ({"question": "Hi", "answer": ""}, "is empty"),
    ],
)
def test_a_file_that_does_not_decide_it_is_refused(row, cause):
    with pytest.raises(UserError, match=cause):
        load_tasks([str(write_rows(Path("file.jsonl"), [row]))], None, Eval())


def test_the_page_of_a_run_with_no_accuracy_shows_prompts_as_text(model, computed):
    make_run("run", model, steps=[2])
    write_rows(Path("mine.jsonl"), [{"prompt": "<script>alert(1)</script>"}])
    tf_train("eval", "out=run", "tasks=[mine.jsonl,notes.txt]", "eval.max_tokens=2")
    run = Run("run")
    draw(run._comparison, run._text)
    page = Path("run/report/index.html").read_text()
    assert ("&lt;script&gt;alert(1)" in page, "<script>alert" in page) == (True, False)
    assert sorted(path.stem for path in Path("run/report").glob("*.png")) == ["drift", "likelihood", "summary"]
    findings = Path("run/report/findings.md").read_text()
    assert not re.search(r"\b(inf|nan|1 prompts)\b", findings + page.partition("<main>")[2].partition("</main>")[0])
