"""From `source=` to the importer that reads it. A new importer is a module with two functions, and an entry here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from tf_train.config.stages import ImportConfig
from tf_train.errors import UserError
from tf_train.importers import lm_eval, table, temporal_forgetting
from tf_train.importers.imported_results import ImportedResults


class Importer(Protocol):
    def recognises(self, path: Path) -> bool: ...

    def read(self, sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
        """Each source has its step, or None where its names or its content must give that."""


# The first that recognises all the sources reads them.
IMPORTERS: tuple[Importer, ...] = (temporal_forgetting, lm_eval, table)


def read_source(config: ImportConfig) -> ImportedResults:
    sources = _sources(config.source)
    for name in config.source_columns.keys() - table.READERS.keys():
        ours = ", ".join(table.READERS)
        raise UserError(f"source_columns.{name}: the key is our name, one of {ours}. The value is yours.")
    for importer in IMPORTERS:
        if all(map(importer.recognises, sources)):
            return importer.read(sources, config)
    path = next(path for path in sources if not table.recognises(path))
    if path.is_dir():
        raise UserError(f"source={path} holds no results file of lm-eval's. For a table, name the file itself.")
    raise UserError(f"source={path} is one of lm-eval's sample files. Name its folder, with the results file.")


def _sources(given: object) -> dict[Path, int | None]:
    listed = given if isinstance(given, list) else [given]
    pairs = list(given.items()) if isinstance(given, dict) else [(None, each) for each in listed]
    if not pairs or not all(step is None or (type(step) is int and step >= 0) for step, _ in pairs):
        raise UserError("source= takes a file or folder, a list of them, or one for each step: '{0:a,100:b}'.")
    sources = {Path(str(each)).expanduser(): step for step, each in pairs}
    for path in sources:
        if not path.exists():
            raise UserError(f"source={path}: no such file or folder.")
    return sources
