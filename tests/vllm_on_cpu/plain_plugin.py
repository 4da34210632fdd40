"""Lets the real vLLM run with no GPU, for tests and benchmarks."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def registered(scratch):
    """In this process, and in those that it starts."""
    registry = scratch / "plain_platform-0.dist-info"
    registry.mkdir()
    (registry / "METADATA").write_text("Metadata-Version: 2.1\nName: plain-platform\nVersion: 0\n")
    (registry / "entry_points.txt").write_text("[vllm.platform_plugins]\nplain = plain_platform:plugin\n")
    with pytest.MonkeyPatch.context() as patch:
        for folder in (scratch, Path(__file__).parent):
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # it cannot bind threads on the architecture that we claim
        yield


@contextmanager
def computed_tokens(engine):
    """Yields a list that gets the number of tokens in each step, as vLLM's own scheduler counts them."""
    scheduler, counts = engine._llm.llm_engine.engine_core.engine_core.scheduler, []
    schedule = scheduler.schedule

    def counting(*arguments, **keywords):
        planned = schedule(*arguments, **keywords)
        counts.append(planned.total_num_scheduled_tokens)
        return planned

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "schedule", counting)
        yield counts
