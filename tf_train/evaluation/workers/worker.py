"""What runs in a worker's process. It keeps one engine alive across checkpoints and tasks."""

import os
import socket
import time
import traceback
from dataclasses import dataclass, field, replace
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Any

from tf_train.engines.interface import (
    Engine,
    EngineJob,
    EngineSpec,
    NeedsNewProcess,
    ProbeFailed,
    Replies,
    require_numbers,
)
from tf_train.engines.registry import engine_kind
from tf_train.errors import RunError, UserError, root_cause
from tf_train.runtime.environment import importing_libraries

_SECONDS_BETWEEN_UPDATES = 1.0


@dataclass
class Update:
    replies: dict[int, Replies] = field(default_factory=dict)  # by the job's key
    has_room: bool = True
    needs_new_process: bool = False
    give_up: str | None = None  # see `ProbeFailed`
    warnings: list[str] = field(default_factory=list)


class Worker:
    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._spec: EngineSpec | None = None
        self._log: Path | None = None
        self._step: int | None = None
        self._names: dict[int, str] = {}
        self._warnings: list[str] = []

    def answer(self, method: str, *arguments: Any) -> Update | str:
        """The method's update, or the cause of its failure."""
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # in a trainer's process, a second try may need their memory
            return root_cause(error).rstrip(".")

    def ping(self) -> Update:
        return Update()

    def warm_up(self, engine: str) -> None:
        """Import the engine's libraries while the command still loads its tokenizer."""
        with importing_libraries():
            engine_kind(engine).load()
            import_module("peft")  # for the probe

    def advance(self, spec: EngineSpec, log: Path, job: EngineJob | None, until_room: bool) -> Update:
        """Take `job`, and work for a moment. The engine keeps what is unfinished, so a long silence means a hang."""
        self._write_to(log)
        try:
            return self._advance(self._engine_for(spec), job, until_room)
        except ProbeFailed as failure:
            self._note(str(failure))
            return Update(needs_new_process=True, give_up=failure.give_up, warnings=[f"{failure}."])
        except NeedsNewProcess:
            return Update(needs_new_process=True)
        except Exception:
            self._print(traceback.format_exc().rstrip())
            raise

    def _advance(self, engine: Engine, job: EngineJob | None, until_room: bool) -> Update:
        update = Update()
        if job:
            try:
                engine.submit(job)
                self._names[job.key] = job.checkpoint.name
                if job.checkpoint.step != self._step:
                    self._step = job.checkpoint.step
                    self._note(f"loaded step {self._step}")
            except UserError as error:
                update.replies[job.key] = error
        deadline = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        while engine.busy and not (until_room and engine.has_room) and time.monotonic() < deadline:
            for key, replies in engine.step().items():
                try:
                    update.replies[key] = require_numbers(replies, self._names.pop(key))
                except (UserError, RunError) as error:
                    update.replies[key] = error
        update.has_room, update.warnings = engine.has_room, self._warnings.copy()
        return update

    def _engine_for(self, spec: EngineSpec) -> Engine:
        if self._engine is None or self._spec is None:
            from tf_train.engines.proven_engine import start_proven  # only the workers import torch

            gpus = f" with GPUs {os.environ.get('CUDA_VISIBLE_DEVICES', 'unknown')}" if spec.gpus else ""
            self._note(f"starting {spec.name} on {socket.gethostname()}{gpus}")
            self._engine, self._spec = start_proven(spec, self._warnings.append, self._note), spec
        if replace(spec, adapter_rank=self._spec.adapter_rank) != self._spec:
            raise NeedsNewProcess
        return self._engine

    def _write_to(self, log: Path) -> None:
        if log != self._log:
            with log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            self._log = log

    def _note(self, event: str) -> None:
        self._print(f"{datetime.now().isoformat(timespec='milliseconds')} worker {os.getpid()}: {event}")

    def _print(self, text: str) -> None:
        print(text, flush=True)
