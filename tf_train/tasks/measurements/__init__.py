"""The kinds of measurement: how a problem is put to a model, and what is read from the reply.

A new kind is a subclass of `PreparedTask` in a module of its own, and an entry in `MEASUREMENTS`.
"""

from tf_train.config.schema import Eval
from tf_train.prompting.renderer import Renderer
from tf_train.tasks.measurements.choices import GreedyCompletion, MultipleChoice
from tf_train.tasks.measurements.generation import GeneratedAnswer
from tf_train.tasks.measurements.prepared_task import PreparedTask
from tf_train.tasks.problem import Task

# The first that applies to a task measures it.
MEASUREMENTS: tuple[type[PreparedTask], ...] = (MultipleChoice, GreedyCompletion, GeneratedAnswer)


def prepare_task(task: Task, settings: Eval, seed: int, renderer: Renderer, engine: str, dtype: str) -> PreparedTask:
    kind = next(each for each in MEASUREMENTS if each.applies_to(task))
    return kind(task, settings, seed, renderer, engine, dtype)
