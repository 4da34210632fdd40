"""`export`: write one checkpoint as a plain model folder, with a card."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.checkpoints.locations import is_path, source_run
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.schema import Export, Report
from tf_train.config.stages import SweepConfig
from tf_train.errors import RunError, UserError, did_you_mean
from tf_train.exporting.destination import Destination, export_folder
from tf_train.exporting.evidence import Evidence
from tf_train.exporting.source import ExportSource, missing_step
from tf_train.exporting.writing import write_export
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.report import load_comparison
from tf_train.pipeline.settings.settle import settle_evaluation, settle_report
from tf_train.report.comparison import Comparison
from tf_train.report.run_analysis import RunAnalysis
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import TrainingState
from tf_train.terminal import printable, say, warn

_NAME_A_STEP = "To export a checkpoint all the same, add export.step=N, and export.run=NAME if it is a variant's."


def main(request: Request, show: ShowReport) -> None:
    keys = request.config.export
    study = RunFolder.existing(require(request.config.out, "out", "runs/first"))
    destination = Destination(export_folder(study.path, keys.to))
    run, evidence = _choose(study, keys, *settle_report(request, study))
    config = SweepConfig.of(settle_evaluation(request, run, same_settings=True))
    trained_in = source_run(config.checkpoints, run)
    destination.check_outside(study, [] if trained_in else _trainer_folders(config.checkpoints))
    _warn_of_choice(evidence)
    which = f"step {evidence.step} of {run.path}"
    if evidence.is_advised:
        which += ", the best of that run," if evidence.is_alone else ", which the report advises,"
    if request.config.dry_run:
        return _dry_run(which, run, evidence.step, trained_in, destination)
    source = ExportSource.find(config, run, evidence.step)
    say(f"Exporting {which} to {destination.path}.")
    training = trained_in.state.training if trained_in else TrainingState()
    try:
        return write_export(source, training, evidence, destination, keys.dtype)
    except OSError as error:
        raise RunError(
            f"cannot write {destination.path}: {error}. Set export.to= to a folder that you may write, with room."
        ) from None


def _choose(
    study: RunFolder, keys: Export, settings: Report, compared: Mapping[str, str]
) -> tuple[RunFolder, Evidence]:
    run = _named_run(study, keys.run, compared)
    if keys.run or keys.step is not None or not compared:
        _require_weights(run)
    comparison = load_comparison(study, settings, compared) if study.is_scored else None
    advice = _only_row(comparison.ship) if comparison else {}
    advised = comparison.runs[advice["run"]].run if comparison and pd.notna(advice.get("step")) else None
    if advised and keys.step is None and not keys.run:
        run = advised
        _require_weights(run)
    analysis = _analysis_of(run, comparison, settings)
    is_that_run = advised and advised.path == run.path
    if is_that_run and keys.step in (None, advice["step"]):
        return run, Evidence(int(advice["step"]), analysis, advice, is_advised=True)
    own_advice = _only_row(analysis.ship) if analysis else {}
    if keys.step is not None:
        return run, Evidence(keys.step, analysis, own_advice, is_advised=False)
    if keys.run and pd.notna(own_advice.get("step")):
        return run, Evidence(int(own_advice["step"]), analysis, own_advice, is_advised=True, is_alone=True)
    if not analysis:
        cause = "the run is not scored yet, which `tf-train eval` does"
    else:
        reason = (own_advice if keys.run else advice).get("reason")
        cause = reason or "no task says what training was for, which report.target= does"
    raise UserError(f"no checkpoint of {run.path} is advised: {cause}. {_NAME_A_STEP}")


def _named_run(study: RunFolder, name: str | None, compared: Mapping[str, str]) -> RunFolder:
    """By its folder's name, as the report's tables name it, or by its path."""
    inside = {each.path.name: each for each in study.runs_inside()}
    runs = {".": study} | {key: RunFolder(folder) for key, folder in compared.items()} | inside
    if not name:
        return study
    if name in runs:
        return runs[name]
    by_path = {each.path: each for each in runs.values()}
    for path in (RunFolder(study.path / name).path, RunFolder(name).path):
        if path in by_path:
            return by_path[path]
    raise UserError(f"export.run={name} is no run of {study.path}.{did_you_mean(name, runs)} It has: {', '.join(runs)}")


def _require_weights(run: RunFolder) -> None:
    if run.state.imported:
        raise UserError(
            f"{run.path} holds imported results, and no weights. Score the checkpoints with "
            "`tf-train eval checkpoints=FOLDER out=ANOTHER`, and export from that run."
        )


def _analysis_of(run: RunFolder, comparison: Comparison | None, settings: Report) -> RunAnalysis | None:
    """For the study's target where the run has that task, since the target decides which steps are ruled out."""
    if not run.is_scored:
        return None
    loaded = (each for each in (comparison.runs.values() if comparison else ()) if each.run.path == run.path)
    own_settings = replace(settings, target=None, trained_on={})
    analysis = next(loaded, None) or RunAnalysis(run, own_settings)
    target = comparison.main.target if comparison else settings.target
    if target != analysis.target and target in analysis.all_tasks:
        return RunAnalysis(run, replace(own_settings, target=target))
    return analysis


def _only_row(table: pd.DataFrame) -> dict[str, Any]:
    return table.iloc[0].dropna().to_dict() if len(table) else {}


def _trainer_folders(entries: Any) -> list[Path]:
    if isinstance(entries, Mapping):
        entries = entries.values()
    listed = [entries] if isinstance(entries, str) else entries
    return [Path(entry).expanduser() for entry in listed if is_path(entry)]


def _warn_of_choice(evidence: Evidence) -> None:
    step = evidence.step
    if not evidence.is_scored:
        warn(f"step {step} is not scored, so nothing about it was checked. Its card says so.")
    elif evidence.ruled_out_for:
        warn(f"the report rules out step {step}: it {evidence.ruled_out_for}. Its card says so.")
    elif evidence.is_advised and not evidence.advice["low"] > 0:
        warn(f"step {step} is the best for {evidence.advice['target']}, but has no clear gain over the base model.")
    if evidence.is_advised and evidence.advice.get("tied_with"):
        say("Other checkpoints tie with the advised one. The report lists them.")


def _dry_run(which: str, run: RunFolder, step: int, trained_in: RunFolder | None, destination: Destination) -> None:
    """Another trainer's checkpoints are not looked for, since they may lie on the hub."""
    if trained_in and step not in (present := [0, *saved_steps(trained_in)]):
        raise missing_step(run, step, present)
    earlier = destination.record()
    if not earlier or earlier.step != step:
        destination.check_replaceable()
    there = f", which holds an export of step {earlier.step}" if earlier else ""
    print(printable(f"Would export {which} to {destination.path}{there}."))
