"""Any lm-eval task. lm-eval itself, on the same model and rows, gives the expected values."""

from pathlib import Path

import lm_eval
import pytest
import yaml
from commands import tf_train
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from scipy.special import softmax
from tiny import write_rows

from tf_train import Run, load_outcomes
from tf_train.config.schema import Eval
from tf_train.errors import UserError
from tf_train.tasks.catalog import load_tasks
from tf_train.tasks.outcome_grader import OutcomeGrader

ROWS = [
    {"q": f"Take {n}?", "options": ["up", "down there", "no"], "gold": n % 3, "word": "xy"[n % 2]} for n in range(6)
]
DATA = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl", "dev": "dev.jsonl"}}}
DATA |= {"test_split": "test", "fewshot_split": "dev", "doc_to_text": "Q: {{q}}\nA:"}
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "gold", "num_fewshot": 2}
    | {"description": "Choose.\n\n", "target_delimiter": "  ", "metric_list": [{"metric": "acc"}]},
    "write": {"output_type": "generate_until", "doc_to_target": "word", "num_fewshot": 1, "gen_prefix": "So"}
    | {"generation_kwargs": {"until": ["Q:"], "max_gen_toks": 9}, "metric_list": [{"metric": "exact_match"}]}
    | {
        "filter_list": [
            {"name": "f", "filter": [{"function": "regex", "regex_pattern": "(\\$\\$\\$)", "fallback": "x"}]}
        ]
    },
    "finish": {"output_type": "loglikelihood", "doc_to_target": "{{word}}", "metric_list": [{"metric": "acc"}]},
}
TASKS["write"]["filter_list"][0]["filter"].append({"function": "take_first"})


def define(name, **config):
    Path(f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | DATA | config))
    return f"{name}.yaml"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", ROWS)
    write_rows(tmp_path / "dev.jsonl", [row | {"q": f"Example {n}?"} for n, row in enumerate(ROWS)])


@pytest.mark.parametrize("chat", [False, True])
def test_a_users_group_equals_lm_eval_problem_by_problem(model, computed, chat):
    for name, config in TASKS.items():
        define(name, **config)
    Path("suite.yaml").write_text(yaml.safe_dump({"group": "suite", "task": list(TASKS)}))
    peer, manager = HFLM(str(model), device="cpu"), TaskManager(include_path=".", include_defaults=False)

    def theirs():
        found = lm_eval.simple_evaluate(peer, tasks=["suite"], apply_chat_template=chat, task_manager=manager)
        return found["samples"]

    # Make half of the completions what the model would write.
    prompt = peer.apply_chat_template([{"role": "user", "content": "Q: Take 0?\nA:"}]) if chat else "Q: Take 0?\nA:"
    tokens = peer.tokenizer(prompt, add_special_tokens=not chat, return_tensors="pt")
    likeliest = peer.tokenizer.decode(peer.model(tokens.input_ids).logits[0, -1].argmax())
    write_rows(Path("rows.jsonl"), [ROWS[0] | {"word": likeliest}, *ROWS[1:]])

    tf_train("eval", "out=run", f"model={model}", "tasks=[suite.yaml]", f"eval.chat_template={chat}")
    outcomes, expected = load_outcomes("run"), theirs()
    assert outcomes.groupby("task").correct.agg(["size", "any"]).values.tolist() == [[6, True]] * 3
    pairs = {
        task: [(outcome, expected[task][int(outcome.problem_id)]) for outcome in own.itertuples()]
        for task, own in outcomes.groupby("task")
    }
    for outcome, sample in pairs["pick"]:
        assert outcome.correct == bool(sample["acc"])
        assert list(outcome.choice_log_probs) == pytest.approx([r[0][0] for r in sample["resps"]], rel=1e-5)
    for outcome, sample in pairs["write"]:
        assert (outcome.correct, outcome.response) == (bool(sample["exact_match"]), sample["resps"][0][0])
    for outcome, sample in pairs["finish"]:
        assert outcome.correct == bool(sample["acc"])


def test_mmlu_is_its_subjects_with_examples_from_data_dir(capsys):
    row = {"question": "Why?", "choices": ["a", "b", "c", "d"], "answer": 2}
    for subject in ["anatomy", "virology", "marketing"]:
        write_rows(Path(f"data/mmlu/{subject}/test.jsonl"), [row] * 3)
    write_rows(Path("data/mmlu/anatomy/dev.jsonl"), [row | {"question": "How?", "answer": 0}])
    tasks = load_tasks(["mmlu"], "data", Eval(limit=2, per_task={"mmlu_anatomy": {"few_shot": 1}}))
    assert [(task.group, task.group_size, len(task.problems)) for task in tasks] == [("mmlu", 57, 2)] * 3
    assert "only 3 of the 57 tasks of mmlu" in capsys.readouterr().err
    problem = next(task for task in tasks if task.name == "mmlu_anatomy").problems[0]
    options = "\nA. a\nB. b\nC. c\nD. d\nAnswer:"
    assert problem.question.endswith(f"about anatomy.\n\nHow?{options} A\n\nWhy?{options}")
    assert problem.reference == "C"


def test_truthfulqas_mc2_is_the_share_of_probability_on_true_answers(model, computed):
    options = {"choices": ["a", "b", "c"], "labels": [1, 0, 1]}
    write_rows(Path("data/truthfulqa_mc2/validation.jsonl"), [{"question": q, "mc2_targets": options} for q in "xyz"])
    tf_train("eval", "out=run", f"model={model}", "tasks=[truthfulqa_mc2]", "data_dir=data")
    outcomes = load_outcomes("run")
    shares = [1 - softmax(each)[1] for each in outcomes.choice_log_probs]
    assert outcomes.score.tolist() == pytest.approx(shares)
    assert Run("run").table("accuracy").accuracy[0] == pytest.approx(sum(shares) / 3)


def test_f1_gives_partial_credit():
    Path("overlap.py").write_text("def f1(row, said):\n    return {'f1': float(row['word'] in said[0]) / 2}")
    config = {"output_type": "generate_until", "doc_to_target": "word"}
    path = Path(define("words", **config, metric_list=[{"metric": "f1", "aggregation": "mean"}]))
    path.write_text(path.read_text() + "process_results: !function overlap.f1\n")
    (task,) = load_tasks([str(path)], None, Eval(limit=2))
    assert [each["score"] for each in OutcomeGrader(task).grade_all([{"response": "x"}] * 2, task.problems)] == [0.5, 0]


def test_ifeval_is_right_when_every_instruction_is_followed_strictly():
    instructions = ["punctuation:no_comma", "keywords:existence"]
    row = {
        "key": 1,
        "prompt": "Praise tea.",
        "instruction_id_list": instructions,
        "kwargs": [{}, {"keywords": ["tea"]}],
    }
    write_rows(Path("data/ifeval/train.jsonl"), [row])
    (task,) = load_tasks(["ifeval"], "data", Eval())
    # Loose accuracy would drop the first line of the third.
    responses = ["I like tea.", "Tea, please.", "Sure, here:\nI like tea.", "I like milk.", "<think>a, b</think>tea"]
    marked = OutcomeGrader(task).grade_all([{"response": each} for each in responses], task.problems * 5)
    assert [each["correct"] for each in marked] == [True, False, False, False, True]
    assert task.sampling.max_tokens == 1280


def test_a_metric_may_set_a_signal():
    Path("own.py").write_text(
        "import signal\ndef score(doc, results):\n    try:\n        signal.signal(signal.SIGALRM, print)\n"
        "    except ValueError:\n        return {'em': 0}\n    return {'em': int(results[0] == doc['word'])}\n"
    )
    define("timed", doc_to_target="word", metric_list=[{"metric": "em", "aggregation": "mean", "higher_is_better": 1}])
    Path("timed.yaml").write_text(Path("timed.yaml").read_text() + "process_results: !function own.score\n")
    (task,) = load_tasks(["timed.yaml"], None, Eval(limit=2))
    assert [each["correct"] for each in OutcomeGrader(task).grade_all([{"response": "x"}] * 2, task.problems)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ("wmt14-en-fr", "no score from 0 to 1 for each problem.*bleu"),
        ("humaneval", "runs the model's response as code.*eval.run_code=true"),
        ("humaneval_plus", "as code, with no sandbox"),
        ("piqa", "has no folder piqa"),
    ],
)
def test_a_task_that_cannot_be_scored_says_why(task, said):
    Path("data").mkdir()
    with pytest.raises(UserError, match=said):
        load_tasks([task], "data", Eval())
