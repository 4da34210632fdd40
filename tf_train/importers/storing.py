"""Put what was found into a run. A task's step that is already there, unchanged, stays with any grades given since."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tf_train import atomic
from tf_train.errors import UserError
from tf_train.grading.grader import canonical
from tf_train.importers.imported_results import ImportedResults
from tf_train.results.compact import failure_causes
from tf_train.results.schema import IMPORTED, SCHEMA
from tf_train.results.store import OutcomeStore, load_scores
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import ImportState

_ROWS_A_FILE = 200_000


def check_importable(run: RunFolder) -> None:
    state = run.state
    if state.training.trained or state.evaluation.evaluated or state.base:
        raise UserError(f"{run.path} holds a run of tf-train's own, and a run is one lineage. Choose another out=.")


def store_imported(imported: ImportedResults, source: Any, run: RunFolder) -> int:
    """Returns how many outcomes are new."""
    table, store = imported.outcomes, OutcomeStore(run)
    places = table.groupby(["task", "step"], observed=True).indices if len(table) else {}
    hashed = pd.util.hash_pandas_object(table.drop(columns=_lists(table)), index=False).to_numpy() if places else []
    contents = {f"{step} {task}": _digest(np.take(hashed, rows)) for (task, step), rows in places.items()}
    with run.working("eval"):
        store.upgrade()
        earlier, origin = run.state.imported or ImportState(), str(source)
        run.save_import(earlier)  # so that the folder is a run before it has outcomes
        parts, scores = earlier.contents, load_scores(run)
        known = {key: digest for own in parts.values() for key, digest in own.items()}
        new = {(task, int(step)) for task, step in places if known.get(f"{step} {task}") != contents[f"{step} {task}"]}
        gone = {
            (key.partition(" ")[2], int(key.partition(" ")[0]))
            for key in parts.get(origin, {}).keys() - contents.keys()
        }
        stored, stale = store.distinct(["task", "step", "protocol"]), new | gone
        _check_one_protocol(table, {(task, protocol) for task, step, protocol in stored if (task, step) not in stale})
        if stale & {each[:2] for each in stored}:
            store.keep_only(["task", "step"], lambda row: (row["task"], row["step"]) not in stale)
        if new and "answer" in table:
            table = table.assign(
                written_answer=table["answer"], answer=_voting_answers(table), failure=failure_causes(table)
            )
        for step in sorted({step for _, step in new}):
            rows = np.concatenate([places[key] for key in sorted(new) if key[1] == step])
            for some in np.array_split(rows, -(-len(rows) // _ROWS_A_FILE)):
                store.append_table(_in_full(table.iloc[some]))
        if len(imported.scores) or len(scores):
            scores = pd.concat(
                [scores[scores["source"] != origin] if len(scores) else scores, imported.scores.assign(source=origin)]
            )
            with atomic.replacing(run.scores) as scratch:
                scores.drop_duplicates(["task", "step"], keep="last").to_parquet(scratch, index=False)
        parts = {name: {k: v for k, v in own.items() if k not in contents} for name, own in parts.items()}
        parts[origin] = contents
        notes, groups = earlier.notes | {origin: imported.notes}, earlier.groups | imported.groups
        run.save_import(ImportState(parts, notes, groups))
    return sum(len(places[key]) for key in new)


def _digest(row_hashes: np.ndarray) -> str:
    return hashlib.sha256(np.sort(row_hashes).tobytes()).hexdigest()[:16]


def _lists(table: pd.DataFrame) -> list[str]:
    return [name for name in table if pa.types.is_list(SCHEMA.field(name).type)]


def _check_one_protocol(table: pd.DataFrame, stored: set[tuple[str, str]]) -> None:
    own = table.filter(["task", "protocol"]).drop_duplicates().astype(object)
    pairs = stored | {(row["task"], row.get("protocol") or IMPORTED) for row in own.fillna("").to_dict("records")}
    if (twice := (tasks := pd.Series([task for task, _ in pairs], dtype=object)).duplicated()).any():
        raise UserError(
            f"{tasks[twice].iloc[0]} would have several protocols, which are never mixed. Import them apart."
        )


def _voting_answers(table: pd.DataFrame) -> pd.Series:
    """Each answer as the first equivalent one was spelt, so that they vote together."""
    answers, first = table["answer"].astype("category"), dict[str, str]()
    spelling = {
        each: first.setdefault(canonical(each), each)
        for each in sorted(answers.cat.categories, key=lambda a: (len(a), a))
    }
    codes, spellings = pd.factorize(pd.Series([spelling[each] for each in answers.cat.categories], dtype=object))
    return pd.Series(pd.Categorical.from_codes(np.append(codes, -1)[answers.cat.codes], spellings), table.index)


def _in_full(rows: pd.DataFrame) -> pa.Table:
    base = rows["step"].iloc[0] == 0
    defaults = {"protocol": IMPORTED, "grader": IMPORTED, "phase": "base" if base else "train"}
    columns = {
        name: rows[name].astype(object).fillna(value) if name in rows else value for name, value in defaults.items()
    }
    columns["kind"] = "base" if base else "trained"
    if "reward" in rows and "reward_source" not in rows:
        columns["reward_source"] = rows["reward"].notna().map({True: IMPORTED, False: None})
    rows = rows.assign(**columns)
    return pa.table([_column(rows, field) for field in SCHEMA], SCHEMA)


def _column(rows: pd.DataFrame, field: pa.Field) -> pa.Array:
    if field.name not in rows or rows[field.name].isna().all():
        return pa.nulls(len(rows), field.type)
    values = rows[field.name]
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.cat.remove_unused_categories()
    return pa.array(values, from_pandas=True).cast(field.type)
