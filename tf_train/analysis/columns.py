"""Any DataFrame of outcomes, in the few compact columns that the analysis reads."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tf_train.analysis.takeover import repeats_itself
from tf_train.errors import UserError
from tf_train.grading.grader import GRADER_VERSION, RULES, canonical
from tf_train.grading.rules.kinds import Kind, kind_of
from tf_train.prompting.responses import after_thought
from tf_train.results.compact import LABELS, choice_margins, failure_causes
from tf_train.results.schema import IDENTITY
from tf_train.results.store import OutcomeStore
from tf_train.tasks.abilities.rules import GRADER_PREFIX
from tf_train.terminal import warn

_NUMBERS = ("rule_correct", "judge_correct", "cut_off", "prompt_truncated", "response_tokens", "margin", "options")
_OPENINGS = {Kind.JSON: re.compile(r"[{\[]|```"), Kind.SQL: re.compile(r"\b(SELECT|INSERT|UPDATE|WITH)\b|```")}


def analysis_columns(outcomes: pd.DataFrame) -> pd.DataFrame:
    if missing := [name for name in ("step", "problem_id", "correct") if name not in outcomes]:
        raise UserError(f"outcomes need the columns step, problem_id and correct. These lack {', '.join(missing)}.")
    outcomes = outcomes.reset_index(drop=True)
    table = pd.DataFrame({name: _label(outcomes, name) for name in LABELS}, copy=False)
    for name in ("correct", "reward", *_NUMBERS):
        table[name] = _number(outcomes, name, np.float64 if name == "reward" else np.float32)
    table["score"] = _partial_credit(outcomes)
    steps, samples = _number(outcomes, "step", np.float64), _number(outcomes, "sample", np.float64)
    if not ((steps >= 0) & (steps % 1 == 0)).all() or table["problem_id"].isna().any():
        raise UserError("every outcome needs a problem_id, and a step that is a whole number, 0 or more.")
    if not (table["correct"].isin([0, 1]) | table["correct"].isna()).all():
        raise UserError("the column correct must hold true and false, or 1 and 0: one row for each sample.")
    table["step"], table["sample"] = steps.astype(np.int64), np.nan_to_num(samples).astype(np.int32)
    if table["task"].isna().any():
        table["task"] = table["task"].astype(object).fillna("task").astype("category")
    if "choice_log_probs" in outcomes and outcomes["choice_log_probs"].notna().any():
        named = [name for name in ("choice_log_probs", "choices", "reference", "grader") if name in outcomes]
        table["margin"], table["options"] = choice_margins(pa.Table.from_pandas(outcomes[named]))
    grader = table["grader"]
    # Answers vote as today's rules spell them, whichever version graded them.
    versions = {name for name in grader.cat.categories if re.fullmatch(rf"{RULES}\d+", str(name))}
    if "written_answer" not in outcomes or versions - {GRADER_VERSION}:
        table["written_answer"] = table["written_answer" if "written_answer" in outcomes else "answer"]
        table["answer"] = _canonical(table["written_answer"])
    if "failure" not in outcomes and "answer" in outcomes:
        table["failure"] = failure_causes(table)
    table["judged"] = table["judge"].notna()
    table["unfinished"] = (table["cut_off"] == 1) & (table["correct"] == 0)
    # The rules of abilities say where more tokens may help.
    table["unfinished"] &= ~starting_with(grader, GRADER_PREFIX) | (table["failure"] == "cut_off")
    if "past_help" in outcomes:
        table["unfinished"] &= ~outcomes["past_help"]
    elif "response" in outcomes and table["unfinished"].any():
        table["unfinished"] &= ~_past_help(outcomes, outcomes[table["unfinished"]])
    rejected = starting_with(grader, RULES) & (table["rule_correct"] == 0) & table["written_answer"].notna()
    table["unjudged"] = rejected & ~table["judged"]
    return table[table["correct"].notna()] if table["correct"].isna().any() else table


def starting_with(labels: pd.Series, *prefixes: str) -> pd.Series:
    return labels.isin([name for name in labels.cat.categories if str(name).startswith(prefixes)])


def _partial_credit(outcomes: pd.DataFrame) -> np.ndarray:
    """Only in a run's own outcomes, which name their grader. Another table's `score` may be a reward."""
    if "score" in outcomes and pd.api.types.is_numeric_dtype(outcomes["score"]):
        scores = _number(outcomes, "score", np.float64)
        if ((scores > 0) & (scores < 1)).any() and not ((scores < 0) | (scores > 1)).any():
            if "grader" in outcomes:
                return scores
            warn("the column score is not used. For partial credit, keep the column grader beside it.")
    return np.full(len(outcomes), np.nan, np.float32)


def _label(outcomes: pd.DataFrame, name: str) -> pd.Series:
    if name not in outcomes:
        return pd.Series(pd.Categorical.from_codes(np.full(len(outcomes), -1, np.int8), pd.Index([], dtype=str)))
    labels = outcomes[name].astype("category")
    return labels.cat.remove_categories([""]) if "" in labels.cat.categories else labels


def _number(outcomes: pd.DataFrame, name: str, kind: type) -> np.ndarray:
    if name not in outcomes:
        return np.full(len(outcomes), np.nan, kind)
    try:
        return outcomes[name].to_numpy(kind, na_value=np.nan)
    except (TypeError, ValueError):
        raise UserError(f"the column {name} holds text, and must hold numbers or truth values.") from None


def _canonical(answers: pd.Series) -> pd.Categorical:
    codes, forms = pd.factorize(np.array([canonical(str(each)) for each in answers.cat.categories], object))
    return pd.Categorical.from_codes(np.append(codes, -1)[answers.cat.codes], pd.Index(forms, dtype=str))


def _past_help(outcomes: pd.DataFrame, cut_off: pd.DataFrame) -> np.ndarray:
    """Where more tokens would not help, by the first of the `cut_off` responses to each outcome's problem and step."""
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
        found[is_cut] |= _past_help(cut, rows.sort_values("sample"))
    return found
