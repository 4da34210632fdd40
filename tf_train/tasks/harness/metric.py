"""An lm-eval task's own filter and metric as the grader, and which of its metrics scores each problem."""

import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tf_train.digest import fingerprint
from tf_train.errors import UserError, did_you_mean, root_cause
from tf_train.grading.custom import Attempt, CustomGrader, is_a_score
from tf_train.grading.lm_eval_metrics import averaged, right_or_wrong
from tf_train.tasks.harness.definitions import Definition, build_task
from tf_train.tasks.problem import Problem


def choose_metric(task: str, offered: Sequence[str], asked: str | None, metric_list: Any) -> str:
    if asked and asked not in offered:
        raise UserError(
            f"task {task} has no metric {asked}.{did_you_mean(asked, offered)} It has {', '.join(offered)}."
        )
    usable = [*right_or_wrong(offered), *(name for name in averaged(metric_list) if name in offered)]
    ranked = [name for name in usable if asked in (None, name)]
    if not ranked:
        raise no_per_problem_score(task, f"it is scored by {asked or ', '.join(offered)}")
    return ranked[0]


def no_per_problem_score(task: str, reason: str) -> UserError:
    return UserError(
        f"task {task} has no score from 0 to 1 for each problem, which forgetting is counted in: {reason}."
    )


@dataclass(frozen=True)
class HarnessGrader(CustomGrader):
    definition: Definition
    first_row: Mapping[str, Any] = field(repr=False)  # from which lm-eval learns the task's shape
    metric: str
    filter: str
    name: str

    @classmethod
    def of(cls, definition: Definition, task: Any, metric: str, asked_filter: str | None) -> "HarnessGrader":
        filters = [each.name for each in task._filters]
        if asked_filter and asked_filter not in filters:
            raise UserError(f"task {definition.name} has no filter {asked_filter}. It has {', '.join(filters)}.")
        chosen, config = asked_filter or filters[0], definition.read(functions=False)
        code = [path.read_text() for path in sorted(definition.path.parent.glob("*.py"))] if definition.path else []
        how = repr([config.get(key) for key in ("filter_list", "metric_list", "process_results", "doc_to_target")])
        folder = f"{definition.path.parent}/" if definition.path else "\0"  # where each !function's name starts
        name = f"lm-eval:{metric},{chosen}:{fingerprint(how.replace(folder, ''), code if folder in how else [])}"
        return cls(definition, task.eval_docs[0], metric, chosen, name)

    def try_out(self, task: Any, problems: Sequence[Problem]) -> None:
        """A metric that has another scale shows it on a whole or half an answer, before any GPU time is spent."""
        for problem in problems:
            scores = [-1.0 - number for number in range(len(problem.choices))]
            half = f"{problem.reference[: len(problem.reference) // 2]} and so on"
            for response in [scores] if scores else [problem.reference, half, f"{problem.reference} and so on"]:
                try:
                    _, value = self._score_with(task, response, dict(problem.row or {}))
                except Exception as error:
                    cause = root_cause(error).rstrip(".")
                    raise UserError(f"task {task.task_name}: its metric fails: {cause}.") from None
                if not is_a_score(value):
                    raise no_per_problem_score(task.task_name, f"its {self.metric} gives values such as {value!s:.20}")

    def prepare(self) -> None:
        self._task  # noqa: B018

    def score(self, attempt: Attempt) -> tuple[str | None, object]:
        return self._score_with(self._task, attempt.response, dict(attempt.row or {}))

    @cached_property
    def _task(self) -> Any:
        import datasets

        unused = ["training_split", "validation_split", "fewshot_split", "fewshot_config", "process_docs"]
        config = self.definition.task_config() | dict.fromkeys(unused) | {"test_split": "test", "num_fewshot": 0}
        return build_task(config, {"test": datasets.Dataset.from_list([dict(self.first_row)])})

    def _score_with(self, task: Any, response: str | list[float], row: dict[str, Any]) -> tuple[str | None, object]:
        random.seed(0)  # IFEval draws what a row leaves out, and its language detector draws too
        if detector := sys.modules.get("langdetect"):
            detector.DetectorFactory.seed = 0
        if not isinstance(response, str):
            return None, task.process_results(row, [(each, False) for each in response])[self.metric]
        filtered: Any = [[response]]
        for step in next(each for each in task._filters if each.name == self.filter).filters:
            filtered = step().apply(filtered, [row])
        answer = next(iter(filtered))
        value = task.process_results(row, [answer])[self.metric]
        text = str(answer[0] if isinstance(answer, list) and answer else answer).strip()
        return None if text == "[invalid]" else text, value
