"""Read another tool's results into a run, then write the report."""

from dataclasses import asdict

from tf_train.commands import report
from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.config.stored import absolute_entries
from tf_train.errors import UserError
from tf_train.results.importers.source import read_source
from tf_train.results.importers.storing import check_importable, store_found
from tf_train.run_folder import RunFolder
from tf_train.terminal import say


def main(config: Config, given: set[str]) -> None:
    run = RunFolder(require(config.out, "out", "runs/imported"))
    require(config.source, "source", "results.csv")
    check_importable(run)
    found = read_source(config)
    if found.outcomes.empty and found.scores.empty:
        raise UserError(f"source={config.source} has nothing to import. {' '.join(found.notes)}".strip())
    counts = f"{len(found.outcomes):,} outcomes and {len(found.scores):,} scores of whole tasks"
    if config.dry_run:
        return print(f"Would import {counts}.")
    new = store_found(found, absolute_entries(config.source), run)
    if any(key.startswith("report.") for key in given):
        run.update_record({"report": asdict(config.report)})
    say(
        f"Read {counts}." + f" {len(found.outcomes) - new:,} outcomes were already there." * (new < len(found.outcomes))
    )
    del found
    return report.main(config, given)
