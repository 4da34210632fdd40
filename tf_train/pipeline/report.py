"""Write the report from a run's stored outcomes, and print its summary."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace

from tf_train.checkpoints.checkpoint import saved_steps
from tf_train.cli.summary import print_summary
from tf_train.config.checks import require
from tf_train.config.schema import Config, Report
from tf_train.errors import RunError, UserError
from tf_train.evaluation.grades.scorers import Scorers
from tf_train.pipeline.study_runs import control_of, runs_not_started
from tf_train.report.comparison import Comparison
from tf_train.report.loggers import send
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.writing import write_report
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import say, warn
from tf_train.training import checkpoint_commit


def main(config: Config, given: set[str]) -> None:
    run = RunFolder.existing(require(config.out, "out", "runs/first"))
    compared = {name: RunFolder.existing(name) for name in config.compare}
    settings = _settings(run, config.report, given)
    runs, others = {".": RunAnalysis(run, settings)}, replace(settings, target=None, trained_on={})
    for inner in run.runs_inside():
        try:
            runs[f"{run.runs.name}/{inner.path.name}"] = RunAnalysis(inner, others)
        except UserError as error:
            warn(f"left out of the comparison: {error}")
    by_path = {each.run.path: each for each in runs.values()}
    for each in runs.values():
        each.control = by_path.get(control_of(each.run, run).path)
    for inner_tables in list(runs.values())[1:]:
        write_report(Comparison({".": inner_tables}), _steps_ever_saved(inner_tables.run))
    runs |= {name: RunAnalysis(other, others) for name, other in compared.items() if other.path not in by_path}
    if waiting := runs_not_started(run):
        warn(f"these runs of the study have not started: {', '.join(waiting)}.")
    written = write_report(Comparison(runs), _steps_ever_saved(run))
    print_summary(written.findings, written.views, written.notes, runs["."].main_tasks)
    say(f"Tables and figures are beside the report: {run.report / 'index.html'}")
    send(runs["."].accuracy, run, config.report.loggers)


def after_scoring(
    runs: Sequence[RunFolder], scorers: Scorers, checks: Sequence[Callable[[], None]], config: Config, given: set[str]
) -> None:
    """Apply the judge and the reward model, report what was scored, and then fail for what was not."""
    try:
        try:
            for run in runs:
                scorers.apply(run)
        except (UserError, RunError):
            with suppress(UserError):
                main(config, given)
            raise
        main(config, given)
    finally:
        for check in checks:
            check()


def refresh(run: RunFolder) -> None:
    """In the midst of a sweep, when there may be nothing to show yet."""
    with suppress(UserError):
        write_report(Comparison({".": RunAnalysis(run, _settings(run, Report(), set()))}), _steps_ever_saved(run))


def _settings(run: RunFolder, own: Report, given: set[str]) -> Report:
    """Those that the run began with, under the command's."""
    stored, defaults = run.record().get("report") or {}, Report()
    kept = (f.name for f in fields(Report) if f"report.{f.name}" not in given and f.name in stored)
    return replace(own, **{name: stored[name] for name in kept if getattr(own, name) == getattr(defaults, name)})


def _steps_ever_saved(run: RunFolder) -> set[int]:
    """With the ends of finished phases, so that a deleted last checkpoint does not change `final` unnoticed."""
    record = run.record()
    ends = (phase["start"] + phase["steps"] for phase in record.get("trained", []))
    swept = record.get("sweep", {}).get("steps", [0])
    return {*swept, *saved_steps(run), *(end for end in ends if end <= checkpoint_commit.last_step(run))}
