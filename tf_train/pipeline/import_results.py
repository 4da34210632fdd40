"""Read another tool's results into a run, then write the report."""

from dataclasses import asdict

from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.errors import UserError
from tf_train.importers.source import read_source
from tf_train.importers.storing import check_importable, store_imported
from tf_train.pipeline import report
from tf_train.pipeline.settings import absolute_entries
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import say


def main(config: Config, given: set[str]) -> None:
    run = RunFolder(require(config.out, "out", "runs/imported"))
    require(config.source, "source", "results.csv")
    check_importable(run)
    imported = read_source(config)
    if imported.outcomes.empty and imported.scores.empty:
        raise UserError(f"source={config.source} has nothing to import. {' '.join(imported.notes)}".strip())
    counts = f"{len(imported.outcomes):,} outcomes and {len(imported.scores):,} scores of whole tasks"
    if config.dry_run:
        return print(f"Would import {counts}.")
    new = store_imported(imported, absolute_entries(config.source), run)
    if any(key.startswith("report.") for key in given):
        run.update_record({"report": asdict(config.report)})
    say(
        f"Read {counts}."
        + f" {len(imported.outcomes) - new:,} outcomes were already there." * (new < len(imported.outcomes))
    )
    del imported
    return report.main(config, given)
