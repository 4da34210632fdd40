"""One curve, one version of the engine. After an upgrade, a task that needs more work is scored anew."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from packaging.version import Version

from tf_train.engines.resources import WorkerResources
from tf_train.errors import UserError
from tf_train.results.schema import STORES
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.node_facts import installed_version
from tf_train.tasks.known_faults import known_fault
from tf_train.tasks.measurements import PreparedTask
from tf_train.tasks.protocol import stored_protocol
from tf_train.terminal import number_of, say, step_list


class EngineVersions:
    """Gives each task's protocol its version: at first the one that `runs`, or else this machine, has for it."""

    def __init__(
        self, tasks: Sequence[PreparedTask], resources: WorkerResources, runs: Sequence[RunFolder], kind: str
    ) -> None:
        self._tasks, self._engine, self._run = tasks, resources.engine, runs[0]
        self.installed = _installed_version(resources)
        self._spoiled: dict[str, str] = {}
        for task in tasks:
            earlier = [record for run in runs if (record := _earlier_protocol(task, run))]
            version = next((each["engine_version"] for each in earlier if each.get("engine") == self._engine), None)
            is_mended = bool(known_fault(task.protocol.record() | {"mended": False}, kind))
            task.protocol = replace(task.protocol, engine_version=version or self.installed, mended=is_mended)
            if fault := next((known_fault(each, kind) for each in earlier), None):
                self._spoiled[task.name] = fault

    @property
    def outdated(self) -> set[str]:
        """The tasks whose stored results the installed version must not add to."""
        return {each.name for each in self._tasks if self.installed not in (None, each.protocol.engine_version)}

    def announce_spoiled(self) -> None:
        for fault in dict.fromkeys(self._spoiled.values()):
            say(f"Scoring {_named([name for name in self._spoiled if self._spoiled[name] == fault])} again: {fault}.")

    def spoiled_steps_remark(self, steps: Collection[int]) -> str | None:
        """Of those whose spoiled results leave the report with nothing in their place."""
        stored = (OutcomeStore(self._run, layout).distinct(["task", "step"]) for layout in STORES if self._spoiled)
        if lost := sorted({step for rows in stored for name, step in rows if name in self._spoiled}.difference(steps)):
            return (
                f"step {step_list(lost)} is gone or left out of this sweep, so its results on {_named(self._spoiled)} "
                "cannot be scored again. Since they may be wrong, they move to superseded/ and leave the report."
            )
        return None

    def move_on(self, names: Collection[str], steps: Collection[int]) -> None:
        """To the installed version, with which these tasks will be scored at all of `steps`."""
        names = self.outdated.intersection(names)
        moving = [each for each in self._tasks if each.name in names]
        scored: dict[tuple[str, str, str], set[int]] = {}  # the steps of each store, task and protocol
        for layout in (layout for layout in STORES if any(each.store is layout for each in moving)):
            for name, protocol, step in OutcomeStore(self._run, layout).distinct(["task", "protocol", "step"]):
                scored.setdefault((layout.folder, name, protocol), set()).add(step)
        with_results = []
        for task in moving:
            if own := scored.get((task.store.folder, task.name, task.protocol.fingerprint)):
                self._check_no_step_is_lost(task, own, steps)
                with_results.append(task)
        if with_results:
            say(
                f"Scoring {_named(each.name for each in with_results)} anew with {self._engine} {self.installed}. The "
                f"stored results are from {with_results[0].protocol.engine_version}, and a curve must not mix the two."
            )
        for task in moving:
            task.protocol = replace(task.protocol, engine_version=self.installed)

    def _check_no_step_is_lost(self, task: PreparedTask, scored: set[int], steps: Collection[int]) -> None:
        if lost := sorted(scored.difference(steps)):
            version = task.protocol.engine_version
            raise UserError(
                f"{task.name} was scored with {self._engine} {version}, and one curve must not mix that with "
                f"{self.installed}. Step {step_list(lost)} cannot be scored again, since it is gone or left out of "
                f"this sweep. To go on, run `pip install '{self._engine}=={version}.*'`, or choose another out=."
            )


def _earlier_protocol(task: PreparedTask, run: RunFolder) -> dict[str, Any]:
    evaluated = run.state.evaluation.evaluated.get(task.name)
    return stored_protocol(run, evaluated.stores.get(task.store.folder, evaluated.protocol)) if evaluated else {}


def _installed_version(resources: WorkerResources) -> str | None:
    """Its first two numbers, on the nodes that will score. An engine has its library's name."""
    name, nodes = resources.engine, resources.machine.facts
    found = [node.versions.get(name) for node in nodes] or [installed_version(name)]
    versions = sorted({f"{Version(each).major}.{Version(each).minor}" for each in found if each})
    if len(versions) > 1:
        raise UserError(
            f"the nodes have {name} {' and '.join(versions)}, and one curve must not mix them. Install one."
        )
    return next(iter(versions), None)


def _named(tasks: Iterable[str]) -> str:
    first, *others = dict.fromkeys(tasks)
    return f"{first} and {number_of(len(others), 'other task')}" if others else first
