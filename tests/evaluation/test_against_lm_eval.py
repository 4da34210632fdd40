"""lm-eval itself, on the same adapter and rows, is the source of every expected value here."""

import json
from pathlib import Path

import datasets
import lm_eval
import pytest
from commands import tf_train
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from tiny import make_run, write_rows

from tf_train import load_outcomes
from tf_train.tasks.harness.loading import DEFINITIONS

LIMIT, MAX_TOKENS = 12, 12


@pytest.fixture(scope="module", params=["made up", "real"])
def data_dir(request, tmp_path_factory):
    if request.param == "real":
        return request.getfixturevalue("real_data")
    folder, numbers = tmp_path_factory.mktemp("data"), range(LIMIT)
    options = {"text": ["a few", "many more", "none at all"], "label": ["1", "2", "3"]}
    arc = [{"question": f"How many are {n}?", "choices": options, "answerKey": str(n % 3 + 1)} for n in numbers]
    swag = {"activity_label": "Tea", "ctx_b": "she", "endings": ["pours [step] it.", "sings.", "naps in it."]}
    grande = {"option1": "Ann", "option2": "the cat"}
    write_rows(folder / "arc_easy/test.jsonl", arc)
    write_rows(folder / "arc_challenge/test.jsonl", arc[::-1])
    write_rows(folder / "gsm8k/test.jsonl", [{"question": f"Twice {n}?", "answer": f"#### {2 * n}"} for n in numbers])
    write_rows(
        folder / "hellaswag/validation.jsonl", [swag | {"ctx_a": f"Cup {n}.", "label": str(n % 3)} for n in numbers]
    )
    write_rows(
        folder / "winogrande/validation.jsonl",
        [grande | {"sentence": f"At {n}, _ slept.", "answer": str(n % 2 + 1)} for n in numbers],
    )
    return folder


def lm_eval_samples(model, adapter, data_dir, chat):
    tasks = {}
    for name, path in DEFINITIONS.items():
        config = load_yaml(Path(lm_eval.__file__).parent / "tasks" / path)
        split = config.get("test_split") or config["validation_split"]
        lines = (data_dir / name / f"{split}.jsonl").read_text().splitlines()[:LIMIT]
        rows = datasets.Dataset.from_list([json.loads(line) for line in lines])
        config |= {"task": name, "training_split": None, "fewshot_split": None, "num_fewshot": 0}
        config |= {"validation_split": split, "custom_dataset": lambda rows=rows, split=split, **_: {split: rows}}
        if name == "gsm8k":
            # lm-eval stops at a chat model's end of turn only if it is told the token.
            config["generation_kwargs"] |= {"max_gen_toks": MAX_TOKENS, "eos_token_id": [2, 3] if chat else 2}
        tasks[name] = ConfigurableTask(config=config)
    peer = HFLM(str(model), peft=str(adapter), dtype="float32", device="cpu", batch_size=1)
    results = lm_eval.simple_evaluate(
        peer,
        tasks=list(tasks.values()),
        apply_chat_template=chat,
        bootstrap_iters=0,
        task_manager=TaskManager(include_defaults=False),
    )
    return {name: {sample["doc_id"]: sample for sample in samples} for name, samples in results["samples"].items()}


def test_outcomes_equal_lm_evals_problem_by_problem(model, data_dir, tmp_path, request, computed):
    """Made-up rows go through two workers and the chat template, and real ones through one and plain text."""
    workers, chat = (1, False) if "real" in request.node.callspec.id else (2, True)
    run = make_run(tmp_path, model, steps=[2, 4])
    tf_train(
        *("eval", f"out={tmp_path}", f"data_dir={data_dir}", f"tasks=[{','.join(DEFINITIONS)}]"),
        *(f"eval.limit={LIMIT}", f"eval.max_tokens={MAX_TOKENS}", f"eval.workers={workers}"),
        f"eval.chat_template={chat}",
    )
    outcomes = load_outcomes(tmp_path)
    assert len(outcomes) == 3 * len(DEFINITIONS) * LIMIT
    expected = lm_eval_samples(model, run.checkpoints / "step_4", data_dir, chat)
    for outcome in outcomes[outcomes.step == 4].itertuples():
        sample = expected[outcome.task][int(outcome.problem_id)]
        if outcome.task == "gsm8k":
            assert outcome.response == sample["resps"][0][0]
        else:
            assert outcome.correct == bool(sample.get("acc_norm", sample["acc"]))
            assert list(outcome.choice_log_probs) == pytest.approx([r[0][0] for r in sample["resps"]], rel=1e-5)
    texts = outcomes[outcomes.task == "gsm8k"].groupby("step").response.agg(tuple)
    assert texts.nunique() == 3, "each adapter must differ from the base and from the other"
