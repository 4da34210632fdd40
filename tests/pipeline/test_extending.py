"""What the architecture page says can be added takes one module and one entry. Stages see only their section."""

import ast
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import planted
from commands import CHECKOUT, tf_train
from stored_outcomes import store_fine_tune

import tf_train as package
from tf_train.analysis import run_series, series
from tf_train.analysis.stored_run import StoredRun
from tf_train.engines.registry import ENGINES, EngineKind
from tf_train.importers import source
from tf_train.importers.imported_results import ImportedResults
from tf_train.report.tables import TABLES, for_each_task
from tf_train.tasks import measurements
from tf_train.tasks.measurements.choices import MultipleChoice


def test_an_engine(run, monkeypatch, computed):
    monkeypatch.setitem(ENGINES, "mine", EngineKind(ENGINES["transformers"].path))
    computed.in_worker = partial(planted.register_engine, "mine")
    tf_train("eval", "out=sweep", "eval.engine=mine")
    assert '"engine": "mine"' in Path(f"sweep/protocols/{package.load_outcomes('sweep').protocol[0]}.json").read_text()


def test_an_importer(run, monkeypatch):
    outcomes = pd.DataFrame({"task": "t", "step": [0, 1], "problem_id": "p", "sample": 0, "correct": [1.0, 0.0]})
    mine = SimpleNamespace(recognises=lambda path: path.suffix == ".mine", read=lambda *_: ImportedResults(outcomes))
    monkeypatch.setattr(source, "IMPORTERS", (mine, *source.IMPORTERS))
    Path("log.mine").touch()
    tf_train("import", "source=log.mine", "out=new")
    assert pd.read_csv("new/report/accuracy.csv").accuracy.tolist() == [1, 0]


def test_a_table(run, monkeypatch):
    sizes = for_each_task(lambda grid: pd.DataFrame({"task": [grid.task], "outcomes": [grid.drawn.sum()]}))
    monkeypatch.setitem(TABLES, "sizes", sizes)
    tf_train("report", "out=run")
    assert pd.read_csv(run / "report/sizes.csv").values.tolist() == [["pick", 16], ["sums", 32]]
    assert package.Run(run).table("sizes").outcomes.tolist() == [16, 32]


def test_a_measure_that_gets_a_verdict(tmp_path, monkeypatch):
    usual = StoredRun.measure

    def with_terse_responses(stored):
        terse = np.column_stack([each.own["response"].str.count(" ") < 4 for each in stored.responses])
        steps, prompts = [each.step for each in stored.responses], stored.responses[0].own["problem_id"].to_numpy()
        mine = series.Series("drift", "terse", "terse share", steps, terse * 1.0, np.ones(len(terse)), prompts)
        return [*usual(stored), mine]

    monkeypatch.setattr(StoredRun, "measure", with_terse_responses)
    monkeypatch.setattr(series, "SHARES", {*series.SHARES, "terse"})
    monkeypatch.setattr(run_series, "ALWAYS_CHECKED", {*series.ALWAYS_CHECKED, "terse"})
    store_fine_tune(tmp_path, [50], [1], taken_over=[10], on_prompts=18)  # each with two words
    run = package.Run(tmp_path)
    (check,) = (each for each in run.verdict["checks"] if each["measure"] == "terse")
    assert (check["status"], check["change"], check["better"]) == ("fail", 18 / 24, "lower")
    assert "drift (terse share)" in run.table("ship").ruled_out_for[0]


def test_a_kind_of_measurement(run, monkeypatch):
    class LeastLikely(MultipleChoice):
        def _read(self, problem, replies):
            return super()._read(problem, (-each for each in replies))

    monkeypatch.setattr(measurements, "MEASUREMENTS", (LeastLikely, *measurements.MEASUREMENTS))
    tf_train("eval", "checkpoints=trainer_output", "model=model", "tasks=[pick.jsonl]", "out=new")
    usual, new = (package.load_outcomes(out).choice_log_probs.explode().astype(float) for out in ("sweep", "new"))
    pd.testing.assert_series_equal(new, -usual, atol=1e-4)


def modules_that(uses):
    files = (CHECKOUT / "tf_train").rglob("*.py")
    used = (path for path in files if any(map(uses, ast.walk(ast.parse(path.read_bytes())))))
    return {path.relative_to(CHECKOUT / "tf_train") for path in used}


def test_no_stage_sees_the_whole_config():
    importing = modules_that(lambda node: isinstance(node, ast.alias) and node.name == "Config")
    assert {path.parts[0] for path in importing} == {"cli", "config", "doctor", "pipeline"}


def test_each_part_of_the_state_has_one_writer():
    def writers(part):
        return modules_that(lambda node: isinstance(node, ast.Attribute) and node.attr == f"save_{part}")

    assert writers("settings") == {Path("pipeline/settings/remember.py")}
    assert writers("base") == {Path("checkpoints/base_model.py")}
    assert writers("training") == {Path("training/run_trainer.py")}
    assert writers("evaluation") == {Path("evaluation/history.py")}
    assert writers("import") == {Path("importers/storing.py")}
