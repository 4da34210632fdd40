"""The workers as Ray actors: hire them, ask them, hear from them, and replace one that is lost."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tf_train.engines.interface import EngineSpec, Job
from tf_train.errors import root_cause
from tf_train.evaluation.workers.staffing import Staffing
from tf_train.evaluation.workers.worker import Update, Worker
from tf_train.runtime.machine import KEEP_FREED_MEMORY
from tf_train.runtime.preflight import preflight
from tf_train.runtime.ray_session import ray_session

_ENVIRONMENT = {"HF_HUB_OFFLINE": "1"}
_ON_A_CPU = {"TORCHDYNAMO_DISABLE": "1", **KEEP_FREED_MEMORY}


@dataclass(eq=False)
class Hand:
    seat: int
    actor: Any
    question: Any = None  # the call that it has yet to answer
    asked_at: float = 0.0
    greeted: bool = False  # until then Ray may still be looking for a free GPU, or the worker importing
    has_room: bool = True


class Crew:
    """Ray starts when a worker is first needed, and ends with the `with` block."""

    def __init__(self, staffing: Staffing) -> None:
        self.staffing = staffing
        self.hands: list[Hand] = []
        self._ray = ExitStack()

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        self.hands = []
        self._ray.close()

    def assemble(self) -> None:
        if not self.hands:
            staffing, machine = self.staffing, self.staffing.machine
            preflight(machine, staffing.needs())
            environment = _ENVIRONMENT | ({} if staffing.gpus else _ON_A_CPU)
            environment["OMP_NUM_THREADS"] = str(machine.threads_each(staffing.workers_a_node))
            gpus = staffing.workers * staffing.reserved
            self._ray.enter_context(ray_session(machine.address, 0, gpus, environment, echo_workers=False))
            self.hands = [self._hire(seat) for seat in range(staffing.workers)]

    def ask(self, hand: Hand, spec: EngineSpec, log: Path, job: Job | None, until_room: bool) -> None:
        hand.question, hand.asked_at = hand.actor.advance.remote(spec, log, job, until_room), time.monotonic()

    def answers(self, wait_seconds: float, stall_seconds: float) -> Iterator[tuple[Hand, Update | str]]:
        """An update from each worker that has answered, or the cause of its loss."""
        import ray

        asked = {hand.question: hand for hand in self.hands if hand.question is not None}
        if not asked:
            time.sleep(wait_seconds)
            return
        ray.wait(list(asked), timeout=wait_seconds)
        ready, now = ray.wait(list(asked), num_returns=len(asked), timeout=0)[0], time.monotonic()
        for question, hand in asked.items():
            if question in ready:
                hand.question, hand.greeted = None, True
                try:
                    answer = ray.get(question)
                except ray.exceptions.RayActorError:
                    answer = "its worker died, as happens when a node is lost or runs out of memory"
                except ray.exceptions.RayError as error:
                    answer = root_cause(error).rstrip(".")
                yield hand, answer
            elif hand.greeted and now - hand.asked_at > stall_seconds:
                yield hand, f"its worker gave no sign of life for eval.stall_minutes={stall_seconds / 60:g}"

    def replace(self, hand: Hand) -> None:
        import ray

        ray.kill(hand.actor)
        self.hands[hand.seat] = self._hire(hand.seat)
        # An idle worker may have gone with the same node, and must not spoil the second try.
        for idle in (each for each in self.hands if each.question is None):
            idle.question, idle.asked_at = idle.actor.greet.remote(), time.monotonic()

    def _hire(self, seat: int) -> Hand:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # With no CPU reserved, no worker can be left waiting for one.
        options: dict[str, Any] = {"num_cpus": 0, "num_gpus": self.staffing.reserved}
        if nodes := self.staffing.machine.node_ids:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(nodes[seat % len(nodes)], soft=True)
        actor = ray.remote(Worker).options(**options).remote()
        actor.warm_up.remote(self.staffing.engine)  # before the greeting, so that slow imports are not taken for a hang
        return Hand(seat, actor, actor.greet.remote(), time.monotonic())
