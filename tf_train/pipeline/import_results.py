"""`import`: read another tool's results into a run, then write the report."""

from tf_train.checkpoints.locations import absolute_entries
from tf_train.config.checks import require
from tf_train.config.compose import Request
from tf_train.config.stages import ImportConfig
from tf_train.errors import UserError
from tf_train.importers.source import read_source
from tf_train.importers.storing import check_importable, preview_import, store_imported
from tf_train.pipeline.commands import ShowReport
from tf_train.pipeline.report import publish
from tf_train.pipeline.settings.settle import settle_report
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import printable, say, warn


def main(request: Request, show: ShowReport) -> None:
    config = request.config
    run = RunFolder(require(config.out, "out", "runs/imported"))
    require(config.source, "source", "results.csv")
    check_importable(run)
    settings, compared = settle_report(request, run)
    imported, source = read_source(ImportConfig.of(config)), str(absolute_entries(config.source))
    if imported.outcomes.empty and imported.scores.empty:
        raise UserError(f"source={config.source} has nothing to import. {' '.join(imported.notes)}".strip())
    counts = f"{len(imported.outcomes):,} outcomes and {len(imported.scores):,} scores of whole tasks"
    if config.dry_run:
        print(f"Would import {counts}.")
        for line in (*preview_import(imported, source, run).losses, *imported.notes):
            print(f"  {printable(line)}")
        return
    summary = store_imported(imported, source, run)
    known = f" {summary.already_there:,} outcomes were already there." if summary.already_there else ""
    say(f"Read {counts}.{known}")
    for loss in summary.losses:
        warn(loss)
    del imported  # the report needs the memory
    publish(run, settings, compared, show)
