"""Write the tables and the curve from a run's stored outcomes, and print the summary."""

from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.report.curve import write_curve
from tf_train.report.summary import print_summary
from tf_train.report.tables import Tables
from tf_train.run_folder import RunFolder
from tf_train.terminal import say
from tf_train.trajectory.checkpoint import saved_steps


def main(config: Config, given: set[str]) -> None:
    run = RunFolder.existing(require(config.out, "out", "runs/first"))
    tables = Tables.of(run)
    tables.write(run.report)
    write_curve(tables.accuracy, run.report / "accuracy.png")
    print_summary(tables, saved_steps(run))
    say(f"Tables and the curve are in {run.report}")
