"""The terminal summary: what was learned and forgotten, and what to keep in mind when reading it."""

from collections.abc import Collection, Iterator, Sequence

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from tf_train.analysis.forgetting import evenly_spaced
from tf_train.report.tables import Tables
from tf_train.terminal import printable

_MOST_STEPS_SHOWN = 12
_SCORES = {
    "base": "base",
    "final": "final",
    "gained": "learned",
    "lost": "lost",
    "ever_correct": "ever correct",
    "temporal_forgetting": "temporal forgetting",
}
_RATES = {
    "cut_off": "of responses were cut off at eval.max_tokens",
    "no_answer": "of responses had no answer",
    "timed_out": "of answers ran past the grader's time limit and count as wrong",
    "prompt_truncated": "of prompts were too long and lost their start",
}


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def print_comparison(runs: pd.DataFrame) -> None:
    console, scores = _console(), ["base", "final", "gained", "lost"]
    table = _table("Runs side by side", ["task", "run"], ["problems", "last step", *(_SCORES[s] for s in scores)])
    for row in runs.to_dict("records"):
        counts = f"{row['problems']:,}", row["steps"].rpartition(" ")[2] or "0"
        table.add_row(printable(row["task"]), printable(row["run"]), *counts, *(_percent(row[s]) for s in scores))
    console.print()
    console.print(table)
    for (task, model), rows in runs.groupby(["task", "model"], dropna=False):
        if rows["protocol"].nunique() > 1 or rows["problems"].nunique() > 1:
            note = f"note: the runs of {model} differ in their protocol or problems on {task}, so they do not compare."
            console.print(printable(f"{note} `tf-train eval` on this folder scores them alike."), soft_wrap=True)


def print_summary(tables: Tables, saved_steps: Collection[int]) -> None:
    console = _console()
    console.print(_accuracy(tables.accuracy))
    if tables.forgetting["checkpoints"].any():
        console.print(_forgetting(tables.forgetting))
        console.print("learned: wrong at the base model, right at the last checkpoint. lost: the reverse.")
        console.print("temporal forgetting: right at some checkpoint, wrong at the last.")
        if (tables.accuracy["kind"] == "blend").any():
            console.print("Blends are scored above, but are not among these checkpoints.")
        console.print("Chance alone flips some answers, and these scores do not subtract it.")
    for note in _notes(tables, saved_steps):
        console.print(printable(f"note: {note}"), soft_wrap=True)


def _table(title: str, left: Sequence[str], right: Sequence[str]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in [*left, *right]:
        table.add_column(name, justify="left" if name in left else "right", overflow="fold")
    return table


def _percent(share: float) -> str:
    return "-" if pd.isna(share) else f"{share:.1%}"


def _accuracy(accuracy: pd.DataFrame) -> Table:
    table = _table("Accuracy", ["task", "phase"], ["step", "accuracy", "95% interval"])
    for task, rows in accuracy.groupby("task"):
        steps = rows["step"].tolist()
        phase_ends = rows.groupby("phase")["step"].max()
        for row in rows[
            rows["step"].isin([steps[0], *phase_ends, *evenly_spaced(steps, _MOST_STEPS_SHOWN)])
        ].itertuples():
            interval = f"{_percent(row.low)} to {_percent(row.high)}"
            name = printable(str(task)) if row.step == steps[0] else ""
            table.add_row(name, printable(row.phase), str(row.step), _percent(row.accuracy), interval)
    return table


def _forgetting(forgetting: pd.DataFrame) -> Table:
    table = _table("Learned and forgotten", ["task"], ["problems", "checkpoints", *_SCORES.values()])
    for row in forgetting.to_dict("records"):
        counts = f"{row['problems']:,}", str(row["checkpoints"])
        table.add_row(printable(row["task"]), *counts, *(_percent(row[score]) for score in _SCORES))
    return table


def _notes(tables: Tables, saved_steps: Collection[int]) -> Iterator[str]:
    for task, rows in tables.accuracy.groupby("task"):
        if unscored := sorted(set(saved_steps) - set(rows["step"])):
            yield (
                f"{task} is not scored at {len(unscored)} of the steps (first: {unscored[0]}), "
                f"and its last checkpoint here is step {rows['step'].max()}. "
                "`tf-train eval` scores those that exist."
            )
        if left_out := tables.left_out[str(task)]:
            yield f"{task}: {left_out:,} problems are left out, because some step has no outcome for them."
        for rate, meaning in _RATES.items():
            low, high = _percent(rows[rate].min()), _percent(rows[rate].max())
            if rows[rate].any():
                yield f"{task}: {low if low == high else f'{low} to {high}'} {meaning} (by step in accuracy.csv)."
