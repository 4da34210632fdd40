"""`import`: read another tool's results into a run, then write the report."""

from tf_train.checkpoints.locations import absolute_entries
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.stages import ImportConfig
from tf_train.errors import UserError
from tf_train.importers.source import read_source
from tf_train.importers.storing import check_importable, store_imported
from tf_train.pipeline import report
from tf_train.pipeline.commands import ShowReport
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import say


def main(request: Request, show: ShowReport) -> None:
    config = request.config
    run = RunFolder(require(config.out, "out", "runs/imported"))
    require(config.source, "source", "results.csv")
    check_importable(run)
    imported = read_source(ImportConfig.of(config))
    if imported.outcomes.empty and imported.scores.empty:
        raise UserError(f"source={config.source} has nothing to import. {' '.join(imported.notes)}".strip())
    counts = f"{len(imported.outcomes):,} outcomes and {len(imported.scores):,} scores of whole tasks"
    if config.dry_run:
        return print(f"Would import {counts}.")
    known = len(imported.outcomes) - store_imported(imported, absolute_entries(config.source), run)
    say(f"Read {counts}. {known:,} outcomes were already there." if known else f"Read {counts}.")
    del imported  # the report needs the memory
    return report.main(request, show)
