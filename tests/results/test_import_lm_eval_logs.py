"""Votes and shards, in logs that lm-eval itself writes for a model with scripted responses."""

import json
from pathlib import Path

import pytest
from importing import imported, read
from tiny import write_rows

from tf_train import UserError

EXTRACT = {"function": "regex", "regex_pattern": r"is (\d+)"}
FIRST, VOTE = {"function": "take_first"}, {"function": "majority_vote"}
FILTERS = {"first": [EXTRACT, FIRST], "maj@3": [EXTRACT, VOTE, FIRST]}


def run_lm_eval(step, responses, problems=range(6), samples=None, shots=0, group=False):
    """Every problem's answer is 7."""
    from lm_eval import evaluator
    from lm_eval.api.model import LM
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    class Scripted(LM):
        loglikelihood = loglikelihood_rolling = None

        def generate_until(self, requests):
            return [responses[number % len(responses)] for number in range(len(requests))]

    rows = write_rows(Path(f"rows_{problems[0]}.jsonl"), [{"q": f"Problem {n}?", "a": "7"} for n in problems])
    task = {
        **{"task": "sums", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows.absolute())}}},
        **{"test_split": "test", "output_type": "generate_until", "doc_to_text": "q", "doc_to_target": "a"},
        **{"repeats": len(responses), "num_fewshot": shots, "metric_list": [{"metric": "exact_match"}]},
        "filter_list": [{"name": name, "filter": steps} for name, steps in FILTERS.items()],
    }
    write_rows(Path("tasks/sums.yaml"), [task])
    pooled = [{"metric": "exact_match", "filter_list": "first", "weight_by_size": True}]
    write_rows(Path("tasks/all.yaml"), [{"group": "all", "task": ["sums"], "aggregate_metric_list": pooled}])
    tracker = EvaluationTracker(output_path="evals")
    results = evaluator.simple_evaluate(
        Scripted(),
        model_args=f"pretrained=run/checkpoint-{step}",
        tasks=["all" if group else "sums"],
        samples=samples and {"sums": samples},
        task_manager=TaskManager(include_path="tasks", include_defaults=False),
        evaluation_tracker=tracker,
        bootstrap_iters=0,
    )
    logged = results.pop("samples")
    tracker.save_results_aggregated(results, logged)
    tracker.save_results_samples("sums", logged["sums"])


@pytest.fixture(autouse=True)
def without_environment_report(monkeypatch):
    """lm-eval takes seconds to list the installed packages."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)


def verdicts(found):
    return found.outcomes.set_index(["step", "problem_id"]).correct.sort_index().tolist()


def stored_response(name):
    (row,) = read("evals", eval={"filter": name}).outcomes.itertuples()
    return row.response, row.answer, row.correct


def test_the_stored_response_is_one_that_gave_the_filters_answer():
    run_lm_eval(1, ["It is 9, and not 7", "It is 7, says 9", "That is 7"], problems=[0])
    assert stored_response("first") == ("It is 9, and not 7", "9", 0)
    assert stored_response("maj@3") == ("It is 7, says 9", "7", 1)


@pytest.mark.parametrize(
    ("responses", "steps", "expected"),
    [
        (["9", "7", "7"], None, "7"),
        (["The answer is 9.", "The answer is 7.", "7"], [{"function": "os:getcwd"}], "7"),
        (["The answer is 9.", "The answer is 7.", "No."], [{"function": "custom"}], "The answer is 7."),
        (["nine", "seven", "seven"], [{"function": "custom"}], None),
    ],
)
def test_a_filter_that_cannot_be_repeated_never_gets_another_answers_response(responses, steps, expected):
    configs = {"sums": {"filter_list": [{"name": "maj@3", "filter": steps}]}} if steps else {}
    write_rows(Path("evals/results_T.json"), [{"results": {"sums": {"exact_match,maj@3": 1}}, "configs": configs}])
    record = {"doc_id": 0, "resps": [responses], "filtered_resps": ["7"], "filter": "maj@3", "exact_match": 1}
    write_rows(Path("evals/samples_sums_T.jsonl"), [record])
    assert stored_response("maj@3") == (expected, "7", 1)


def test_shards_add_up_and_a_rerun_replaces_only_its_own_problems():
    run_lm_eval(0, ["It is 7"], group=True)
    run_lm_eval(1, ["It is 7"], samples=[0, 1], group=True)
    run_lm_eval(1, ["It is 9"], samples=[2, 3, 4, 5], group=True)
    found = read("evals")
    assert (verdicts(found)[6:], found.notes) == ([1, 1, 0, 0, 0, 0], [])
    assert found.scores.query("step == 1").accuracy.tolist() == pytest.approx([2 / 6, 2 / 6])
    run_lm_eval(1, ["It is 7"], samples=[1, 2], group=True)
    found = read("evals")
    assert verdicts(found)[6:] == [1, 1, 1, 0, 0, 0]
    assert "sums is scored twice at step 1" in found.notes[0]
    assert imported("evals").query("task == 'sums'").accuracy.tolist() == [1, 0.5]
    run_lm_eval(1, ["It is 9"], group=True)
    assert verdicts(read("evals"))[6:] == [0] * 6


def test_shards_that_each_count_from_zero_pair_with_a_whole_run():
    run_lm_eval(0, ["It is 7"])
    run_lm_eval(1, ["It is 7"], problems=[0, 1])
    run_lm_eval(1, ["It is 9"], problems=[2, 3, 4, 5])
    table = read("evals").outcomes.pivot(index="problem_id", columns="step", values=["question", "correct"])
    assert table["question"][0].tolist() == table["question"][1].tolist()
    assert table.sort_values(("question", 0))["correct"][1].tolist() == [1, 1, 0, 0, 0, 0]


def test_shards_that_were_asked_differently_are_not_added():
    run_lm_eval(1, ["It is 7"], samples=[0, 1])
    run_lm_eval(1, ["It is 7"], samples=[2, 3], shots=1)
    with pytest.raises(UserError, match="another num_fewshot"):
        read("evals")


def test_shards_add_up_where_lm_eval_counts_the_whole_task_as_scored():
    run_lm_eval(1, ["It is 7"], samples=[0, 1])
    run_lm_eval(1, ["It is 9"], samples=[2, 3, 4, 5])
    for path in Path("evals").rglob("results_*.json"):
        write_rows(path, [json.loads(path.read_text()) | {"n-samples": {"sums": {"original": 6, "effective": 6}}}])
    assert verdicts(read("evals")) == [1, 1, 0, 0, 0, 0]
