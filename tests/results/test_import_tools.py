"""lighteval, Inspect and VERL. Each score must be the one that the tool wrote."""

import json
import re
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from importing import imported, read, stored
from tiny import write_rows

from tf_train import Run, UserError


def accuracies(found):
    solved = found.outcomes.groupby(["task", "step", "problem_id"]).correct.mean()
    return solved.groupby(["task", "step"]).mean().to_dict()


def scores(found):
    return found.scores.set_index(["task", "step"]).accuracy.to_dict()


@pytest.mark.parametrize(("run", "steps"), [("Exp1", 5), ("Exp2", 8)])
def test_lighteval_runs_are_read_one_at_a_time(real_data, run, steps):
    folder, written = real_data / "other_outputs/lighteval_open_rs", {}
    for path in sorted(folder.glob(f"{run}_*/**/*.json")):
        ((key, values),) = (each for each in json.loads(path.read_text())["results"].items() if each[0] != "all")
        written[key.split("|")[1], int(re.search(rf"{run}_(\d+)", str(path))[1])] = values["extractive_match"]
    assert scores(read(folder / f"{run}_*")) == written
    assert len(written) == 3 * steps
    with pytest.raises(UserError, match=r"2 training runs, \S*Exp1_\* and \S*Exp2_\*"):
        read(folder)


def test_real_lighteval_details(real_data):
    found = read(real_data / "other_outputs/lighteval_dummy_details")
    assert accuracies(found) == scores(found) == {("anli:r1", 0): 0, ("squad_v2", 0): 0}
    assert found.outcomes[["problem_id", "reference"]].values.tolist()[::2] == [
        ["776", "C"],
        ["5230", "Colonizing empires"],
    ]


def write_lighteval(folder, results, details=(), key="sums|0"):
    write_rows(Path(folder, "results/m/results_1.json"), [{"config_general": {"model_name": "m"}, "results": results}])
    if details:
        Path(folder, "details/m/1").mkdir(parents=True)
        pd.DataFrame(details).to_parquet(Path(folder, f"details/m/1/details_{key}_1.parquet"))


def test_lighteval_means_of_samples_and_its_older_details():
    docs = [{"id": str(n), "query": f"q{n}", "choices": ["7"], "gold_index": 0} for n in range(2)]
    rows = [
        {"doc": doc, "metric": {"avg@n:n=4": share}, "model_response": {"text": ["r"] * 4, "logprobs": [0.0]}}
        for doc, share in zip(docs, (0.25, 1.0), strict=True)
    ]
    write_lighteval("new/step_5", {"sums|0": {"pass@k:k=4": 1.0, "avg@n:n=4": 0.625}}, rows)
    assert (accuracies(read("new")), len(read("new").outcomes)) == ({("sums", 5): 0.625}, 8)
    rows = [{"example": f"q{n}", "predictions": "['r']", "gold": "['7']", "metrics": f"{{'qem': {n}}}"} for n in (0, 1)]
    write_lighteval("old/step_5", {"custom|sums|0": {"qem": 0.5}}, rows, "custom|sums|0")
    assert read("old").outcomes[["correct", "response", "reference"]].values.tolist() == [[0, "r", "7"], [1, "r", "7"]]
    write_lighteval("cut/step_5", {"custom|sums|0": {"qem": 0.9}}, rows, "custom|sums|0")
    assert (scores(found := read("cut")), len(found.outcomes)) == ({("sums", 5): 0.9}, 0)


@pytest.mark.parametrize(
    ("folders", "keys", "said"),
    [
        (("step_1", "step_2"), ("sums|0", "sums|5"), "another few_shot"),
        (("seed_1", "seed_2"), ("sums|0", "sums|0"), "would both be sums at step 0"),
        (("a/step_1", "b/step_2"), ("sums|0", "sums|0"), r"all/a/step_\* and all/b/step_\*"),
    ],
)
def test_lighteval_results_that_are_no_one_curve(folders, keys, said):
    for folder, key in zip(folders, keys, strict=True):
        write_lighteval(f"all/{folder}", {key: {"em": 0.5}})
    with pytest.raises(UserError, match=said):
        read("all")


def test_real_inspect_logs(real_data):
    paths = sorted(real_data.glob("other_outputs/inspect_*/*"))
    assert len(paths) == 4
    for path in paths:
        header = json.loads(zipfile.ZipFile(path).read("header.json") if path.suffix == ".eval" else path.read_text())
        found, results = read(path), header["results"]
        assert len(found.outcomes) == results["total_samples"]
        assert list(accuracies(found).values()) == [results["scores"][0]["metrics"]["accuracy"]["value"]]
    assert imported(paths[0].parent).accuracy.tolist() == pytest.approx([1, 1 / 3])
    stored(paths[-1].parent, "shared")
    assert any("100.0% here and 80.0% there" in note for note in Run("shared").notes)


def test_an_inspect_log_in_zstandard_equals_one_in_deflate(real_data):
    source = real_data / "other_outputs/inspect_popularity/log_streaming.eval"
    with zipfile.ZipFile(source) as old, zipfile.ZipFile("new.eval", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, b"".join(pa.compress(part, "zstd", True) for part in (content[:9], content[9:])))
            member = new.getinfo(name)  # from which the zip's directory is written
            member.compress_type, member.file_size, member.CRC = 93, len(content), zlib.crc32(content)
    pd.testing.assert_frame_equal(read("new.eval").outcomes, read(source).outcomes)
    Path("cut.eval").write_bytes(source.read_bytes()[:4000])
    with pytest.raises(UserError, match=r"cut\.eval is no readable log"):
        read("cut.eval")


def test_inspect_partial_credit_errors_and_unfinished_logs(real_data):
    def changed(step, value, accuracy, status="success"):
        log = json.loads((real_data / "other_outputs/inspect_arc_easy/data_arc_qwen.json").read_text())
        log["samples"][1]["scores"] = value and {"choice": {"value": value}}
        log["results"]["scores"][0]["metrics"]["accuracy"]["value"] = accuracy
        write_rows(Path(f"logs/step_{step}/log.json"), [log | {"status": status}])

    changed(1, None, 0.5)
    changed(2, "P", 0.5)
    changed(3, "C", 0.1, "cancelled")
    found = read("logs")
    assert (accuracies(found), scores(found)) == ({("arc_easy", 1): 0.5}, {("arc_easy", 1): 0.5, ("arc_easy", 2): 0.5})
    assert re.search("did not finish.*partial credit", " ".join(found.notes))


def test_inspect_logs_of_other_problems_at_one_step_add_up(real_data):
    log = json.loads((real_data / "other_outputs/inspect_arc_easy/data_arc_sonnet.json").read_text())
    for number, (samples, value) in enumerate([(log["samples"][:2], "C"), (log["samples"][2:], "I")]):
        log["results"]["total_samples"] = len(samples)
        log["results"]["scores"][0]["metrics"]["accuracy"]["value"] = float(value == "C")
        graded = [each | {"scores": {"choice": {"value": value}}} for each in samples]
        write_rows(Path(f"logs/step_5/{number}.json"), [log | {"samples": graded}])
    found = read("logs")
    assert accuracies(found) == scores(found) == {("arc_easy", 5): 0.4}
    assert (found.scores.problems.tolist(), found.notes) == ([5], [])


def test_a_rerun_on_changed_problems_is_not_added_to_the_older_log(real_data):
    log = json.loads((real_data / "other_outputs/inspect_arc_easy/data_arc_sonnet.json").read_text())
    write_rows(Path("logs/step_5/0.json"), [log])
    log["results"]["total_samples"] = 1
    log["results"]["scores"][0]["metrics"]["accuracy"]["value"] = 0.0
    changed = log["samples"][0] | {"input": "Another question", "scores": {"choice": {"value": "I"}}}
    write_rows(Path("logs/step_5/1.json"), [log | {"samples": [changed]}])
    assert read("logs").scores[["accuracy", "problems"]].values.tolist() == [[0, 1]]


def write_dump(folder, step, scores_by_prompt, extra=lambda score: {}):
    """With the fields of `_write_generations` in VERL's trainers."""
    rows = []
    for prompt, own in scores_by_prompt:
        common, name = {"input": prompt, "output": "r", "gts": "7", "step": step}, uuid.uuid4()
        rows += [common | {"score": score, "uid": f"{name}_{n}_0"} | extra(score) for n, score in enumerate(own)]
    return write_rows(Path(folder, f"{step}.jsonl"), rows)


def test_verl_validation_is_paired_by_prompt_and_goes_by_acc():
    def extra(score):
        return {"reward": score, "acc": str(score > 0)}

    write_dump("val", 10, [("a", [1.0, 0.7]), ("b", [-1.0, -1.3])], extra)
    write_dump("val", 20, [("b", [1.0, -1.0]), ("a", [-1.0, -1.0])], extra)
    assert imported("val")[["task", "step", "accuracy"]].values.tolist() == [
        ["validation", 10, 0.5],
        ["validation", 20, 0.25],
    ]
    assert pd.read_csv("run/report/phases.csv")[["lost", "gained"]].values.tolist() == [[0.5, 0.25]]
    shutil.copytree("val", "both/a")
    shutil.copytree("val", "both/b")
    with pytest.raises(UserError, match="both/a and both/b both hold VERL's validation"):
        read("both")


def test_verl_scores_that_do_not_say_right_or_wrong_need_a_threshold():
    path = write_dump("val", 0, [("a", [0.1, 0.8999999761581421, 1.0, 0.0])])
    with pytest.raises(UserError, match=r"0\.jsonl, line 1: 'score' takes .* 0, 0\.1, 0\.9, 1,.*source_threshold"):
        read("val")
    assert read("val", source_threshold=0.9).outcomes.correct.tolist() == [0, 1, 1, 0]
    path = write_dump("val", 0, [("a", [1.0])])
    as_a_table = read(path, source_columns={"problem_id": "input", "correct": "score"})
    assert as_a_table.outcomes.problem_id.tolist() == ["a"]


def test_verl_padding_sessions_and_a_prompt_that_stands_twice():
    path = write_dump("rollouts", 1, [("a", [1, 1]), ("a", [1, 1]), ("b", [0, 0]), ("c", [0, 1])])
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    later_output = rows[-1] | {"input": "c, and a tool's reply", "uid": rows[-1]["uid"][:-1] + "1"}
    write_rows(Path(path), [*rows, later_output, rows[4] | {"input": "", "uid": f"pad{'0' * 32}_0_0"}])
    assert accuracies(found := read("rollouts")) == {("rollouts", 0): 5 / 8}
    assert len(found.outcomes) == 8


def test_verl_rollouts_on_other_prompts_at_each_step_are_compared_by_epoch():
    batches = [{"a": 1, "b": 1}, {"c": 1, "d": 0}, {"c": 0, "a": 0}, {"d": 0, "b": 1}]
    for step, batch in enumerate(batches, 1):
        write_dump("rollouts", step, [(prompt, [score]) for prompt, score in batch.items()])
    stored("rollouts")
    assert Run("run").table("accuracy").set_index(["task", "step"]).accuracy.to_dict() == {
        **{("rollouts", step): share for step, share in enumerate([1, 0.5, 0, 0.5])},
        **{("rollouts_by_epoch", 1): 0.75, ("rollouts_by_epoch", 3): 0.25},
    }
