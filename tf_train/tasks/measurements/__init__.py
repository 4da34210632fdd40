"""The kinds of measurement: how a problem is put to a model, and what is read from the reply.

A new kind is a subclass of `PreparedTask` in a module of its own, and an entry in `MEASUREMENTS`.
"""

from dataclasses import replace

from tf_train.config.schema import Eval
from tf_train.prompting.renderer import Renderer
from tf_train.tasks.measurements.ability import Ability
from tf_train.tasks.measurements.choices import GreedyCompletion, MultipleChoice
from tf_train.tasks.measurements.drift import BaseSampleLikelihood, BaseSamples, Behaviour
from tf_train.tasks.measurements.generation import GeneratedAnswer
from tf_train.tasks.measurements.likelihood import DocumentLikelihood, SolutionLikelihood
from tf_train.tasks.measurements.prepared_task import PreparedTask
from tf_train.tasks.problem import Measure, Task

# For each store, the first that applies to a task measures it.
MEASUREMENTS: tuple[type[PreparedTask], ...] = (
    *(Ability, MultipleChoice, GreedyCompletion, GeneratedAnswer),
    *(DocumentLikelihood, SolutionLikelihood),
    *(Behaviour, BaseSamples, BaseSampleLikelihood),
)


def prepare_measurements(
    task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str
) -> list[PreparedTask]:
    kinds: dict[str, type[PreparedTask]] = {}
    for kind in MEASUREMENTS:
        if kind.applies_to(task):
            kinds.setdefault(kind.store.folder, kind)
    return [kind(task, settings, seed, renderer, engine, dtype) for kind in kinds.values()]


def prepare_task(task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> PreparedTask:
    """For its answers alone."""
    return prepare_measurements(replace(task, measures=Measure.ACCURACY), settings, seed, renderer, engine, dtype)[0]
