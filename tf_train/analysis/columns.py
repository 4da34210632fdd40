"""Any DataFrame of outcomes, in the few compact columns that the analysis reads."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from tf_train.analysis.cut_offs import past_help
from tf_train.errors import UserError
from tf_train.grading.grader import GRADER_VERSION, RULES, canonical
from tf_train.results.compact import choice_margins, failure_causes
from tf_train.tasks.abilities.rules import GRADER_PREFIX
from tf_train.terminal import warn

_LABELS = (
    *("task", "problem_id", "problem_content", "phase", "kind", "protocol", "answer", "written_answer"),
    *("failure", "grader", "judge", "reward_source"),
)
_NUMBERS = ("rule_correct", "judge_correct", "cut_off", "prompt_truncated", "response_tokens", "margin", "options")


def prepared(outcomes: pd.DataFrame) -> pd.DataFrame:
    if missing := [name for name in ("step", "problem_id", "correct") if name not in outcomes]:
        raise UserError(f"outcomes need the columns step, problem_id and correct. These lack {', '.join(missing)}.")
    outcomes = outcomes.reset_index(drop=True)
    table = pd.DataFrame({name: _label(outcomes, name) for name in _LABELS}, copy=False)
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
    by_rules = grader.isin([name for name in grader.cat.categories if str(name).startswith(RULES)])
    table["judged"] = table["judge"].notna()
    table["unfinished"] = (table["cut_off"] == 1) & (table["correct"] == 0)
    of_abilities = grader.isin([name for name in grader.cat.categories if str(name).startswith(GRADER_PREFIX)])
    table["unfinished"] &= ~of_abilities | (table["failure"] == "cut_off")  # their rules say where more tokens may help
    if "past_help" in outcomes:
        table["unfinished"] &= ~outcomes["past_help"]
    elif "response" in outcomes and table["unfinished"].any():
        table["unfinished"] &= ~past_help(outcomes, outcomes[table["unfinished"]])
    table["unjudged"] = by_rules & ~table["judged"] & (table["rule_correct"] == 0) & table["written_answer"].notna()
    return table[table["correct"].notna()] if table["correct"].isna().any() else table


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
