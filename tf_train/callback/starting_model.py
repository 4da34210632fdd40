"""The model that a trainer started from. It is a folder or a hub id, so that later commands find it too."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from tf_train import atomic
from tf_train.checkpoints.base_model import BaseModel, check_same_base, find_model, record_base, resolve_base
from tf_train.checkpoints.locations import step_in
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.tokenizer_files import chat_template, has_tokenizer
from tf_train.data.json_file import read_json
from tf_train.engines.hf.live import LiveModel
from tf_train.engines.hf.loading import is_quantized
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.terminal import say

# Any other, such as PiSSA, takes a part out of the base's weights. Loading the adapter does that again.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class StartingModel:
    def __init__(self, trainer: Any, live: LiveModel, run: RunFolder, dtype: str) -> None:
        self._live, self._run, self._dtype = live, run, dtype
        self._resumes, self._trainer_folder = trainer.state.global_step > 0, Path(trainer.args.output_dir).resolve()
        # As the trainer finds the one that it saves.
        given = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        self._tokenizer: Any = getattr(given, "tokenizer", given)
        adapters = getattr(trainer.model, "peft_config", {}).values()
        self._has_adapter = bool(adapters)
        self._rewrites_base = any(each.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE for each in adapters)

    def find(self, named: str | None) -> ModelUnderTest:
        base = self._named(named) if named else self._on_disk() or self._written()
        check_same_base(base, self._run)
        kept = self._run.tokenizer
        lacks_template = not chat_template(base.folder)
        if lacks_template and getattr(self._tokenizer, "chat_template", None) and not kept.exists():
            self._tokenizer.save_pretrained(partial := self._run.path / ".tokenizer")
            atomic.move(partial, kept)
        borrows = lacks_template and chat_template(kept)
        return ModelUnderTest(base, base.folder, kept if borrows else None, base_is_named=True)

    def _named(self, name: str) -> BaseModel:
        base = resolve_base(name, self._run)
        if (self._has_adapter or is_quantized(self._live.model)) and (difference := self._difference(base)):
            raise UserError(
                f"model={name} is not the model under the trained adapter: {difference}. Leave model= out, or name "
                "the one that is."
            )
        return base

    def _on_disk(self) -> BaseModel | None:
        recorded, config = self._run.state.base, self._live.model.config
        names = [(recorded.name, recorded.revision)] if recorded else []
        for name, commit in (*names, (config.name_or_path, getattr(config, "_commit_hash", None))):
            with suppress(UserError):
                if name and not self._is_checkpoint(Path(name)):
                    base = find_model(name, "model", commit)
                    if has_tokenizer(base.folder) and not self._difference(base):
                        return base
        return None

    def _is_checkpoint(self, path: Path) -> bool:
        """One of this trainer's, which it may delete, or the one that it resumes from."""
        is_numbered = path.is_dir() and step_in(path.name) is not None
        is_ours = self._trainer_folder in (path.resolve(), path.resolve().parent if is_numbered else None)
        return is_ours or (self._resumes and not self._has_adapter and (path / "trainer_state.json").exists())

    def _difference(self, base: BaseModel) -> str | None:
        """One that training does not explain, and neither do added tokens."""
        live, stored = self._live.tensors(), read_json(base.folder / "config.json")
        if bool(stored.get("quantization_config")) != is_quantized(self._live.model):
            return "only one of the two is quantised"
        if stored.get("model_type") != self._live.model.config.model_type:
            return f"it is of the kind {stored.get('model_type')}"
        if self._rewrites_base:
            return None
        tokens = stored.get("vocab_size") or stored.get("text_config", {}).get("vocab_size")
        for name, tensor in self._live.differences(base.folder, self._dtype):
            own = live.get(name)
            is_resized = own is not None and own.shape != tensor.shape and len(tensor) == tokens
            if own is None or not (is_resized or (self._resumes and own.requires_grad)):
                return f"{name} differs"
        return None

    def _written(self) -> BaseModel:
        """As for a model that was merged, rounded or quantised in memory. No file has these weights."""
        run, is_trained = self._run, any(each.requires_grad for each in self._live.tensors().values())
        name = self._live.model.config.name_or_path or "it"
        if run.is_scored and run.state.base:
            raise UserError(
                f"{run.path} holds a different run, of model={run.state.base.name}, and that model is gone or is not "
                "the one that is trained. Choose another out=, or say where it is now with model=."
            )
        if self._rewrites_base or (self._resumes and is_trained):
            raise UserError(
                f"the trainer no longer has the weights that it started from, and they are not found in {name}. "
                "Name that model: ForgettingCallback(model=...)."
            )
        if self._tokenizer is None:
            raise UserError("the trainer has no tokenizer to score with. Give it one: Trainer(processing_class=...).")
        say(f"No lasting folder holds the weights that training starts from, so they are saved in {run.base}.")
        for folder in (run.base, partial := run.path / ".base"):
            if folder.exists() and not (folder is partial or run.state_file.path.exists()):
                raise UserError(f"{run.path} holds {folder.name}, but no tf-train run. Choose another out=.")
            shutil.rmtree(folder, ignore_errors=True)
        self._live.save_without_adapter(partial)
        self._tokenizer.save_pretrained(partial)
        atomic.move(partial, run.base)
        record_base(base := find_model(str(run.base), "model"), run)
        return base
