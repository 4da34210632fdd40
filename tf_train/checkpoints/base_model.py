"""The model that a run starts from, fetched once and then held fixed."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.hub import HubName, cached_config_folder, download_model
from tf_train.checkpoints.model_size import ModelSize
from tf_train.checkpoints.tensor_names import first_wrapped, without_wrappers
from tf_train.checkpoints.transformers_faults import check_readable
from tf_train.checkpoints.weights import fingerprint_weights, is_adapter, tensor_shapes
from tf_train.data.json_file import read_json
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import BaseRecord


@dataclass(frozen=True)
class BaseModel:
    name: str  # a hub id or an absolute path
    revision: str | None
    fingerprint: str
    folder: Path

    def record(self) -> BaseRecord:
        return BaseRecord(self.name, self.revision, self.fingerprint)

    def as_step_zero(self) -> Checkpoint:
        return Checkpoint(0, "base", "base", self.name, self.folder, self.fingerprint)


def resolve_base(name: str, run: RunFolder, inherited: BaseRecord | None = None) -> BaseModel:
    """Find or download the model. A run keeps the hub revision that it, or the run it branches from, began with."""
    recorded = inherited or run.state.base
    base = find_model(name, "model", recorded.revision if recorded and recorded.name == name else None)
    check_same_base(base, run)
    return base


def find_model(name: str, key: str, commit: str | None = None) -> BaseModel:
    folder, revision = Path(name).expanduser(), None
    if folder.is_dir():
        folder = folder.resolve()
        name = str(folder)
    elif folder.exists() or name.startswith((".", "~", "/")):
        raise UserError(f"{key}={name}: no such folder.")
    else:
        folder = download_model(name, commit, key)
        revision = folder.name
    if is_adapter(folder):
        raise UserError(f"{key}={name} is an adapter. Set {key}= to its base, or branch_from= to a run's checkpoint.")
    check_readable(folder, f"{key}={name}")
    model = BaseModel(name, revision, fingerprint_weights(folder), folder)
    if odd := first_wrapped(tensor_shapes(folder)):  # a trainer would make a random model of it
        raise UserError(
            f"{key}={name} was saved from inside torch.compile, DDP or FSDP: it has {odd} for {without_wrappers(odd)}. "
            "Save it again from the unwrapped model. To score it as it is, name it in checkpoints=."
        )
    return model


def folder_without_download(name: str) -> Path | None:
    """Where its config is, if that is on this machine. The weights may not be there yet."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser().resolve()
    if name.startswith((".", "~", "/")):
        raise UserError(f"model={name}: no such folder.")
    try:
        return cached_config_folder(HubName.of(name))
    except ValueError:
        raise UserError(f"model={name} is neither a folder nor a hub id.") from None


def size_without_download(name: str) -> ModelSize | None:
    """None where nothing says. Whatever is wrong with the name is refused when the model is needed."""
    with suppress(ValueError):  # ours, or that of transformers for an architecture that it does not know
        if folder := folder_without_download(name):
            check_readable(folder, name)
            return ModelSize.of_folder(folder)
    return ModelSize.from_name(name)


def check_same_base(base: BaseModel, run: RunFolder) -> None:
    recorded = run.state.base
    if recorded and run.holds_results and recorded.fingerprint != base.fingerprint:
        other = "other weights at that path" if recorded.name == base.name else f"model={recorded.name}"
        raise UserError(f"model={base.name}: {run.path} holds a different run, of {other}. Choose another out=.")


def record_base(base: BaseModel, run: RunFolder) -> None:
    check_same_base(base, run)
    run.save_base(base.record())


def check_architecture(base: BaseModel) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    kind = read_json(base.folder / "config.json").get("model_type")
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UserError(
            f"model={base.name}: '{kind}' is not a causal language model that transformers knows, "
            "and a model's own code is never run. VERL holds transformers below 5.11."
        )
