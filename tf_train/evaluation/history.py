"""What config.yaml says of a run's sweeps, and what a new sweep must not contradict."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tf_train import atomic
from tf_train.checkpoints.checkpoint import Checkpoint, saved_steps
from tf_train.checkpoints.locations import locate
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.weights import copy_small_files
from tf_train.config.schema import Config
from tf_train.data.sources import absolute_if_file, names_a_file
from tf_train.errors import UserError
from tf_train.pipeline.settings import absolute_entries, config_record
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.prepared import PreparedTask
from tf_train.terminal import step_list, warn

_EVALUATION_KEYS = ("model", "checkpoints", "tasks", "data_dir", "seed", "eval")


def default_engine(record: Mapping[str, Any]) -> str | None:
    """A run that was scored before there was a vLLM engine keeps its own, or a repeat would compute it all again."""
    older = "transformers" if record.get("evaluated") else None
    return record["sweep"]["default_engine"] if "sweep" in record else older


def check_task_sources(prepared_tasks: Sequence[PreparedTask], run: RunFolder) -> None:
    """A file under another path may take a task's name only as a copy or a revision of it."""
    evaluated = run.record().get("evaluated", {})
    for prepared in prepared_tasks:
        name, source = prepared.name, absolute_if_file(prepared.task.source)
        before = evaluated.get(name, {}).get("source", source)
        if before != source and (names_a_file(before) or names_a_file(source)):
            ours = {(name, problem.content) for problem in prepared.task.problems}
            if ours.isdisjoint(OutcomeStore(run).distinct(["task", "problem_content"])):
                raise UserError(f"{source}: the run has another task named {name}, from {before}. Rename the file.")


def check_one_lineage(config: Config, checkpoints: Mapping[int, Checkpoint], run: RunFolder) -> None:
    """Outcomes stay when their checkpoint is gone, so those of another trajectory would join the curve."""
    record, asked = run.record(), absolute_entries(config.checkpoints)
    if record.get("imported"):
        raise UserError(f"{run.path} holds imported results, and a run is one lineage. Choose another out=.")
    if asked and (record.get("trained") or saved_steps(run)):
        raise UserError(f"{run.path} has checkpoints of its own, and a run is one lineage. Choose another out=.")
    if (before := record.get("checkpoints")) in (None, asked):
        return
    stored = {(step, weights) for step, weights in OutcomeStore(run).distinct(["step", "weights"]) if step}
    if others := sorted({step for step, _ in stored} - checkpoints.keys()):
        related = any((each.step, each.weights) in stored for each in checkpoints.values())
        two_folders = all(isinstance(each, str) and each.startswith("/") for each in (before, asked))
        one_more_step = two_folders and Path(before).parent == Path(asked).parent and len(checkpoints.keys() - {0}) == 1
        if two_folders and not related and not one_more_step:
            raise UserError(f"{run.path} holds the outcomes of other checkpoints, from {before}. Choose another out=.")
        warn(f"steps {step_list(others)} were scored from checkpoints={before}, and stay in this run's report.")


def abandoned_steps(config: Config, weights: Mapping[int, str], run: RunFolder) -> list[int]:
    """Steps that are gone from a trainer's folder, and came after one that it has since written anew.

    They belong to a training that was started over, and one of them would otherwise be reported as its end.
    """
    record = run.record()["sweep"]
    abandoned = set(record["abandoned"]) - weights.keys()
    if isinstance(config.checkpoints, str):
        stored = dict(OutcomeStore(run).distinct(["step", "weights"]))
        rewritten = {step for step in stored if step and weights.get(step, stored[step]) != stored[step]}
        present = locate(config.checkpoints, run, may_be_empty=True) if rewritten else stored
        for step in sorted(stored.keys() - present.keys() - {0}):
            if max((each for each in stored if each < step and each in present), default=0) in rewritten:
                warn(f"step {step} is gone, and training was started over before it. Its outcomes leave the report.")
                abandoned.add(step)
    if sorted(abandoned) != record["abandoned"]:
        run.update_record({"sweep": record | {"abandoned": sorted(abandoned)}})
    return sorted(abandoned)


def record_start(config: Config, prepared_tasks: Sequence[PreparedTask], model: ModelUnderTest, run: RunFolder) -> None:
    earlier = run.record()
    record = {key: value for key, value in config_record(config).items() if not earlier or key in _EVALUATION_KEYS}
    record["evaluated"] = earlier.get("evaluated", {}) | {
        prepared.task.name: {
            "source": absolute_if_file(prepared.task.source),
            "group": prepared.task.group,
            "protocol": prepared.protocol.fingerprint,
            "problems": len(prepared.problems),
            "samples": prepared.samples,
        }
        for prepared in prepared_tasks
    }
    record["sweep"] = {"default_engine": default_engine(earlier), "steps": [], "failed": {}}
    record["sweep"]["abandoned"] = earlier.get("sweep", {}).get("abandoned", [])
    if model.base:
        record |= {"model": model.base.name, "base": model.base.record()}
    run.update_record(record)
    if not model.base and not run.tokenizer.exists():  # the trainer may delete the checkpoint that it comes from
        copy_small_files(model.prompting, partial := run.path / ".tokenizer")
        for index in partial.glob("*.index.json"):
            index.unlink()
        atomic.move(partial, run.tokenizer)
    for protocol in (prepared.protocol for prepared in prepared_tasks):
        atomic.write_text(run.protocols / f"{protocol.fingerprint}.json", json.dumps(protocol.record(), indent=2))


def record_steps(run: RunFolder, steps: Collection[int], failed: Mapping[int, Exception]) -> None:
    """For `status` and the report, which must not take a missing step for the end of training."""
    state = {"steps": sorted({*steps, *failed}), "failed": {step: str(error) for step, error in sorted(failed.items())}}
    run.update_record({"sweep": run.record()["sweep"] | state})
