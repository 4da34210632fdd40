"""`export`: write one checkpoint as a plain model folder, with a card."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_train.analysis.advice import advise
from tf_train.analysis.change import FAIL, PASS
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.checkpoints.locations import is_path, source_run
from tf_train.config.arguments import command
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.schema import Export, Report
from tf_train.config.stages import SweepConfig
from tf_train.errors import RunError, UserError, did_you_mean
from tf_train.exporting.card import Evidence
from tf_train.exporting.destination import Destination, export_folder
from tf_train.exporting.source import ExportSource, missing_step
from tf_train.exporting.writing import write_export
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.report import for_other_runs, load_comparison
from tf_train.pipeline.settings.settle import settle_evaluation, settle_report
from tf_train.report.advice_findings import way_to_an_advice
from tf_train.report.describe import describe_checks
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
    source = None if request.config.dry_run else ExportSource.find(config, run, evidence.step)
    _tell_status(evidence)
    which = f"step {evidence.step} of {run.path}"
    if evidence.advice:
        standing = "the checkpoint to ship" if evidence.advice.status == PASS else "the best candidate"
        which += f", {standing}{' of that run' * evidence.is_alone},"
    if source is None:
        _dry_run(which, run, evidence.step, trained_in, destination)
        return
    say(f"Exporting {which} to {destination.path}.")
    training = trained_in.state.training if trained_in else TrainingState()
    try:
        write_export(source, training, evidence, destination, keys.dtype)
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
    advised = comparison.runs[comparison.advised[0]] if comparison and comparison.advised else None
    if advised and keys.step is None and not keys.run:
        _require_weights(run := advised.run)
    loaded = (each for each in (comparison.runs.values() if comparison else ()) if each.run.path == run.path)
    analysis = next(loaded, None) or (RunAnalysis(run, for_other_runs(settings)) if run.is_scored else None)
    advice = comparison.advice if comparison and (analysis is advised or not keys.run) else None
    if is_alone := bool(analysis and keys.run and keys.step is None and analysis is not advised):
        assert analysis
        target = comparison.main.target if comparison else settings.target
        advice = advise({".": analysis.series}, target) if target and target in analysis.all_tasks else analysis.advice
    if advice and advice.choice and (is_alone or analysis is advised) and keys.step in (None, advice.choice.step):
        return run, Evidence(advice.choice.step, analysis, advice, is_alone)
    if keys.step is not None:
        return run, Evidence(keys.step, analysis)
    if not analysis:
        cause = f"the run is not scored yet, which {command('eval', out=run.path)} does"
    elif analysis.series.unreached:
        cause = f"it is not fully scored yet, which {command('check', 'check.everything=true', out=run.path)} does"
    else:
        cause = advice.refusal if advice else "no task says what training was for, which report.target= does"
    ruled_out = way_to_an_advice(advice, analysis) if analysis and advice else ""
    raise UserError(f"no checkpoint of {run.path} is advised: {cause}.{ruled_out} {_NAME_A_STEP}")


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


def _trainer_folders(entries: Any) -> list[Path]:
    if isinstance(entries, Mapping):
        entries = entries.values()
    listed = [entries] if isinstance(entries, str) else entries
    return [Path(entry).expanduser() for entry in listed if is_path(entry)]


def _tell_status(evidence: Evidence) -> None:
    if not evidence.checks:
        warn(f"step {evidence.step} is not scored, so nothing about it was checked. Its card says so.")
    elif evidence.step:
        tell = warn if evidence.checks.status == FAIL else say
        tell(describe_checks(evidence.checks, f"Step {evidence.step}").sentence)


def _dry_run(which: str, run: RunFolder, step: int, trained_in: RunFolder | None, destination: Destination) -> None:
    """Another trainer's checkpoints are not looked for, since they may lie on the hub."""
    if trained_in and step not in (present := [0, *saved_steps(trained_in)]):
        raise missing_step(run, step, present)
    earlier = destination.record()
    if not earlier or earlier.step != step:
        destination.check_replaceable()
    there = f", which holds an export of step {earlier.step}" if earlier else ""
    print(printable(f"Would export {which} to {destination.path}{there}."))
