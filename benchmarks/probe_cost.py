"""The seconds that probes add to a sweep: the same checkpoints, asked next to nothing, with and without them."""

import gc
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from trajectories import as_checkpoint, ask

from tf_train.engines.interface import EngineSpec
from tf_train.engines.proven_engine import ProvenEngine
from tf_train.prompting.requests import Continuation


def probe_seconds(spec: EngineSpec, folders: Sequence[Path]) -> float:
    """On a GPU this is an upper bound, since there a sweep's own work goes on beside the probe."""

    def seconds(start) -> float:
        gc.collect()
        torch.cuda.empty_cache()
        started, engine = time.monotonic(), start()
        for folder in folders:
            ask(engine, as_checkpoint(folder), [Continuation([1], [2])])
        return time.monotonic() - started

    seconds(spec.start)  # for the imports, and the disk's cache
    added = seconds(lambda: ProvenEngine(spec, warn=print, log=print)) - seconds(spec.start)
    gc.collect()
    torch.cuda.empty_cache()  # for the peer
    return added
