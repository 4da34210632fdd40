"""The task `drift`: general prompts that ship with the product."""

from pathlib import Path

import yaml

from tf_train.tasks.problem import Measure, Problem, Task

DRIFT = "drift"


def drift_task() -> Task:
    """The kinds of prompt take turns, so that the first few that `eval.limit` keeps are varied too."""
    kinds = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    spread = sorted(
        ((number + 0.5) / len(prompts), place, kind, number)
        for place, (kind, prompts) in enumerate(kinds.items())
        for number in range(len(prompts))
    )
    problems = (_problem(kind, number, kinds[kind][number]) for *_, kind, number in spread)
    return Task(DRIFT, tuple(problems), measures=Measure.DRIFT)


def _problem(kind: str, number: int, prompt: str) -> Problem:
    # A model with no chat template gets an opening as it stands.
    turns = (("user", f"Continue this text:\n\n{prompt}"),) if kind == "opening" else ()
    return Problem(f"{kind}-{number}", prompt, "", turns=turns)
