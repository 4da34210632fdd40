"""A Ray actor that keeps one engine alive across checkpoints and tasks."""

import os
import socket
import traceback
from pathlib import Path
from typing import Any

from tf_train.engines.interface import Decoding, Engine, EngineSpec
from tf_train.trajectory.checkpoint import Checkpoint


class Worker:
    def __init__(self, spec: EngineSpec, log: Path) -> None:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        self._spec = spec
        self._engine: Engine | None = None
        self._checkpoint: Checkpoint | None = None

    def answer(self, checkpoint: Checkpoint, requests: list[Any], decoding: Decoding | None) -> list[Any]:
        """Generate from prompts, or with no `decoding`, score continuations."""
        try:
            engine = self._holding(checkpoint)
            return engine.generate(requests, decoding) if decoding else engine.score(requests)
        except Exception:
            traceback.print_exc()
            raise

    def _holding(self, checkpoint: Checkpoint) -> Engine:
        if self._engine is None:
            print(f"worker {os.getpid()}: starting {self._spec.name} on {socket.gethostname()}", flush=True)
            self._engine = self._spec.start()
        if checkpoint != self._checkpoint:
            print(f"worker {os.getpid()}: switching to step {checkpoint.step}", flush=True)
            self._checkpoint = None
            self._engine.switch(checkpoint)
            self._checkpoint = checkpoint
        return self._engine
