"""From `source=` to the importer that reads it."""

from pathlib import Path

import pandas as pd

from tf_train.config.schema import Config
from tf_train.errors import UserError
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.lm_eval import find_calls, read_calls
from tf_train.importers.table import READERS, read_results
from tf_train.importers.temporal_forgetting import read_study, verdict_files


def read_source(config: Config) -> ImportedResults:
    given = config.source
    pairs = (
        given.items() if isinstance(given, dict) else [(None, e) for e in (given if type(given) is list else [given])]
    )
    if not pairs or not all(type(step) in (int, type(None)) and (step or 0) >= 0 for step, _ in pairs):
        raise UserError("source= takes a file or folder, a list of them, or one for each step: '{0:a,100:b}'.")
    for name in config.source_columns.keys() - READERS.keys():
        raise UserError(f"source_columns.{name}: the key is our name, one of {', '.join(READERS)}. The value is yours.")
    sources = {Path(str(each)).expanduser(): step for step, each in pairs}
    for path in (path for path in sources if not path.exists()):
        raise UserError(f"source={path}: no such file or folder.")
    if all(path.is_dir() and verdict_files(path) for path in sources):
        return read_study(sources, config)
    if all(find_calls(path) for path in sources):
        return read_calls(sources, config)
    for path in (path for path in sources if path.is_dir()):
        raise UserError(f"source={path} holds no results file of lm-eval's. For a table, name the file itself.")
    for path in (path for path in sources if path.name.startswith("samples_")):
        raise UserError(f"source={path} is one of lm-eval's sample files. Name its folder, with the results file.")
    found = [read_results(path, config.source_columns, step) for path, step in sources.items()]
    if len(found) == 1:
        return found[0]
    stems = {path.stem for path in sources}
    unnamed = isinstance(given, dict) and all(set(each.outcomes["task"]) <= stems for each in found)
    outcomes = pd.concat([each.outcomes for each in found], ignore_index=True)
    outcomes = outcomes.assign(task=next(iter(sources)).stem) if unnamed else outcomes
    if (twice := outcomes.duplicated(["task", "step", "problem_id", "sample"])).any():
        row = outcomes.loc[twice.idxmax()]
        raise UserError(f"two of the files have problem {row['problem_id']} of {row['task']} at step {row['step']}.")
    return ImportedResults(outcomes, notes=[note for each in found for note in each.notes])
