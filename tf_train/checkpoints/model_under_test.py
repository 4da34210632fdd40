"""What a sweep is of: the checkpoints that were asked for, and the model that gives step 0 and the prompts."""

import time
from dataclasses import dataclass
from pathlib import Path

from tf_train.checkpoints.base_model import BaseModel, resolve_base
from tf_train.checkpoints.layouts import read_layout
from tf_train.checkpoints.lineage import named_base, readable
from tf_train.checkpoints.locations import locate, source_run
from tf_train.config.stages import SweepConfig
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import stop_request
from tf_train.terminal import say

_SECONDS_BETWEEN_LOOKS = 1.0


@dataclass(frozen=True)
class ModelUnderTest:
    base: BaseModel | None  # full checkpoints need none, and there may then be no step 0
    prompting: Path  # the folder whose tokenizer, template and config serve every checkpoint

    @classmethod
    def of_base(cls, base: BaseModel) -> "ModelUnderTest":
        return cls(base, base.folder)

    @classmethod
    def find(cls, config: SweepConfig, run: RunFolder) -> "ModelUnderTest":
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
                if time.monotonic() >= deadline or len(locations) > 1:  # then the first one was whole
                    raise
            stop_request.honour()
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    @classmethod
    def _from_checkpoints(cls, config: SweepConfig, run: RunFolder) -> "ModelUnderTest":
        locations = list(locate(config.checkpoints, run).values())
        if not (first := next(readable(locations, config.eval.allow_pickle), None)):
            first = read_layout(locations[0].place, config.eval.allow_pickle)  # says why
        if named := named_base(first):
            try:
                return cls.of_base(resolve_base(named.name, run, named))
            except UserError as error:
                raise UserError(f"{first.name} names its base, but {str(error).rstrip('.')}. Set model=.") from None
        if first.rank:
            raise UserError(f"{first.name} is an adapter, and does not name its base. Set model=.")
        if not any(first.folder.glob("tokenizer*")):
            raise UserError(f"{first.name} has no tokenizer. Set model= to the model that training started from.")
        return cls(None, first.folder)
