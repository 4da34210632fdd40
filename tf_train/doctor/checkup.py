"""The doctor's order of work: look at the nodes, judge them, then run the trial in a folder of its own."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from tf_train.config.keys import PASSED_ON_BY_DOCTOR
from tf_train.config.schema import Config
from tf_train.doctor.trial import Trial
from tf_train.engines.resources import WorkerResources
from tf_train.errors import UserError, first_line
from tf_train.runtime.cluster import survey
from tf_train.runtime.diagnosis import Diagnosis, Needs, Severity, check_nodes
from tf_train.runtime.extras import INSTALL_TRAINING, can_train
from tf_train.runtime.machine import Machine
from tf_train.runtime.node_facts import NodeFacts, gather
from tf_train.runtime.preflight import training_needs
from tf_train.terminal import number_of, say


class Checkup:
    def __init__(self, config: Config, given: set[str], out: Path) -> None:
        self._config, self._out = config, out
        values = {key: attrgetter(key)(config) for key in sorted(PASSED_ON_BY_DOCTOR & given)}
        self.keys = {key: value for key, value in values.items() if value is not None}
        self.nodes: tuple[NodeFacts, ...] = ()
        self.logs: dict[str, str] = {}

    def run(self) -> Iterator[Diagnosis]:
        config = self._config
        try:
            machine = self._look()
        except (UserError, OSError, ImportError) as error:
            yield from self._without_a_trial("cluster" if config.ray_address else "torch", error)
            return
        if machine.address:
            yield Diagnosis("cluster", Severity.OK, f"{number_of(machine.nodes, 'node')} for work; all see {self._out}")
        # As in `train`: where a cluster declares no GPUs, real or logical, this machine trains alone.
        trains_on = machine if machine.ray_gpus or not machine.address else Machine.here()
        try:
            if config.train.device == "cuda" and not trains_on.gpus:
                raise UserError("train.device=cuda, but there is no GPU here.")
            resources = WorkerResources.of(config.eval, machine).checked()
        except UserError as error:
            yield from self._without_a_trial("keys", error)
            return
        training = training_needs(trains_on, config.train, "grpo", {})
        sweep = replace(resources.needs(), cpu_chosen=training.cpu_chosen)
        quick = check_nodes(self.nodes, _both(training, sweep) if can_train() else sweep)
        yield from quick
        if not can_train():
            yield Diagnosis("training", Severity.WARNING, "not tried, since VERL is not installed", INSTALL_TRAINING)
        if config.dry_run:
            return
        if any(each.failed and each.check in ("GPUs", "disk") for each in quick):
            say("The trial is left out until that is mended.")
            return
        processes = config.train.processes or training.gpus or trains_on.ray_gpus or 1
        self._out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=self._out, ignore_cleanup_errors=True) as folder:
            trial = Trial(Path(folder), self.keys, trains_on.nodes * processes, training.gpus > 0, resources)
            self.logs = trial.logs
            if can_train():  # no stage needs the one before it
                yield trial.sft()
                yield trial.grpo()
            yield from trial.sweeps()

    def _without_a_trial(self, check: str, error: Exception) -> Iterator[Diagnosis]:
        """The quick checks may show what lies behind `error`."""
        yield Diagnosis(check, Severity.FAILURE, first_line(error))
        self.nodes = self.nodes or (gather(self._out),)
        yield from check_nodes(self.nodes, Needs(cpu_chosen=self._config.train.device == "cpu"))

    def _look(self) -> Machine:
        if not self._config.ray_address:
            self.nodes = (gather(self._out),)
            return Machine.here()
        with _leaving_no_folder(self._out):
            machine = survey(self._config.ray_address, self._out, [])
        self.nodes = machine.facts
        return machine


def _both(training: Needs, sweep: Needs) -> Needs:
    return replace(
        training,
        gpus=max(training.gpus, sweep.gpus),
        nccl=training.nccl or sweep.nccl,
        bfloat16=training.bfloat16 or sweep.bfloat16,
        vllm_dtype=training.vllm_dtype or sweep.vllm_dtype,
        starts_ray=training.starts_ray or sweep.starts_ray,
    )


@contextmanager
def _leaving_no_folder(folder: Path) -> Iterator[None]:
    """The survey makes `out`, and a dry run must write nothing."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        yield
    finally:
        for each in missing:
            with suppress(OSError):
                each.rmdir()
