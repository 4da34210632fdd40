"""Each checkpoint is asked with its own chat template, added tokens and stop tokens."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from commands import tf_train
from tiny import TEMPLATE, load_plainly, log_likelihood, make_adapter, make_model, sums, write_rows
from trainers import stored_scores
from transformers import AutoTokenizer, GenerationConfig

from tf_train import load_outcomes
from tf_train.checkpoints import trajectory
from tf_train.config.stages import SweepConfig
from tf_train.exporting.source import ExportSource
from tf_train.pipeline.settings.settle import stored_config
from tf_train.results.schema import BASE_SAMPLES, DRIFT_LIKELIHOODS
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder

OTHER = TEMPLATE.replace("<end>", "!</s>")
RESPELT = "{# the same tokens #}" + TEMPLATE
KEYS = ["tasks=[pick.jsonl,sums.jsonl]", "eval.max_tokens=3"]


@pytest.fixture(autouse=True)
def questions(evaluate):
    write_rows(Path("sums.jsonl"), sums([(1, 2)]))


def adapter(model, step, template):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder := make_adapter(Path(f"theirs/checkpoint-{step}"), model, step))
    return folder


def prompt(folder, question):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    return tokenizer.encode(text, add_special_tokens=False)


def plain_response(base, folder, question="1+2="):
    tokens = torch.tensor([prompt(folder, question)])
    written = load_plainly(base, Path(folder)).generate(input_ids=tokens, max_new_tokens=3, do_sample=False)
    return AutoTokenizer.from_pretrained(folder).decode(written[0, tokens.shape[1] :], skip_special_tokens=True)


def responses(task="sums"):
    return dict(load_outcomes("out").query("task == @task")[["step", "response"]].values)


def own_template_steps():
    return RunFolder("out").state.evaluation.sweep.own_template_steps


def differences(step):
    run = RunFolder("out")
    return list(ExportSource.find(SweepConfig.of(stored_config(run)), run, step).differences_from_scoring())


def test_each_is_scored_and_sampled_with_its_own_template(evaluate, model, capsys):
    folders = {0: model, 1: adapter(model, 1, OTHER), 2: adapter(model, 2, RESPELT)}
    evaluate("checkpoints=theirs", *KEYS)
    expected = {step: plain_response(model, folder) for step, folder in folders.items()}
    assert responses() == expected
    assert own_template_steps() == [1]
    assert load_outcomes("out").groupby("task").protocol.nunique().tolist() == [1, 1]
    assert "already done" in evaluate(*KEYS)
    assert differences(1) == []

    sample = ["sample", "out=out", "sample.prompts='1+2='", "sample.k=2", "sample.t=2", "eval.temperature=0"]
    tf_train(*sample)
    sampled = {each["step"]: each["text"] for each in json.loads(capsys.readouterr().out)["responses"]}
    assert sampled == {1: expected[1], 2: expected[2]}

    adapter(model, 1, TEMPLATE)
    assert len(differences(1)) == 1
    evaluate(*KEYS)
    assert (evaluate.steps, own_template_steps()) == ([1], []), "choices are asked without a template"
    assert responses()[1] == plain_response(model, folders[1]) != expected[1]
    tf_train(*sample)
    assert json.loads(capsys.readouterr().out)["responses"][1]["text"] == responses()[1]


def test_results_under_the_bases_template_are_scored_again(evaluate, model, monkeypatch):
    folder, _ = adapter(model, 1, OTHER), adapter(model, 2, RESPELT)
    shutil.copy("sums.jsonl", "more.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(trajectory, "own_format", lambda *_: None)
        evaluate("checkpoints=theirs", "tasks=[sums.jsonl,more.jsonl]", "eval.max_tokens=3")
    wrong = responses()[1]
    evaluate("tasks=[sums.jsonl]", "eval.max_tokens=3")
    assert evaluate.steps == [1]
    assert responses()[1] == plain_response(model, folder) != wrong
    assert list(responses("more")) == [0, 2]
    shutil.rmtree(folder)
    assert "already done" in evaluate("tasks=[sums.jsonl]", "eval.max_tokens=3")
    assert (list(responses()), own_template_steps()) == ([0, 1, 2], [1])


def test_added_tokens_and_stop_tokens(evaluate, model):
    tokenizer, trained = AutoTokenizer.from_pretrained(model), load_plainly(model, make_model(Path("m"), seed=1))
    tokenizer.add_tokens(["<turn>", "word"])
    tokenizer.chat_template = TEMPLATE.replace("<assistant>", "<turn>")
    trained.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():  # it can only say its new word
        trained.config.tie_word_embeddings = False
        state = trained.model(torch.tensor([tokenizer.encode("<user>1+2=<end>\n<turn>")])).last_hidden_state[0, -1]
        trained.lm_head.weight = torch.nn.Parameter(trained.lm_head.weight.clone())
        trained.lm_head.weight[-1] = 10 * state
    for step in (1, 2):
        for part in (tokenizer, trained):
            part.save_pretrained(f"theirs/checkpoint-{step}")
    GenerationConfig(eos_token_id=len(tokenizer) - 1).save_pretrained("theirs/checkpoint-2")
    evaluate("checkpoints=theirs", f"model={model}", *KEYS)
    assert responses()[1] == plain_response(model, "theirs/checkpoint-1")
    assert responses()[1].startswith("word")
    stopped = load_outcomes("out").query("task == 'sums' and step == 2").iloc[0]
    assert (stopped.response_tokens, stopped.cut_off) == (1, False)


def test_choices_and_kl_follow_the_template_where_they_use_one(evaluate, model):
    folder = adapter(model, 1, OTHER)
    write_rows(Path("chat.jsonl"), [{"prompt": f"Say {n}"} for n in range(20)])
    evaluate("checkpoints=theirs", "tasks=[pick.jsonl,chat.jsonl]", "eval.chat_template=true", "eval.kl=true")
    plain, tokenizer = load_plainly(model, folder), AutoTokenizer.from_pretrained(folder)
    context = prompt(folder, "Question: Which?\nAnswer:")
    choices = [tokenizer.encode(each, add_special_tokens=False) for each in ("one", "two")]
    assert stored_scores("out")[1] == pytest.approx(
        [log_likelihood(plain, context, each) for each in choices], abs=1e-4
    )

    samples, end = OutcomeStore(RunFolder("out"), BASE_SAMPLES).load(), tokenizer.convert_tokens_to_ids("<end>")
    assert any(tokens[-1] == end for tokens in samples.token_ids)
    own = [[tokenizer.eos_token_id if each == end else int(each) for each in tokens] for tokens in samples.token_ids]
    expected = [
        log_likelihood(plain, prompt(folder, q), tokens) for q, tokens in zip(samples.question, own, strict=True)
    ]
    scored = OutcomeStore(RunFolder("out"), DRIFT_LIKELIHOODS).load(steps=[1])
    assert scored.log_prob.tolist() == pytest.approx(expected, abs=1e-3)


def test_a_template_that_refuses_the_problems_fails_only_its_checkpoint(evaluate, model):
    adapter(model, 1, "{{ raise_exception('no') }}")
    adapter(model, 2, OTHER)
    assert "checkpoint-1, with its own tokenizer" in evaluate("checkpoints=theirs", *KEYS, status=2)
    assert list(responses()) == [0, 2]
