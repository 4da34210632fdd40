"""`report`: write the report from a run's stored outcomes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tf_train.analysis.comparison import Comparison
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.checkpoints.hub import HubName
from tf_train.checkpoints.locations import is_path, locate
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.schema import Config, Report
from tf_train.errors import UserError
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.settings.remember import remember_report
from tf_train.pipeline.settings.settle import settle_report, stored_config
from tf_train.pipeline.study_runs import control_of, runs_not_started
from tf_train.report.loggers import send
from tf_train.report.report_text import ReportText, report_text
from tf_train.report.writing import draw, update_tables, write_findings, write_report
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import say, warn
from tf_train.training import checkpoint_commit


def swept_path(run: RunFolder, step: int) -> str:
    """A folder, or a hub id at the commit that was scored. Empty where the checkpoint is no longer found."""
    for name, pin in run.state.evaluation.sweep.commits.items():
        if pin.step == step:
            return str(HubName(HubName.of(name).repo, pin.commit))
    if earlier := run.state.evaluation.sweep.earlier_checkpoints.get(step):
        return earlier if Path(earlier).exists() else ""
    entries = run.state.checkpoints
    if not isinstance(entries, Mapping):
        listed = [entries] if isinstance(entries, str) else entries
        on_hub = [entry for entry in listed if not is_path(entry)]
        lists_revisions = len(on_hub) == len(listed) or any(set(entry) & set("*?[") for entry in on_hub)
        if lists_revisions:
            return ""
    with suppress(UserError, OSError):
        return str(locate(entries, run, may_be_empty=True).get(step, ""))
    return ""


_NO_KEYS = Request(Config(), set())


def main(request: Request, show: ShowReport) -> None:
    run = RunFolder.existing(require(request.config.out, "out", "runs/first"))
    publish(run, *settle_report(request, run), show)


def publish(
    run: RunFolder, settings: Report, compared: Mapping[str, str], show: ShowReport, checked_step: int | None = None
) -> dict[str, Any]:
    """Show and write the report, with settings that are settled. Returns what verdict.json holds."""
    comparison = load_comparison(run, settings, compared, checked_step)
    text = text_of(comparison)
    show(text)  # first, since the run may be read-only
    write_report(comparison, text)
    _write_inner_reports(comparison)
    remember_report(settings, compared, run)
    say(f"The whole report is {run.report / 'index.html'}, with findings.md, tables and figures beside it.")
    analysis = comparison.main
    send([analysis.accuracy, analysis.likelihood, analysis.drift], run, settings.loggers)
    return comparison.verdict


def _write_inner_reports(comparison: Comparison) -> None:
    """Drawing takes seconds a run. So a run that is in the verdict gets a page only in place of an outdated one."""
    in_verdict = comparison.remedies.runs if comparison.remedies else {}
    for name, each in comparison.runs.items():
        if not comparison.is_inside(each):
            continue
        alone = Comparison({".": each})
        is_outdated = update_tables(alone) and (each.run.report / "index.html").exists()
        write_findings(alone, text := text_of(alone))
        if is_outdated or name not in in_verdict:
            draw(alone, text)


def refresh(run: RunFolder) -> None:
    """In the midst of a sweep, when there may be nothing to show yet."""
    with suppress(UserError):
        alone = Comparison({".": RunAnalysis(run, settle_report(_NO_KEYS, run)[0], swept_path)})
        write_report(alone, text_of(alone))


def for_other_runs(settings: Report) -> Report:
    """Without what names the reported run's tasks, phases or folders."""
    return replace(settings, target=None, trained_on={}, names={}, tasks=[])


def load_comparison(
    run: RunFolder, settings: Report, compared: Mapping[str, str], checked_step: int | None = None
) -> Comparison:
    """The run, the runs inside it, and the folders in `compared`, each by its name there."""
    if run.has_lost_its_state:
        warn(f"{run.state_file.path} is missing, so this rests on the outcomes alone. {run.state_file.way_out()}")
    runs = {".": RunAnalysis(run, settings, swept_path)}

    def add(name: str, other: RunFolder) -> None:
        try:
            runs[name] = RunAnalysis(RunFolder.existing(other.path), for_other_runs(settings), swept_path)
        except UserError as error:
            warn(f"left out of the comparison: {error}")

    for inner in run.runs_inside():
        add(f"{run.runs.name}/{inner.path.name}", inner)
    by_path = {each.run.path: each for each in runs.values()}
    for each in runs.values():
        each.control = by_path.get(control_of(each.run, run).path)
    for name, folder in compared.items():
        if (other := RunFolder(folder)).path not in by_path:
            add(name, other)
    if waiting := runs_not_started(run):
        warn(f"these runs of the study have not started: {', '.join(waiting)}.")
    return Comparison(runs, checked_step)


def text_of(comparison: Comparison) -> ReportText:
    run = comparison.main.run
    return report_text(comparison, _steps_ever_saved(run), lambda each: stored_config(each).eval)


def last_trained_step(run: RunFolder) -> int:
    """For commands that only look. A damaged trainer state must not hide a run's results."""
    try:
        return checkpoint_commit.last_step(run)
    except UserError as error:
        warn(str(error))
        return max(saved_steps(run), default=0)


def _steps_ever_saved(run: RunFolder) -> set[int]:
    """With the ends of finished phases, so that a deleted last checkpoint does not change `final` unnoticed."""
    state, reached = run.state, last_trained_step(run)
    ends = (phase.last_saved for phase in state.training.trained if phase.last_saved <= reached)
    return {*(state.evaluation.sweep.steps or [0]), *saved_steps(run), *ends}
