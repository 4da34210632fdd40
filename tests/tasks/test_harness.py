"""Any lm-eval task. lm-eval itself, on the same model and rows, gives the expected values."""

from pathlib import Path

import lm_eval
import pytest
import yaml
from commands import tf_train
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tiny import write_rows

from tf_train import load_outcomes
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
    for outcome in outcomes.itertuples():
        sample = expected[outcome.task][int(outcome.problem_id)]
        assert outcome.correct == bool(sample.get("acc", sample.get("exact_match")))
        if outcome.task == "pick":
            assert list(outcome.choice_log_probs) == pytest.approx([r[0][0] for r in sample["resps"]], rel=1e-5)
        elif outcome.task == "write":
            assert outcome.response == sample["resps"][0][0]


def test_mmlu_is_its_subjects_with_examples_from_data_dir():
    row = {"question": "Why?", "choices": ["a", "b", "c", "d"], "answer": 2}
    subjects = [path.stem.removeprefix("mmlu_") for path in Path(lm_eval.__file__).parent.glob("tasks/mmlu/default/m*")]
    for subject in subjects:
        write_rows(Path(f"data/mmlu/{subject}/test.jsonl"), [row] * 3)
    write_rows(Path("data/mmlu/anatomy/dev.jsonl"), [row | {"question": "How?", "answer": 0}])
    tasks = load_tasks(["mmlu"], "data", Eval(limit=2, per_task={"mmlu_anatomy": {"few_shot": 1}}))
    assert (len(tasks), {task.group for task in tasks}, {len(task.problems) for task in tasks}) == (57, {"mmlu"}, {2})
    problem = next(task for task in tasks if task.name == "mmlu_anatomy").problems[0]
    options = "\nA. a\nB. b\nC. c\nD. d\nAnswer:"
    assert problem.question.endswith(f"about anatomy.\n\nHow?{options} A\n\nWhy?{options}")
    assert problem.reference == "C"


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
        ("wikitext", "no right or wrong for each problem.*perplexity"),
        ("wmt14-en-fr", "no right or wrong for each problem.*bleu"),
        ("truthfulqa_mc2", "no right or wrong for each problem.*gives values such as 0"),
        ("humaneval", "runs the model's response as code"),
        ("piqa", "has no folder piqa"),
    ],
)
def test_a_task_that_cannot_be_scored_says_why(task, said):
    row = {"question": "q", "mc2_targets": {"choices": ["a", "b"], "labels": [1, 0]}}
    write_rows(Path("data/truthfulqa_mc2/validation.jsonl"), [row])
    with pytest.raises(UserError, match=said):
        load_tasks([task], "data", Eval())
