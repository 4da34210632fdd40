"""The problems that the page can show, each with a response from when it was solved and one from when it was lost."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid
from tf_train.report.figures.scores import fall, map_order
from tf_train.report.run_analysis import RunAnalysis
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.tasks.competitions import statement_in

_MOST_PROBLEMS, _MOST_CELLS = 8000, 1_000_000
_QUESTION_BYTES, _RESPONSE_BYTES = 3_500_000, 9_000_000
_LONGEST_QUESTION, _LONGEST_RESPONSE = 2400, 9000
_TEXTS = ["question", "choices", "reference", "response", "written_answer", "failure", "judge_correct", "sample"]


@dataclass(frozen=True)
class Gallery:
    tasks: list[dict[str, Any]]
    left_out: list[str]


def gallery(tables: RunAnalysis) -> Gallery:
    grids, tasks = [grid for grid in tables.grids if not grid.pooled], []
    named = (
        tables.problems[tables.problems["forgotten"]]
        if len(tables.problems)
        else pd.DataFrame(columns=["task", "problem_id"])
    )
    for grid, room in zip(grids, _shares_of_room(grids), strict=True):
        forgotten = set(named.loc[named["task"] == grid.task, "problem_id"])
        interest = fall(grid) + np.ptp(grid.solved, axis=1) / 10 + pd.Index(grid.problems).isin(forgotten)
        order = map_order(grid)
        order = order[np.isin(order, np.argsort(-interest, kind="stable")[:room], kind="table")]
        problems = [_problem(grid, n, grid.problems[n] in forgotten) | {"interest": interest[n]} for n in order]
        steps = grid.steps.tolist()
        tasks.append(
            {
                "name": grid.task,
                "steps": steps,
                "phases": grid.phases,
                "total": len(grid.problems),
                "problems": problems,
            }
        )
    stored_names = {name: part.task for name, part in tables.logged_parts.items()}
    bare = _add_texts(tasks, OutcomeStore(tables.run), stored_names)
    total, shown = (
        sum(each) for each in ([task["total"] for task in tasks], [len(task["problems"]) for task in tasks])
    )
    left_out = [f"{total - shown:,} of {total:,} problems, those that changed least"] * (shown < total)
    left_out += [f"the texts of {bare:,} more problems that changed little"] * bool(bare)
    left_out += [f"all but two responses to a problem, and the middle of any past {_LONGEST_RESPONSE:,} characters"]
    return Gallery(tasks, left_out)


def _shares_of_room(grids: Sequence[Grid]) -> list[int]:
    """Small tasks are shown whole, and the others share what is left."""
    left, rooms = min(_MOST_PROBLEMS, _MOST_CELLS // max((len(grid.steps) for grid in grids), default=1)), {}
    for done, grid in enumerate(sorted(grids, key=lambda grid: len(grid.problems))):
        rooms[grid.task] = min(len(grid.problems), max(1, left // (len(grids) - done)))
        left -= rooms[grid.task]
    return [rooms[grid.task] for grid in grids]


def _problem(grid: Grid, number: int, forgotten: bool) -> dict[str, Any]:
    solved = grid.solved[number, grid.line]
    drops = np.maximum.accumulate(solved) - solved
    later = len(drops) - 1 - int(drops[::-1].argmax())
    earlier = later - int(solved[later::-1].argmax()) if drops.max() else 0
    fell, ever = drops.max() >= 0.5, solved.max() > 0
    stories = {
        "lost": solved.max() - solved[-1] >= 0.5,
        "returned": fell and solved[-1] - solved[later] >= drops.max() / 2,
        "learned": solved[-1] - solved[0] >= 0.5,
        "never": not ever,
        "always": solved.min() == 1,
    }
    # After a fall, a right response and then a wrong one. Otherwise a typical one from each end.
    wanted = (True, False) if drops.max() and solved[-1] - solved[0] < max(0.5, 2 * drops.max()) else None
    places = (earlier, later) if wanted else (0, len(solved) - 1)
    wanted = wanted or (bool(solved[0] >= 0.5), bool(solved[-1] >= 0.5))
    return {
        "id": grid.problems[number],
        "solved": np.rint(100 * grid.solved[number]).astype(int).tolist(),
        "story": next((story for story, applies in stories.items() if applies), "mixed"),
        "forgotten": forgotten,
        "shown": [
            {
                "step": int(grid.steps[place]),
                "correct": right,
                "right": int(grid.right[number, place]),
                "of": int(grid.drawn[number, place]),
            }
            for place, right in dict(zip((grid.line[each] for each in places), wanted, strict=True)).items()
        ],
    }


def _add_texts(tasks: list[dict[str, Any]], store: OutcomeStore, stored_names: dict[str, str]) -> int:
    """The most interesting problems first, while there is room. Returns how many lack some text."""
    ranked = [
        (-each.pop("interest"), n, stored_names.get(task["name"], task["name"]), each)
        for task in tasks
        for n, each in enumerate(task["problems"])
    ]
    problems = [each[2:] for each in sorted(ranked, key=lambda each: each[:2])]
    keys = [(task, each["id"], side["step"], side["correct"]) for task, each in problems for side in each["shown"]]
    found = {key: _clipped(row) for key, row in store.one_each(keys, _TEXTS)}
    room, bare = {"question": _QUESTION_BYTES, "response": _RESPONSE_BYTES}, 0
    for task, problem in problems:
        rows = [found.get((task, problem["id"], side["step"], side["correct"]), {}) for side in problem["shown"]]
        about = {key: rows[0].get(key) for key in ("question", "choices", "reference")}
        sides = [{key: value for key, value in row.items() if key not in about and value is not None} for row in rows]
        sizes = {"question": _size(about), "response": _size(sides)}
        if fits := sizes["question"] <= room["question"]:
            problem |= about
            room["question"] -= sizes["question"]
        if fits and sizes["response"] <= room["response"]:
            problem["shown"] = [side | own for side, own in zip(problem["shown"], sides, strict=True)]
            room["response"] -= sizes["response"]
        else:
            problem["omitted"], bare = True, bare + 1
    return bare


def _size(value: object) -> int:
    """As the page holds it, with the characters that HTML knows spelt out."""
    text = json.dumps(value)
    return len(text) + 5 * sum(map(text.count, "<>&'"))


def _clipped(row: Outcome) -> Outcome:
    limits = {"question": _LONGEST_QUESTION, "response": _LONGEST_RESPONSE, "reference": 500, "written_answer": 300}
    row |= {"question": row["question"] and statement_in(row["question"])}
    row |= {"choices": row["choices"] and [_clip(each, 300) for each in row["choices"][:26]]}
    return row | {key: _clip(row[key], most) for key, most in limits.items() if row[key]}


def _clip(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 3]}\n\n[… {len(text) - most:,} characters are left out …]\n\n{text[-(most - most // 3) :]}"
