"""What an import changes in a run: which of its rows are new, and which stored rows give way to them.

Sources add up. An outcome is identified by task, step, problem and sample, a score by task and step, and of two with
one identity the later import counts. Whatever a source brought earlier and no longer has, leaves.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from tf_train.errors import UserError
from tf_train.importers.imported_results import ImportedResults
from tf_train.results.schema import IDENTITY, IMPORTED, SCHEMA, SCORES
from tf_train.results.store import OutcomeStore, load_scores
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import ImportState

_COMPARED = [*IDENTITY, "correct", "grader", "judge", "protocol", "answer", "phase"]
_SCORE_VALUES = [name for name in SCORES.names if name != "source"]
_UNNAMED_PHASES = ("base", "train")  # what a stored outcome has where its source names none


@dataclass(frozen=True)
class OutcomeChange:
    digests: dict[str, str]  # of each step and task in the source
    new: np.ndarray  # whether each row of the source is to be written
    # A row for each stored outcome, in the order of the files. Beside its own columns it has its `file`, the `source`
    # that brought it, and whether it is `replaced` (perhaps `with_another_grade`) or `dropped`.
    stored: pd.DataFrame

    @property
    def leaving(self) -> pd.Series:
        return self.stored["replaced"] | self.stored["dropped"]


@dataclass(frozen=True)
class ScoreChange:
    scores: pd.DataFrame  # all that the run is to hold
    new: int
    replaced: pd.DataFrame
    dropped: int

    @property
    def is_empty(self) -> bool:
        return not (self.new or self.dropped)


def plan_import(imported: ImportedResults, source: str, run: RunFolder) -> tuple[OutcomeChange, ScoreChange]:
    outcomes = _outcome_change(imported.outcomes, source, OutcomeStore(run), run.state.imported or ImportState())
    _check_one_protocol(imported.outcomes, staying := outcomes.stored[~outcomes.leaving])
    scores = _score_change(imported.scores, source, load_scores(run))
    _check_one_phase([imported.outcomes, scores.scores, staying[~staying["phase"].isin(_UNNAMED_PHASES)]])
    return outcomes, scores


def _outcome_change(table: pd.DataFrame, source: str, store: OutcomeStore, state: ImportState) -> OutcomeChange:
    """A row is already there only if it is on the disk. It then stays, with any grade that it was given since."""
    digests, stored = _digests(table), _stored_rows(store, state)
    # For each stored row, the place of the source's row with its identity, or -1.
    place = _keys(table).get_indexer(_keys(stored)) if len(table) and len(stored) else np.full(len(stored), -1)
    shared, new, differs = place >= 0, np.ones(len(table), bool), np.zeros(len(stored), bool)
    if shared.any():
        ours, theirs = stored[shared], table.filter(["correct", "grader"]).iloc[place[shared]]
        grades = [each["correct"].astype(float).fillna(-1).to_numpy() for each in (ours, theirs)]
        differs[shared] = grades[0] != grades[1]
        regraded = ours["judge"].fillna(IMPORTED) != IMPORTED
        regraded |= ours["grader"].to_numpy() != (theirs["grader"].to_numpy() if "grader" in theirs else IMPORTED)
        same_content = ours["digest"].to_numpy() == ours["part"].map(digests).to_numpy()
        new[place[shared][same_content & (regraded.to_numpy() | ~differs[shared])]] = False
    replaced = shared & np.append(new, False)[place]
    dropped = ~shared & (stored["source"] == source).to_numpy()
    if dropped.any():  # and so are their twins in a copied file
        dropped = _keys(stored).isin(_keys(stored[dropped]))
    stored = stored.assign(replaced=replaced, with_another_grade=replaced & differs, dropped=dropped)
    return OutcomeChange(digests, new, stored)


def _score_change(scores: pd.DataFrame, source: str, stored: pd.DataFrame) -> ScoreChange:
    ours = {(row["task"], row["step"]): row for row in stored.to_dict("records")}
    theirs = {(row["task"], row["step"]): row | {"source": source} for row in scores.to_dict("records")}
    new = {key: row for key, row in theirs.items() if key not in ours or _values(ours[key]) != _values(row)}
    staying = {key: row for key, row in ours.items() if key in theirs or row["source"] != source}
    merged = pd.DataFrame((staying | new).values(), columns=SCORES.names)
    if new:
        _check_one_metric(merged[merged["task"].isin({task for task, _ in new})])
    replaced = pd.DataFrame([ours[key] for key in new if key in ours], columns=merged.columns)
    return ScoreChange(merged, len(new), replaced, len(ours) - len(staying))


def _values(score: dict) -> list[object]:
    return [None if pd.isna(score.get(name)) else score[name] for name in _SCORE_VALUES]


def _keys(table: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(table[IDENTITY].astype({"task": str, "problem_id": str}))


def _digests(table: pd.DataFrame) -> dict[str, str]:
    if table.empty:
        return {}
    lists = [name for name in table if pa.types.is_list(SCHEMA.field(name).type)]
    hashes = pd.util.hash_pandas_object(table.drop(columns=lists), index=False).to_numpy()
    return {
        f"{step} {task}": hashlib.sha256(np.sort(hashes[rows]).tobytes()).hexdigest()[:16]
        for (task, step), rows in table.groupby(["task", "step"], observed=True).indices.items()
    }


def _stored_rows(store: OutcomeStore, state: ImportState) -> pd.DataFrame:
    files = store.by_file(_COMPARED)
    rows = pa.concat_tables(files.values() or [SCHEMA.empty_table().select(_COMPARED)]).to_pandas()
    rows["file"] = pd.Categorical(list(files)).repeat([len(table) for table in files.values()])
    rows["part"] = rows["step"].astype(str) + " " + rows["task"]
    rows["source"] = rows["file"].map({name: source for source, own in state.files.items() for name in own})
    known = [(source, part, digest) for source, own in state.contents.items() for part, digest in own.items()]
    rows = rows.astype({"source": object, "part": object})
    return rows.merge(pd.DataFrame(known, columns=["source", "part", "digest"], dtype=object), how="left")


def _check_one_protocol(table: pd.DataFrame, staying: pd.DataFrame) -> None:
    pairs = pd.concat([each.filter(["task", "protocol"]).drop_duplicates().astype(object) for each in (table, staying)])
    pairs = pairs.fillna(IMPORTED).drop_duplicates()
    for task in pairs.loc[pairs["task"].duplicated(), "task"]:
        raise UserError(f"{task} would have several protocols, which are never mixed. Import them apart.")


def _check_one_phase(tables: list[pd.DataFrame]) -> None:
    parts = (each.reindex(columns=["step", "phase"]).dropna() for each in tables)
    named = pd.DataFrame([row for part in parts for row in part.drop_duplicates().values], columns=["step", "phase"])
    for step, phases in named.groupby("step")["phase"]:
        if len(names := sorted(set(phases))) > 1:
            raise UserError(
                f"step {step} would be in both phase {names[0]} and phase {names[1]}. Name its phase alike in every "
                "file. If they are of two runs, import each into its own out=."
            )


def _check_one_metric(scores: pd.DataFrame) -> None:
    """A plain table need not say how its scores came about."""
    said = scores.assign(
        protocol=scores["protocol"].mask(scores["protocol"] == IMPORTED),
        metric=scores["metric"].astype("string").str.removesuffix(",none"),
    )
    for name in ("metric", "protocol"):
        kinds = said.dropna(subset=name).drop_duplicates(["task", name])
        for task in kinds.loc[kinds["task"].duplicated(), "task"]:
            one, other = kinds[kinds["task"] == task].iloc[:2].itertuples()
            raise UserError(
                f"{task} has one {name} at step {one.step} of {one.source} and another at step {other.step} of "
                f"{other.source}, and they are never mixed. Import them into separate runs."
            )
