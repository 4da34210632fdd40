"""What the trainer calls. The first process scores, and every process logs and stops alike."""

import inspect
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from datetime import timedelta
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from tf_train.callback.live_run import Feedback, LiveRun
from tf_train.callback.refusals import check_keys, check_trainer
from tf_train.errors import RunError, UserError, root_cause
from tf_train.pipeline.api import plain_values

_LONGEST_SCORING = timedelta(days=7)


class ForgettingCallback(TrainerCallback):
    """Scores the model that a Trainer trains, at the start and at each save, into the run folder `out`.

    `tasks`, `eval` and any other keys are those of `tf-train eval`. With `stop`, training ends at the first checkpoint
    at which a loss is established.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        tasks: Sequence[str | os.PathLike[str]] | str | None = None,
        eval: Mapping[str, Any] | None = None,
        stop: bool = False,
        **keys: Any,
    ) -> None:
        named = {"out": out, "tasks": tasks, "eval": eval} | keys
        self._keys = plain_values({key: value for key, value in named.items() if value is not None})
        check_keys(self._keys, stop)
        self._stops = stop
        self._run: LiveRun | None = None
        self._group: Any = None
        self._unlogged: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = _calling_trainer()
        check_trainer(trainer)
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and self._group is None:
            # The trainer's own group would time out while the others wait for a long scoring.
            self._group = dist.new_group(backend="gloo", timeout=_LONGEST_SCORING)

        def begin() -> Feedback:
            self._run = LiveRun(self._keys, self._stops, trainer)
            return self._run.begin(state)

        feedback = self._on_first_process(begin, state)
        self._unlogged = feedback.measures
        control.should_training_stop |= feedback.stops

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Only now has every logger begun."""
        measures, self._unlogged = self._unlogged, {}
        _log(measures, args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        feedback = self._on_first_process(lambda: self._run.score_saved(state) if self._run else Feedback(), state)
        _log(feedback.measures, args, state, control)
        control.should_training_stop |= feedback.stops

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._on_first_process(lambda: self._run.end() if self._run else Feedback(), state)
        self._run = None

    def _on_first_process(self, work: Callable[[], Feedback], state: Any) -> Feedback:
        """Its result, or its error, reaches all. None is left waiting."""
        if state.is_world_process_zero:
            try:
                with _leaving_no_trace():
                    feedback = work()
            except Exception as error:
                self._share(UserError(str(error)) if isinstance(error, UserError) else RunError(root_cause(error)))
                raise
            return self._share(feedback)
        if isinstance(heard := self._share(None), Exception):
            raise heard
        return heard

    def _share(self, news: Any) -> Any:
        shared = [news]
        if self._group is not None:
            dist.broadcast_object_list(shared, src=0, group=self._group)
        return shared[0]


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Scoring shares the trainer's process. Building a model draws random numbers, and lm-eval's tasks set seeds."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        for device in ("cpu", "cuda") if gpus else ("cpu",):
            stack.enter_context(torch.autocast(device, enabled=False))
        # A helper process, as for the user's own grader, would import the training script and so run it again.
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = ModuleType("__main__")
        yield


def _log(measures: Mapping[str, float], args: Any, state: Any, control: Any) -> None:
    """Not through `Trainer.log`, with which TRL would flush the means that it gathers for its next loss."""
    if measures and not any(
        line.get("step") == state.global_step and measures.items() <= line.items() for line in state.log_history
    ):
        logs = {**measures, "epoch": state.epoch or 0.0}
        state.log_history.append(logs | {"step": state.global_step})
        _calling_trainer().callback_handler.on_log(args, state, copy(control), logs)


def _calling_trainer() -> Any:
    """transformers gives a callback no other way to its loggers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
    raise UserError("ForgettingCallback works only in transformers' Trainer, or a subclass of it such as TRL's.")
