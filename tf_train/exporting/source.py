"""The checkpoint to export: found as a sweep finds it, and shown to be the one that was scored."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.hub import FailedDownload
from tf_train.checkpoints.locations import Location, locate
from tf_train.checkpoints.model_size import DTYPE_BYTES, ModelSize
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.tokenizer_files import chat_template, has_tokenizer
from tf_train.checkpoints.trajectory import Trajectory
from tf_train.checkpoints.weights import SMALL_FILES, sha256
from tf_train.config.arguments import command
from tf_train.config.stages import SweepConfig
from tf_train.data.json_file import read_json
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.evaluation.own_formats import chat_format
from tf_train.results.store import stored_weights
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import step_list


@dataclass(frozen=True)
class ExportSource:
    checkpoint: Checkpoint
    model: ModelUnderTest
    own_files: Path  # where the checkpoint keeps its tokenizer and template, if it has any
    scored_format: str | None = None  # as the run's `chat_formats` has it

    @classmethod
    def find(cls, config: SweepConfig, run: RunFolder, step: int) -> "ExportSource":
        model, scored = ModelUnderTest.find(config, run), stored_weights(run)
        locations = locate(config.checkpoints, run, may_be_empty=True)
        if model.base and step == 0:
            source = cls(model.base.as_step_zero(), model, model.base.folder)
        elif step in locations:
            scored_in = config.eval.dtype or run.state.evaluation.sweep.default_dtype
            checkpoint = _read(Trajectory(model, config.eval.allow_pickle, scored_in), step, locations[step])
            layout = locations[step].layout(config.eval.allow_pickle)
            source = cls(checkpoint, model, layout.tokenizer, run.state.evaluation.sweep.chat_formats.get(step))
        else:
            raise missing_step(run, step, {0, *locations} if model.base else locations)
        if {weights for at, weights in scored if at == step and weights} - {source.checkpoint.weights}:
            raise UserError(
                f"{source.checkpoint.name} has changed since it was scored, so the run's results are not its own. "
                f"Score it again with {command('eval', out=run.path)}."
            )
        if "quantization_config" in read_json(source.model_folder / "config.json"):
            way_out = (
                f"Serve {source.checkpoint.name} as an adapter on it, as it was scored. For one merged model, score "
                "the adapters in another out=, with model= set to the unquantized base, and export from there."
                if source.checkpoint.adapter
                else "That folder is a whole model, so serve it as it is."
            )
            raise UserError(
                f"{source.model_folder} is quantized, and only floating-point weights are exported. {way_out}"
            )
        return source

    @property
    def base(self) -> BaseModel | None:
        return self.model.base

    @property
    def model_folder(self) -> Path:
        """Has config.json and, once the source is `fetched`, the whole model's weights."""
        return self.model.prompting if self.checkpoint.adapter else self.checkpoint.folder

    @property
    def tokenizer_folder(self) -> Path:
        """The checkpoint's own, since it was trained with that."""
        return self.own_files if has_tokenizer(self.own_files) else self.model.tokenizer_folder

    @property
    def template(self) -> Any:
        """The base model takes none from its checkpoints: it may lack their tokens."""
        borrowed = self.model.chat if self.checkpoint.step else None
        return chat_template(self.own_files) or chat_template(borrowed or self.model.prompting)

    def identity(self, dtype: str | None) -> str:
        """Of all that decides the model's files. It does not change when a folder moves."""
        folders = self.model_folder, self.own_files, self.tokenizer_folder, self.model.prompting
        small = [sorted(path for pattern in SMALL_FILES for path in each.glob(pattern)) for each in folders]
        digests = [{path.name: sha256(path) for path in paths if path.is_file()} for paths in small]
        return fingerprint(self.checkpoint.weights, dtype, self.template, digests)

    def bytes_needed(self, dtype: str | None) -> int:
        """At most: the model, beside any weights that are fetched first."""
        fetched = self.checkpoint.source.size if self.checkpoint.source else 0
        return DTYPE_BYTES[dtype or "float32"] * self.weight_count() + 2 * fetched

    def weight_count(self) -> int:
        return ModelSize.of_folder(self.model_folder).weights

    def differences_from_scoring(self) -> Iterator[str]:
        model = self.model
        own = chat_format(self.checkpoint, model.chat_renderer()) if self.checkpoint.own_format else None
        if own != self.scored_format:
            yield "Its chat template or its stop tokens are not those that it was scored with. `eval` scores it again."
        if model.chat and not self.template:
            yield "It has no chat template, and the run was scored with that of its checkpoints."
        if self.checkpoint.overridden_base:
            yield "The adapter names another base model than the one that it was scored on and merged into."

    def fetched(self, folder: Path) -> "ExportSource":
        """In float32: rounding is decided later, where it is measured."""
        return replace(self, checkpoint=self.checkpoint.fetched(folder, "float32"))


def missing_step(run: RunFolder, step: int, present: Collection[int]) -> UserError:
    was_scored = step in {*run.state.evaluation.sweep.steps, *dict(stored_weights(run))}
    cause = f"the checkpoint of step {step} is gone" if was_scored else f"there is no step {step}"
    steps = step_list(sorted(present)) or "none"
    return UserError(f"{run.path}: {cause}. Set export.step= to one of those that are there: {steps}.")


def _read(trajectory: Trajectory, step: int, location: Location) -> Checkpoint:
    trajectory.read({step: location})
    if step in trajectory.bad:
        raise UserError(trajectory.bad[step])
    checkpoint = trajectory.checkpoints[step]
    if isinstance(checkpoint.source, FailedDownload):
        raise UserError(checkpoint.source.cause)
    return checkpoint
