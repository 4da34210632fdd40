"""`run study=demo`, on data that it makes itself."""

import tempfile
from dataclasses import replace
from pathlib import Path

from tf_train.commands import run
from tf_train.config.checks import require
from tf_train.config.schema import Config
from tf_train.run_folder import RunFolder
from tf_train.tasks.demo_data import write_demo_data
from tf_train.terminal import say


def main(config: Config, given: set[str]) -> None:
    folder = RunFolder(require(config.out, "out", "runs/demo"))
    folder.record()  # refuses a folder that is someone else's
    say(str(config.description))
    if not config.dry_run:
        write_demo_data(folder.path / "data")
        return run.main(config, given)
    with tempfile.TemporaryDirectory() as scratch:  # a dry run leaves nothing behind
        write_demo_data(Path(scratch, "data"))

        def moved(source: str) -> str:
            return source.replace(f"{config.out}/data/", f"{scratch}/data/") if isinstance(source, str) else source

        phases = {name: replace(phase, data=moved(phase.data)) for name, phase in config.phases.items()}
        return run.main(replace(config, tasks=list(map(moved, config.tasks)), phases=phases), given)
