"""Outcomes for analysis: no response's text, and a few bytes for each value."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tf_train.data.columns import label
from tf_train.results.schema import SCHEMA
from tf_train.results.store import OutcomeStore

CAUSES = ("wrong", "no_answer", "cut_off", "timed_out")

LABELS = [
    *("task", "problem_id", "problem_content", "phase", "kind", "protocol", "answer", "written_answer"),
    *("failure", "grader", "judge", "reward_source"),
]
_NUMBERS = ["step", "sample", "reward", "score"]
_FLAGS = ["correct", "rule_correct", "judge_correct", "cut_off", "prompt_truncated", "response_tokens"]
_FOR_MARGINS = ["choice_log_probs", "choices", "reference"]
_OPTION_LABELS = pa.array([label(index) for index in range(1000)])


def load_compact(store: OutcomeStore) -> pd.DataFrame:
    tables = store.tables([*_NUMBERS, *LABELS, *_FLAGS, *_FOR_MARGINS])
    parts = list(map(_compact, tables)) or [_compact(SCHEMA.empty_table())]
    return store.each_once(pa.concat_tables(parts).to_pandas(self_destruct=True, split_blocks=True))


def _compact(table: pa.Table) -> pa.Table:
    columns = {name: table[name] for name in _NUMBERS}
    columns |= {name: table[name].combine_chunks().dictionary_encode() for name in LABELS}
    columns |= {name: table[name].cast(pa.float32()) for name in _FLAGS}
    return pa.table(columns | dict(zip(("margin", "options"), choice_margins(table), strict=True)))


def choice_margins(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The right option's lead over the best other one, as the grader compares them, and the number of options."""
    lists = table["choice_log_probs"].combine_chunks()
    counts = pc.list_value_length(lists).fill_null(0).to_numpy()
    margins, options = np.full(len(table), np.nan, np.float32), np.where(counts, counts, np.nan).astype(np.float32)
    if not counts.any() or not {"choices", "reference", "grader"} <= set(table.column_names):
        return margins, options
    scores, owner = lists.flatten().to_numpy(zero_copy_only=False), np.repeat(np.arange(len(table)), counts)
    lengths = pc.utf8_length(table["choices"].combine_chunks().flatten().cast(pa.string())).to_numpy(False)
    if len(lengths) == len(scores):
        normed = pc.match_substring(table["grader"].cast(pa.string()), "acc_norm").fill_null(False).to_numpy()
        scores = np.where(normed[owner], scores / np.maximum(lengths, 1), scores)
    gold = pc.index_in(table["reference"].cast(pa.string()), _OPTION_LABELS).fill_null(-1).to_numpy()
    starts, known = np.cumsum(counts) - counts, (gold >= 0) & (gold < counts)
    others, best = scores.copy(), np.zeros(len(table))
    others[(starts + gold)[known]] = -np.inf
    best[counts > 0] = np.maximum.reduceat(others, starts[counts > 0])
    margins[known] = scores[(starts + gold)[known]] - best[known]
    return margins, options


def failure_causes(table: pd.DataFrame) -> pd.Categorical:
    """From `answer` and `cut_off`. Unknown at a step whose answers were not recorded, as opposed to not given."""
    answered, right = table["answer"].notna(), table["correct"] == 1
    steps = [table["task"], table["step"]]
    recorded = answered.groupby(steps, observed=True).transform("any")
    task_has_answers = answered.groupby(table["task"], observed=True).transform("any")
    none_given = task_has_answers & ~right.groupby(steps, observed=True).transform("any")
    cut_off = table["cut_off"] == 1 if "cut_off" in table else np.zeros(len(table), bool)
    unknown = (table["correct"] != 0) | ~(recorded | none_given)
    return pd.Categorical.from_codes(np.select([unknown, cut_off, ~answered], [-1, 2, 1], 0).astype(np.int8), CAUSES)
