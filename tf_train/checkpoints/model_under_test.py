"""What a sweep is of: the checkpoints that were asked for, and the model that gives step 0 and the prompts."""

import time
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from tf_train.checkpoints.base_model import BaseModel, resolve_base
from tf_train.checkpoints.lineage import check_descent, named_base, readable_layouts
from tf_train.checkpoints.locations import locate, source_run
from tf_train.checkpoints.tokenizer_files import chat_template, has_tokenizer
from tf_train.config.stages import SweepConfig
from tf_train.errors import UserError
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.terminal import say

_SECONDS_BETWEEN_LOOKS = 1.0


@dataclass(frozen=True)
class ModelUnderTest:
    base: BaseModel | None  # full checkpoints need none, and there may then be no step 0
    prompting: Path  # the folder whose tokenizer, template and config serve a checkpoint that has none of its own
    chat: Path | None = None  # a checkpoint's tokenizer and template, where `prompting` has no template
    base_is_named: bool = False  # by this command, which then overrides any base that an adapter names
    overridden_bases: tuple[str, ...] = ()  # adapters name these, and an earlier command overrode them

    @property
    def chat_tokenizer(self) -> Path | None:
        return self.chat if self.chat and has_tokenizer(self.chat) else None

    @property
    def template_folder(self) -> Path:
        """Whose chat template, if it has one, step 0 is scored with."""
        return self.chat or self.prompting

    @property
    def tokenizer_folder(self) -> Path:
        """Whose tokenizer goes with that template."""
        return self.chat_tokenizer or self.prompting

    def chat_renderer(self) -> Renderer:
        """For prompts with a template."""
        renderer = Renderer(self.prompting, self.chat_tokenizer)
        if self.chat and not self.chat_tokenizer:
            renderer.tokenizer.chat_template = chat_template(self.chat)
        return renderer

    def as_kept_in(self, run: RunFolder) -> "ModelUnderTest":
        """With the run's own copy of any tokenizer that came from a checkpoint, which its trainer may delete."""
        prompting = self.prompting if self.base else run.tokenizer
        return replace(self, prompting=prompting, chat=run.tokenizer if self.chat else None)

    @classmethod
    def of_base(cls, base: BaseModel) -> "ModelUnderTest":
        return cls(base, base.folder)

    @classmethod
    def find(cls, config: SweepConfig, run: RunFolder, base_is_named: bool = False) -> "ModelUnderTest":
        model = cls._find(config, run)
        chat = _trained_template(config, run) if model.base and not chat_template(model.prompting) else None
        overridden = tuple(run.state.evaluation.sweep.overridden_bases)
        return replace(model, chat=chat, base_is_named=base_is_named, overridden_bases=overridden)

    @classmethod
    def _find(cls, config: SweepConfig, run: RunFolder) -> "ModelUnderTest":
        source = source_run(config.checkpoints, run)
        known = source.state.base if source else None
        if name := config.model or (known.name if known else None):
            return cls.of_base(resolve_base(name, run, run.state.base or known))
        if run.tokenizer.exists():
            return cls(None, run.tokenizer)
        if not config.checkpoints:
            raise UserError("model is not set. Add model=Qwen/Qwen2.5-7B, for example, or checkpoints=.")
        deadline = time.monotonic() + 60 * config.eval.watch_minutes * config.eval.watch
        if config.eval.watch and not locate(config.checkpoints, run, may_be_empty=True):
            say(f"Waiting for the first checkpoint in {config.checkpoints}.")
        while True:
            try:
                return cls._from_checkpoints(config, run)
            except UserError:
                locations = locate(config.checkpoints, run, may_be_empty=True) if config.eval.watch else {}
                # Once there is a second checkpoint, the first is no longer being written.
                if time.monotonic() >= deadline or len(locations) > 1:
                    raise
            stop_request.honour()
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    @classmethod
    def _from_checkpoints(cls, config: SweepConfig, run: RunFolder) -> "ModelUnderTest":
        locations = list(locate(config.checkpoints, run).values())
        if not (first := next(readable_layouts(locations, config.eval.allow_pickle), None)):
            first = locations[0].layout(config.eval.allow_pickle)  # none can be read, so this raises the cause
        if named := named_base(first):
            try:
                return cls.of_base(resolve_base(named.name, run, named))
            except UserError as error:
                raise UserError(f"{first.name} names its base, but {str(error).rstrip('.')}. Set model=.") from None
        check_descent(first, None)
        if not first.config or not has_tokenizer(first.folder):
            lacking = "tokenizer" if first.config else "config.json"
            raise UserError(f"{first.name} has no {lacking}. Set model= to the model that training started from.")
        return cls(None, first.folder)


def _trained_template(config: SweepConfig, run: RunFolder) -> Path | None:
    """The folder with the first checkpoint's chat template, or else with the last one's."""
    if run.tokenizer.exists():
        return run.tokenizer if chat_template(run.tokenizer) else None
    if source_run(config.checkpoints, run):  # tf-train trains with the base's
        return None
    locations = list(locate(config.checkpoints, run, may_be_empty=True).values())
    for order in (locations, locations[:0:-1]):
        for layout in islice(readable_layouts(order, config.eval.allow_pickle), 1):
            if chat_template(layout.tokenizer):
                return layout.tokenizer
    return None
