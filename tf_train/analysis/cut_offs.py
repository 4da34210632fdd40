"""Which wrong, cut-off responses would not have come right with more tokens. Only the others cast doubt on a change."""

import re

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from tf_train.analysis.takeover import repeats_itself
from tf_train.grading.rules.kinds import Kind, kind_of
from tf_train.prompting.responses import after_thought
from tf_train.results.schema import IDENTITY
from tf_train.results.store import OutcomeStore

_OPENINGS = {Kind.JSON: re.compile(r"[{\[]|```"), Kind.SQL: re.compile(r"\b(SELECT|INSERT|UPDATE|WITH)\b|```")}


def past_help(outcomes: pd.DataFrame, cut_off: pd.DataFrame) -> np.ndarray:
    """For each outcome, by the first of the `cut_off` responses to its problem at its step."""
    key = [name for name in ("task", "step", "problem_id") if name in outcomes]
    first = cut_off.dropna(subset="response").drop_duplicates(key)
    references = first["reference"].fillna("") if "reference" in first else [""] * len(first)
    hopeless = first.loc[list(map(_is_past_help, map(str, first["response"]), map(str, references))), key]
    return pd.MultiIndex.from_frame(outcomes[key]).isin(pd.MultiIndex.from_frame(hopeless))


def _is_past_help(response: str, reference: str) -> bool:
    """It repeats itself, or it is no thought and has not begun the JSON or the query that is wanted."""
    opening, said = _OPENINGS.get(kind_of(reference)), after_thought(response)
    return repeats_itself(response) or bool(opening and said is not None and not opening.search(said))


def stored_past_help(outcomes: pd.DataFrame, store: OutcomeStore) -> np.ndarray:
    """For outcomes that were loaded without their texts, which may fill gigabytes."""
    found = np.zeros(len(outcomes), bool)
    cut = outcomes.loc[is_cut := (outcomes["cut_off"] == 1).to_numpy(), IDENTITY[:3]]
    for table in store.tables([*IDENTITY, "response", "reference", "correct", "cut_off"]) if len(cut) else ():
        rows = table.filter(pc.field("cut_off") & ~pc.field("correct")).to_pandas()
        found[is_cut] |= past_help(cut, rows.sort_values("sample"))
    return found
