"""The task `drift`: general prompts that ship with the product."""

from pathlib import Path

import yaml

from tf_train.tasks.problem import Measure, Problem, Task, spread

DRIFT = "drift"


def drift_task() -> Task:
    kinds = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    problems = spread([_problem(kind, *each) for each in enumerate(prompts)] for kind, prompts in kinds.items())
    return Task(DRIFT, tuple(problems), measures=Measure.DRIFT)


def _problem(kind: str, number: int, prompt: str) -> Problem:
    # A model with no chat template gets an opening as it stands.
    turns = (("user", f"Continue this text:\n\n{prompt}"),) if kind == "opening" else ()
    return Problem(f"{kind}-{number}", prompt, "", turns=turns)
