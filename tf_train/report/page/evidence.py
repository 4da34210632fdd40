"""The responses behind the page's claims: how those outside the list of problems are drawn, and links to the list."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup

from tf_train.analysis.causes import ResponsePair
from tf_train.analysis.series import ACCURACY, TAKEOVER
from tf_train.report.page import model_text

_LONGEST = {"question": 900, "before": 1500, "after": 1500, "reference": 200}
_DRAWN_BYTES = 1_500_000


def drawn_texts(examples: Iterable[ResponsePair]) -> dict[tuple[str, str], Markup]:
    """By the kind of text and the text. A long one loses its middle, since the answer is at its end."""
    drawn, room = dict[tuple[str, str], Markup](), _DRAWN_BYTES
    for key, whole in ((key, getattr(each, key) or "") for each in examples for key in _LONGEST):
        text = model_text.clipped(whole, _LONGEST[key])
        if (key, whole) not in drawn and room > 0 and (html := model_text.drawing(key, text)):
            drawn[key, whole] = Markup(html)
        room -= len(drawn.setdefault((key, whole), Markup('<span class="as-written">{}</span>').format(text)))
    return drawn


class EvidenceLinks:
    def __init__(self, tasks: Sequence[Mapping[str, Any]], groups: Mapping[str, list[str]], has_drift: bool) -> None:
        """`tasks` are those of the list of problems."""
        self._listed = {task["name"]: {problem["id"] for problem in task["problems"]} for task in tasks}
        self._groups, self._has_drift = groups, has_drift

    def of_task(self, task: str, measure: str) -> str:
        if measure == TAKEOVER and self._has_drift:
            return "#drift"
        if measure == ACCURACY and task in self._listed:
            return f"#problems?{urlencode({'task': task})}"
        return f"#tasks?{urlencode({'search': task} if task in self._groups else {'task': task, 'measure': measure})}"

    def of_problem(self, example: ResponsePair) -> str:
        is_listed = example.problem_id in self._listed.get(example.task, ())
        return f"#problems?{urlencode({'task': example.task, 'problem': example.problem_id})}" * is_listed
