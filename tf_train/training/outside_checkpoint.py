"""Another trainer's checkpoint, made into one of ours so that a phase can start from it."""

import shutil
from pathlib import Path

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import Checkpoint, write_manifest
from tf_train.checkpoints.layouts import Layout
from tf_train.checkpoints.locations import Location
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.tensor_names import has_vision_variant
from tf_train.checkpoints.tokenizer_files import write_generation_config
from tf_train.checkpoints.trajectory import Trajectory
from tf_train.checkpoints.weights import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    beyond_plain_lora,
    copy_small_files,
    stored_dtype,
    tensor_shapes,
    weight_files,
)
from tf_train.data.json_file import read_json
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.terminal import say

PHASE = "train"  # as a sweep names it


def stays_an_adapter(layout: Layout) -> bool:
    """Our blends and trainers know only plain LoRA. Any other adapter is merged into the base."""
    config = layout.config
    is_plain = bool(layout.rank) and not beyond_plain_lora(config, layout.tensor_names() or ())
    return is_plain and not config.get("use_rslora") and float(config["lora_alpha"]).is_integer()


def examined(location: Location, base: BaseModel, allow_pickle: bool) -> Checkpoint:
    """Refuses one that cannot be blended with `base`, or be asked as that is."""
    model = ModelUnderTest(base, base.folder, base_is_named=True)
    checkpoint = Trajectory(model, allow_pickle).examine(location.step or 1, location)
    if checkpoint.own_format:
        ours = Renderer(base.folder)
        theirs = ours.in_format(checkpoint.own_format)
        if (theirs.vocabulary, theirs.chat_fingerprint()) != (ours.vocabulary, ours.chat_fingerprint()):
            raise UserError(
                f"{checkpoint.name} has another chat template or other tokens than {base.name}, so the two would not "
                "read a prompt alike. Save the base with that tokenizer, and set model= to it."
            )
    if not checkpoint.adapter:
        _check_same_embeddings(checkpoint.folder, base, checkpoint.name)
    return checkpoint


def write_as_ours(checkpoint: Checkpoint, base: BaseModel, as_adapter: bool, folder: Path) -> None:
    """A copy, and no link: its trainer may write those files again."""
    scratch = folder.with_name(f"{folder.name}_fetched")
    try:
        source = checkpoint.fetched(scratch, "float32").folder
        folder.mkdir(parents=True)
        if as_adapter:
            for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                shutil.copyfile(source / name, folder / name)
        else:
            copy_small_files(base.folder, folder)
            for foreign in (*folder.glob("*.index.json"), *folder.glob("checkpoint.json"), *folder.glob("tf_train_*")):
                foreign.unlink()
            if checkpoint.adapter:
                say(f"{checkpoint.name} is no plain LoRA, so it is merged into its base, and goes on as full weights.")
                _write_merged(source, checkpoint.name, base, folder)
            else:
                for path in (source / "config.json", *weight_files(source), *source.glob("*.safetensors.index.json")):
                    shutil.copyfile(path, folder / path.name)
            _check_same_embeddings(folder, base, checkpoint.name)
            write_generation_config(folder, [base.folder, source], ())
        checkpoint.check_unchanged()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    tensor_shapes(folder)
    manifest = {"step": checkpoint.step, "phase": PHASE, "kind": "trained", "parent": 0, "method": None}
    manifest |= {"weights": "lora" if as_adapter else "full", "dtype": stored_dtype(folder)}
    write_manifest(folder, manifest | {"chat_template": None, "kl_reference": None, "base": vars(base.record())})


def _write_merged(adapter: Path, name: str, base: BaseModel, folder: Path) -> None:
    from safetensors.torch import load_file

    from tf_train.engines.compatibility import check_adapter_fits
    from tf_train.engines.hf.adapters import attach_adapter, merged
    from tf_train.engines.hf.loading import load_model

    check_adapter_fits(base.folder, adapter, name)
    model = load_model(base.folder, "float32", name=base.name)
    merged(
        attach_adapter(model, read_json(adapter / ADAPTER_CONFIG), load_file(adapter / ADAPTER_WEIGHTS)), name
    ).save_pretrained(folder)


def _check_same_embeddings(folder: Path, base: BaseModel, name: str) -> None:
    ours, theirs = (read_json(each / "config.json") for each in (base.folder, folder))
    if has_vision_variant(ours) and ours.get("model_type") != theirs.get("model_type"):
        raise UserError(f"{name} and {base.name} are not saved as the same kind of model. Set model= to one that is.")
    for key in ("vocab_size", "tie_word_embeddings"):
        if ours.get(key, theirs.get(key)) != theirs.get(key, ours.get(key)):
            raise UserError(
                f"{name} has {key}={theirs[key]}, and {base.name} has {ours[key]}, so their weights do not correspond. "
                f"Save the base with the same {key}, and set model= to it."
            )
