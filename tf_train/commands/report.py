"""Write the tables and the curve from a run's stored outcomes, and print the summary."""

from collections.abc import Sequence
from contextlib import suppress

from tf_train.config.checks import require
from tf_train.config.runs import runs_not_started
from tf_train.config.schema import Config
from tf_train.errors import UserError
from tf_train.evaluation.sweep import Sweep
from tf_train.report.curve import write_curve
from tf_train.report.summary import print_comparison, print_summary
from tf_train.report.tables import Tables, comparison, write_csv
from tf_train.run_folder import RunFolder
from tf_train.terminal import say, warn
from tf_train.training import ledger
from tf_train.trajectory.checkpoint import saved_steps


def main(config: Config, given: set[str]) -> None:
    run = RunFolder.existing(require(config.out, "out", "runs/first"))
    tables = {".": _write(run)}
    for inner in run.runs_inside():
        try:
            tables[f"{run.runs.name}/{inner.path.name}"] = _write(inner)
        except UserError as error:
            warn(f"left out of the comparison: {error}")
    if waiting := runs_not_started(run):
        warn(f"these runs of the study have not started: {', '.join(waiting)}.")
    print_summary(tables["."], _steps_ever_saved(run))
    if len(tables) > 1:
        write_csv(side_by_side := comparison(tables), run.report / "runs.csv")
        print_comparison(side_by_side)
    say(f"Tables and the curve are in {run.report}")


def after_sweeps(sweeps: Sequence[Sweep], config: Config, given: set[str]) -> None:
    """Report what was scored, and then fail for what was not."""
    try:
        main(config, given)
    finally:
        for sweep in sweeps:
            sweep.raise_if_incomplete()


def refresh(run: RunFolder) -> None:
    """In the midst of a sweep, when there may be nothing to show yet."""
    with suppress(UserError):
        _write(run)


def _steps_ever_saved(run: RunFolder) -> set[int]:
    """With the ends of finished phases, so that a deleted last checkpoint does not change `final` unnoticed."""
    record = run.record()
    ends = (phase["start"] + phase["steps"] for phase in record.get("trained", []))
    swept = record.get("sweep", {}).get("steps", [0])
    return {*swept, *saved_steps(run), *(end for end in ends if end <= ledger.last_step(run))}


def _write(run: RunFolder) -> Tables:
    tables = Tables.of(run)
    tables.write(run.report)
    write_curve(tables.accuracy, run.report / "accuracy.png")
    return tables
