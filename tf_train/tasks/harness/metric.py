"""An lm-eval task's own filter and metric as the grader, and which of its metrics scores each problem."""

import logging
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tf_train.digest import fingerprint
from tf_train.errors import UserError, did_you_mean
from tf_train.grading.custom import Attempt
from tf_train.grading.lm_eval_metrics import averaged, right_or_wrong
from tf_train.tasks.harness.definitions import Definition

_built: dict[str, Any] = {}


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
class HarnessGrader:
    definition: Definition
    first_row: Mapping[str, Any]  # from which lm-eval learns the task's shape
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

    def prepare(self) -> None:
        self._task()

    def score(self, attempt: Attempt) -> tuple[str | None, object]:
        return score(self._task(), self.metric, self.filter, attempt)

    def _task(self) -> Any:
        import datasets
        from lm_eval.api.task import ConfigurableTask

        if (key := f"{self.definition}{self.name}") not in _built:
            rows = {"test": datasets.Dataset.from_list([dict(self.first_row)])}
            unused = ["training_split", "validation_split", "fewshot_split", "fewshot_config", "process_docs"]
            one_row = dict.fromkeys(unused) | {"test_split": "test", "custom_dataset": lambda **_: rows}
            _built[key] = ConfigurableTask(config=task_config(self.definition) | one_row | {"num_fewshot": 0})
        return _built[key]


def task_config(definition: Definition) -> dict[str, Any]:
    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it advises on its own command line
    return {k: v for k, v in definition.read(functions=True).items() if k not in ("tag", "group", "task_list")}


def score(task: Any, metric: str, filter_name: str, attempt: Attempt) -> tuple[str | None, object]:
    row = dict(attempt.row or {})
    random.seed(0)  # IFEval draws what a row leaves out, and its language detector draws too
    if detector := sys.modules.get("langdetect"):
        detector.DetectorFactory.seed = 0
    if not isinstance(attempt.response, str):
        return None, task.process_results(row, [(each, False) for each in attempt.response])[metric]
    filtered: Any = [[attempt.response]]
    for step in next(each for each in task._filters if each.name == filter_name).filters:
        filtered = step().apply(filtered, [row])
    answer = next(iter(filtered))
    value = task.process_results(row, [answer])[metric]
    text = str(answer[0] if isinstance(answer, list) and answer else answer).strip()
    return None if text == "[invalid]" else text, value
