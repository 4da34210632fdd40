"""Scoring shares a process with training, and must leave that as it found it."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import numpy as np
import torch


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Building a model draws random numbers, and lm-eval's tasks seed the global generators."""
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
