"""From `source=` to the importer that reads it. A new importer is one module, and an entry here."""

import glob
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

from tf_train.config.stages import ImportConfig
from tf_train.errors import UserError
from tf_train.importers import inspect_logs, lighteval, lm_eval, table, temporal_forgetting, verl_dumps
from tf_train.importers.answers import with_answers
from tf_train.importers.imported_results import ImportedResults, UnknownLayout
from tf_train.importers.tool_files import files_in


class Importer(Protocol):
    LAYOUT: str  # what it reads, for messages

    def recognises(self, path: Path) -> bool: ...

    def read(self, sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
        """Each source has its step, or None where its names or its content must give that."""


# The first that recognises all the sources reads them.
IMPORTERS: tuple[Importer, ...] = (temporal_forgetting, lm_eval, lighteval, inspect_logs, verl_dumps, table)


def read_source(config: ImportConfig) -> ImportedResults:
    sources = _sources(config.source)
    for name in config.source_columns.keys() - table.COLUMNS:
        ours = ", ".join(table.COLUMNS)
        raise UserError(f"source_columns.{name}: the key is our name, one of {ours}. The value is yours.")
    try:
        importer = _importer(sources, names_columns=bool(config.source_columns))
        if config.source_threshold is not None and importer is not verl_dumps:
            raise UserError("source_threshold is for VERL's files, and this source is not read as one. Leave it out.")
        imported = importer.read(sources, config)
    except UnknownLayout as error:
        raise UserError(f"{error} Known layouts: {'; '.join(each.LAYOUT for each in IMPORTERS)}.") from None
    if importer is not temporal_forgetting:  # whose folders hold lm-eval's files too
        imported.notes += _passed_over(importer, [path for path in sources if path.is_dir()])
    imported.outcomes = with_answers(imported.outcomes)
    return imported


def _importer(sources: Collection[Path], names_columns: bool) -> Importer:
    if names_columns and all(path.suffix != ".json" and table.recognises(path) for path in sources):
        return table
    for importer in IMPORTERS:
        # `table` takes any file, also one that is another importer's.
        if (importer is not table or len(sources) == 1) and all(map(importer.recognises, sources)):
            return importer
    found = {path: next((each for each in IMPORTERS if each.recognises(path)), None) for path in sources}
    for path in (path for path, importer in found.items() if importer is None):
        if not path.is_dir():
            raise UserError(f"source={path} is one of lm-eval's sample files. Name its folder, with the results file.")
        example = next((f", such as {each.name}" for each in files_in(path, "*.json*")), "")
        raise UnknownLayout(f"source={path} holds only files of unknown layout{example}. Name a table's file itself.")
    by_layout = {importer.LAYOUT: path for path, importer in found.items() if importer}
    if len(by_layout) == 1:
        return table
    listed = " and ".join(f"{path} ({layout})" for layout, path in by_layout.items())
    raise UserError(f"{listed} differ in layout. Import one after the other into the same out=, where they add up.")


def _passed_over(importer: Importer, folders: list[Path]) -> list[str]:
    return [
        f"{folder} also holds {other.LAYOUT}, which this import did not read. Import their own folder or files."
        for other in IMPORTERS[IMPORTERS.index(importer) + 1 :]
        for folder in folders
        if other.recognises(folder)
    ]


def _sources(given: object) -> dict[Path, int | None]:
    listed = given if isinstance(given, list) else [given]
    pairs = list(given.items()) if isinstance(given, dict) else [(None, each) for each in listed]
    if not pairs or not all(step is None or (type(step) is int and step >= 0) for step, _ in pairs):
        raise UserError("source= takes a file or folder, a list of them, or one for each step: '{0:a,100:b}'.")
    return {path: step for step, each in pairs for path in _matches(Path(str(each)).expanduser())}


def _matches(path: Path) -> list[Path]:
    """A name that does not exist may be a pattern with *."""
    if path.exists():
        return [path]
    pattern = "*".join(map(glob.escape, str(path.relative_to(path.anchor)).split("*")))
    if "**" not in pattern and (found := sorted(Path(path.anchor).glob(pattern))):
        return found
    raise UserError(f"source={path}: no such file or folder.")
