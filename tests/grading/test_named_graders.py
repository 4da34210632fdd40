"""eval.grader=math, exact, contains or json, in `eval`, `grade` and `sample`."""

import json
import shutil

import pytest
import yaml
from commands import tf_train
from stored_outcomes import store_responses
from tiny import make_run, write_rows

from tf_train import load_outcomes
from tf_train.grading.built_in import NAMED
from tf_train.prompting.responses import ResponseFormat

TOKYO = "The capital of Japan is Tokyo, a city on Honshu."


@pytest.mark.parametrize(
    ("name", "reference", "right", "wrong"),
    [
        ("exact", "Tokyo", [" Tokyo\n", "<think>Kyoto?</think>Tokyo", "So \\boxed{Tokyo}"], ["tokyo", TOKYO, ""]),
        ("exact", "1.10", ["1.10"], ["1.1"]),
        ("contains", "Tokyo", [TOKYO, "TOKYO's"], ["Tokyoite", "<think>Tokyo</think>Kyoto", "<think>Tokyo"]),
        ("contains", "12", ["It is 12.", "(12)", "$12, or so"], ["112", "12.5", "0.12", "-12", "12,000"]),
        ("contains", "New York", ["in new\nyork"], ["York"]),
        ("contains", "\u6771\u4eac", ["\u9996\u90fd\u306f\u6771\u4eac\u3067\u3059"], ["\u4eac\u90fd"]),
        ("json", "[1, 2]", ["```json\n[1,2.0]\n```", "It is [1,2]."], ["(1, 2)", "[2, 1]"]),
        ("json", "true", ["true"], ["1", '"true"']),
        ("math", "5-3", ["\\boxed{2}", "It is 2."], ["\\boxed{3}"]),
        ("math", "ab", ["\\boxed{ba}"], ["\\boxed{a+b}"]),
        ("math", "\\text{east}", ["\\boxed{\\text{East}}"], ["\\boxed{seat}"]),
    ],
)
def test_what_each_accepts(name, reference, right, wrong):
    assert [each for each in (*right, *wrong) if NAMED[name].grade(each, reference).correct] == right


@pytest.fixture
def run(model, tmp_path, monkeypatch, computed):
    """A run whose model says the same of every problem, beside files named as the graders are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ResponseFormat, "complete", lambda *_: (TOKYO, False))
    monkeypatch.setattr("tf_train.grading.custom._helper", None)  # no second process
    for name in ("contains", "contains.py", ".py"):
        (tmp_path / name).write_text("raise SystemExit")
    write_rows(tmp_path / "cities.jsonl", [{"question": "Capital?", "answer": "Tokyo"}])
    write_rows(tmp_path / "mixed.jsonl", [{"question": each, "answer": each} for each in ("2024-03-05", "1", "2")])
    return make_run(tmp_path / "run", model, steps=[2])


def cities(run):
    outcomes = load_outcomes(run.path).query("task == 'cities'")
    return set(outcomes.correct), {each.partition(":")[0].partition("-")[0] for each in outcomes.grader}


def test_a_sweep_says_its_graders_and_another_needs_no_generation(run, computed, capsys, tmp_path, monkeypatch):
    keys = ["out=run", "tasks=[cities.jsonl,mixed.jsonl]", "eval.max_tokens=1"]
    tf_train("eval", *keys, "eval.per_task.cities.grader=contains")
    said = "".join(capsys.readouterr())
    assert "Grader of cities: contains." in said
    assert "Grader of mixed: the rules for mathematics (2), dates (1)." in said
    assert cities(run) == ({True}, {"contains"})
    assert yaml.safe_load((run.path / "config.yaml").read_text())["eval"]["per_task"]["cities"]["grader"] == "contains"

    computed.clear()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "colleague"))
    tf_train("eval", "out=run")
    assert cities(run) == ({True}, {"contains"})
    tf_train("grade", "out=run", "eval.per_task.cities.grader=exact")
    assert cities(run) == ({False}, {"exact"})
    (tmp_path / "cities.jsonl").unlink()
    tf_train("grade", "out=run", "eval.per_task.cities.grader=null")
    assert cities(run) == ({False}, {"rules"})
    assert computed == []
    assert not (tmp_path / "colleague").exists()


@pytest.mark.parametrize("source", ["tasks=[cities.jsonl]", "sample.prompts=cities.jsonl"])
def test_sampling_grades_and_votes_by_it(run, capsys, source):
    def sampled(grader):
        capsys.readouterr()
        tf_train("sample", "out=run", source, "sample.k=2", "eval.max_tokens=1", f"eval.grader={grader}")
        return json.loads(capsys.readouterr().out)

    assert sampled("contains")["correct"] is True
    line = sampled("exact")
    assert (line["correct"], line["votes"]) == (False, {TOKYO: 2})


def test_stored_samples_vote_by_todays_rules(run, capsys):
    command = ["sample", "out=run", "tasks=[mixed.jsonl]", "sample.k=2", "eval.max_tokens=1"]
    tf_train(*command)
    (kept,) = run.samples.iterdir()
    lines = [json.loads(line) for line in kept.read_text().splitlines()]
    for response in lines[0]["responses"]:
        response |= {"text": "2024-05-03", "answer": "2024-05-03", "vote": "2016"}
    lines[0] |= {"votes": {"2016": 2}, "correct": True}
    write_rows(kept, lines)
    capsys.readouterr()
    tf_train(*command)
    line = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (line["votes"], line["correct"]) == ({"2024-05-03": 2}, False)


def test_a_grader_that_cannot_work_is_refused(run, refused, tmp_path):
    write_rows(tmp_path / "open.jsonl", [{"question": "Capital?", "gold": "Tokyo"}])
    assert "Did you mean contains" in refused("eval", "out=run", "tasks=[cities.jsonl]", "eval.grader=contain")
    assert "of cities is not JSON: 'Tokyo'" in refused("eval", "out=run", "tasks=[cities.jsonl]", "eval.grader=json")
    assert "eval.columns.answer=" in refused("eval", "out=run", "tasks=[open.jsonl]", "eval.grader=exact")
    shutil.rmtree(run.path)
    store_responses(run.path, ["Tokyo"], reference="Tokyo")
    assert "of t is not JSON" in refused("grade", "out=run", "eval.grader=json")


def test_other_json_is_stored_as_wrong_and_equal_json_votes_together(tmp_path):
    responses = ['{"queue":"BILLING"}', '{"queue": "OUTAGE"}', '```json\n{ "queue":"OUTAGE" }\n```', "No idea"]
    store_responses(tmp_path, responses, reference='{"queue": "BILLING"}')
    outcomes = load_outcomes(tmp_path)
    assert outcomes.failure.fillna("").tolist() == ["", "wrong", "wrong", "no_answer"]
    assert outcomes.answer[1] == outcomes.answer[2] != outcomes.answer[0]
