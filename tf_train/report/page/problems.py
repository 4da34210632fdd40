"""The problems that the page lists, each with its story and the responses that show it."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import ACCURACY
from tf_train.report.arrangement import fall, map_order
from tf_train.report.page import math_font, model_text
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.tasks.competitions import statement_in

# The name and the meaning of each. A problem has the first that applies.
STORIES = {
    "right-then-wrong": ("right, then wrong", "Its share of right samples ends 50 points or more below its best."),
    "returned": ("fell and returned", "Its share of right samples fell 50 points or more, and half or more came back."),
    "wrong-then-right": ("wrong, then right", "Its share of right samples ends 50 points or more above its start."),
    "always": ("always right", "Every sample of every checkpoint is right."),
    "never": ("never right", "No sample of any checkpoint is right."),
    "sometimes": ("sometimes right", "Some samples are right, and no other label fits."),
}
_MOST_PROBLEMS, _MOST_CELLS = 8000, 1_000_000
_BYTES = 12_900_000 - math_font.MOST_BYTES
_LIST_BYTES, _QUESTION_SHARE = 5_000_000, 0.3
_DRAWN_BYTES, _DRAWN_CHARACTERS = 3_500_000, 1_000_000
_DRAWING_SECONDS = 10  # of the processor. Ordinary text reaches the other two limits long before
_LONGEST = {"question": 2400, "response": 9000, "reference": 500, "written_answer": 300}
_OF_PROBLEM = ["question", "choices", "reference"]
_TEXTS = [*_OF_PROBLEM, "response", "written_answer", "failure", "judge_correct"]

Problem = dict[str, Any]


@dataclass(frozen=True)
class Gallery:
    tasks: list[dict[str, Any]]
    left_out: list[str]
    drawings: str  # a JSON list of HTML, in which a text's `*_drawing` is a place
    font: str
    stories: dict[str, tuple[str, str]] = field(default_factory=STORIES.copy)


def gallery(analysis: RunAnalysis, drawn_elsewhere: Iterable[str] = ()) -> Gallery:
    """Its font also serves the formulas that are `drawn_elsewhere` on the page."""
    grids, most = [grid for grid in analysis.grids if not grid.pooled], _MOST_PROBLEMS
    while True:
        tasks = [_task(analysis, grid, room) for grid, room in zip(grids, _shares_of_room(grids, most), strict=True)]
        if (size := _size(tasks)) <= _LIST_BYTES or most <= len(grids):
            break
        most //= 2
    problems = _with_texts(analysis, tasks)
    drawings = _fill(problems, _BYTES - size)
    total = sum(task["total"] for task in tasks)
    bare, plain = (sum(key in problem for problem, _ in problems) for key in ("omitted", "not_drawn"))
    left_out = [f"{total - len(problems):,} of {total:,} problems, those that changed least"] * (len(problems) < total)
    left_out += [f"the texts of {bare:,} listed problems that changed little"] * bool(bare)
    left_out += [f"the drawing of math and Markdown in {plain:,} problems, which are shown as written"] * bool(plain)
    left_out += [
        f"all but two or three responses to a problem, and the middle of any past {_LONGEST['response']:,} characters"
    ]
    return Gallery(tasks, left_out, _drawings_json(drawings), math_font.math_font([*drawings, *drawn_elsewhere]))


def _shares_of_room(grids: Sequence[Grid], most: int) -> list[int]:
    """Small tasks are shown whole, and the others share what is left."""
    left, rooms = min(most, _MOST_CELLS // max((len(grid.steps) for grid in grids), default=1)), {}
    for done, grid in enumerate(sorted(grids, key=lambda grid: len(grid.problems))):
        rooms[grid.task] = min(len(grid.problems), max(1, left // (len(grids) - done)))
        left -= rooms[grid.task]
    return [rooms[grid.task] for grid in grids]


def _task(analysis: RunAnalysis, grid: Grid, room: int) -> dict[str, Any]:
    tested = analysis.problems
    named = tested.loc[tested["forgotten"] & (tested["task"] == grid.task), "problem_id"] if len(tested) else []
    forgotten, stories = pd.Index(grid.problems).isin(named), _stories(grid)
    cited = [each.problem_id for loss in analysis.losses for each in loss.cause.examples if each.task == grid.task]
    interest = fall(grid) + np.ptp(grid.solved, axis=1) / 10 + forgotten + 2 * pd.Index(grid.problems).isin(cited)
    first_loss = next((each.task for each in analysis.summaries if each.dip and each.measure == ACCURACY), None)
    order = map_order(grid)
    order = order[np.isin(order, np.argsort(-interest, kind="stable")[:room], kind="table")]
    order = order[np.lexsort([stories[order], ~forgotten[order]])]
    blends = [place for place, kind in enumerate(grid.kinds) if kind == "blend"]
    counts = np.bincount(stories, minlength=len(STORIES)).tolist()
    return {
        "name": grid.task,
        "is_first_loss": grid.task == first_loss,
        "columns": [_column(analysis, grid, place) for place in grid.line + blends],
        "total": len(grid.problems),
        "counts": dict(zip(STORIES, counts, strict=True)) | {"forgotten": int(forgotten.sum())},
        "one_sample": bool(grid.drawn.max() == 1),
        "problems": [
            {
                "id": grid.problems[number],
                "solved": _percentages(grid.solved[number, grid.line + blends]),
                "story": list(STORIES)[stories[number]],
                "forgotten": bool(forgotten[number]),
                "shown": _sides(grid, number, list(STORIES)[stories[number]]),
                "interest": float(interest[number]),
            }
            for number in order
        ],
    }


def _column(analysis: RunAnalysis, grid: Grid, place: int) -> dict[str, str]:
    step, phase = int(grid.steps[place]), grid.phases[place]
    if grid.kinds[place] != "blend":
        return {"tick": str(step), "name": f"step {step}", "phase": phase}
    if step in analysis.averages:
        return {"tick": "avg", "name": analysis.step_name(step), "phase": "blends", "blend": phase}
    if (weight := analysis.blend_weights.get(step)) is None:
        return {"tick": "", "name": f"blend stored as {step}", "phase": "blends", "blend": phase}
    return {"tick": f"{weight:g}", "name": f"{phase}, blend weight {weight:g}", "phase": "blend weight", "blend": phase}


def _percentages(shares: np.ndarray) -> list[int]:
    """0 and 100 are never the result of rounding."""
    return np.clip(np.rint(100 * shares), shares > 0, 100 - (shares < 1)).astype(int).tolist()


def _stories(grid: Grid) -> np.ndarray:
    """Each problem's place in STORIES."""
    solved, half = grid.solved[:, grid.line], 0.5 - 1e-9
    drops = np.maximum.accumulate(solved, 1) - solved
    low = np.where(drops == drops.max(1, keepdims=True), solved, 1).min(1)
    first, last = solved[:, 0], solved[:, -1]
    applies = [
        drops[:, -1] >= half,
        (drops.max(1) >= half) & (last - low >= drops.max(1) * half),
        last - first >= half,
        solved.min(1) == 1,
        solved.max(1) == 0,
    ]
    return np.select(applies, range(len(applies)), len(applies))


def _sides(grid: Grid, number: int, story: str) -> list[dict[str, Any]]:
    """The responses that its story names. With none, those around a fall, or else a typical one from each end."""
    solved = grid.solved[number, grid.line]
    drops, last = np.maximum.accumulate(solved) - solved, len(solved) - 1
    low = last if story == "right-then-wrong" else last - int(drops[::-1].argmax())
    if story == "wrong-then-right":
        wanted = {0: False, last: True}
    elif drops.max():
        wanted = {low - int(solved[low::-1].argmax()): True, low: False} | ({last: True} if story == "returned" else {})
    else:
        wanted = {place: bool(solved[place] >= 0.5) for place in (0, last)}
    return [
        {
            "step": int(grid.steps[grid.line[place]]),
            "correct": correct,
            "right": int(grid.right[number, grid.line[place]]),
            "of": int(grid.drawn[number, grid.line[place]]),
        }
        for place, correct in wanted.items()
    ]


def _with_texts(analysis: RunAnalysis, tasks: list[dict[str, Any]]) -> list[tuple[Problem, list[Outcome]]]:
    """Each problem with the outcomes of its sides, the most interesting first. Among equals, tasks take turns."""
    stored_names = {name: part.task for name, part in analysis.logged_parts.items()}
    ranked = [
        (-problem.pop("interest"), n, stored_names.get(task["name"], task["name"]), problem)
        for task in tasks
        for n, problem in enumerate(task["problems"])
    ]
    keyed = [
        (problem, [(task, problem["id"], side["step"], side["correct"]) for side in problem["shown"]])
        for _, _, task, problem in sorted(ranked, key=lambda each: each[:2])
    ]
    rows = OutcomeStore(analysis.run).one_each([key for _, keys in keyed for key in keys], _TEXTS)
    found = {key: _clipped(row) for key, row in rows}
    return [(problem, [found.get(key, {}) for key in keys]) for problem, keys in keyed]


def _clipped(row: Outcome) -> Outcome:
    row |= {"question": row["question"] and statement_in(row["question"])}
    row |= {"choices": row["choices"] and [model_text.clipped(each, 300) for each in row["choices"][:26]]}
    row |= {key: model_text.clipped(row[key], most) for key, most in _LONGEST.items() if row[key]}
    return {key: value for key, value in row.items() if value is not None}


def _fill(problems: Sequence[tuple[Problem, list[Outcome]]], room: int) -> list[str]:
    """Adds texts and their drawings in order, while there is room. Returns the drawings."""
    room -= len(problems) * len(',"not_drawn":true')
    # Questions come first, since the list shows and searches them.
    question_room, with_question, drawings = _QUESTION_SHARE * room, [], _Drawings()
    for problem, rows in problems:
        about = {key: value for key, value in rows[0].items() if key in _OF_PROBLEM}
        if (size := _size(about)) > question_room:
            problem["omitted"] = True
            continue
        problem |= about
        question_room, room = question_room - size, room - size
        with_question.append((problem, rows))
    for problem, rows in with_question:
        sides = [{key: value for key, value in row.items() if key not in _OF_PROBLEM} for row in rows]
        if (size := _size(sides)) > room:
            problem["omitted"] = True
            continue
        for side, own in zip(problem["shown"], sides, strict=True):
            side |= own
        room -= size + drawings.add(problem, room - size)
    return list(drawings.places)


class _Drawings:
    """The HTML of texts, within limits on size and time. A problem is drawn whole or not at all."""

    def __init__(self) -> None:
        self.places: dict[str, int] = {}
        self._bytes, self._characters = _DRAWN_BYTES, _DRAWN_CHARACTERS
        self._deadline = time.process_time() + _DRAWING_SECONDS

    def add(self, problem: Problem, room: int) -> int:
        """Returns the bytes that it took."""
        texts = {
            (n, key): holder[key]
            for n, holder in enumerate([problem, *problem["shown"]])
            for key in _LONGEST
            if model_text.has_markup(holder.get(key, "")) or _is_formula(key, holder.get(key, ""))
        }
        choices = enumerate(problem.get("choices", []))
        texts |= {(0, f"choice_{n}"): text for n, text in choices if "$" in text or "\\" in text}
        if not texts:
            return 0
        self._characters -= sum(map(len, texts.values()))
        if self._characters < 0 or self._bytes <= 0 or time.process_time() > self._deadline:
            problem["not_drawn"] = True
            return 0
        drawn = {
            (n, key): model_text.text_html(text) if key in ("question", "response") else model_text.answer_html(text)
            for (n, key), text in texts.items()
        }
        new = list(set(drawn.values()) - self.places.keys())
        size = len(_drawings_json(new).encode()) + len(drawn) * len(',"written_answer_drawing":99999')
        self._bytes -= size
        if size > room:
            problem["not_drawn"] = True
            return 0
        for (n, key), html in drawn.items():
            [problem, *problem["shown"]][n][f"{key}_drawing"] = self.places.setdefault(html, len(self.places))
        return size


def _is_formula(key: str, text: str) -> bool:
    return key in ("reference", "written_answer") and model_text.is_bare_formula(text)


def _drawings_json(drawings: list[str]) -> str:
    """Jinja's tojson would take six bytes for each angle bracket. These are our own tags, never a model's."""
    return json.dumps(drawings, ensure_ascii=False).replace("</", "<\\/")


def _size(value: object) -> int:
    """As the page holds it, with the characters that HTML knows spelt out."""
    text = json.dumps(value, separators=(",", ":"))
    return len(text) + 5 * sum(map(text.count, "<>&'"))
