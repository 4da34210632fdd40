"""What the callback refuses, before the first step is trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from tf_train.checkpoints.transformers_faults import OLMO3_MENDED_IN, installed_transformers
from tf_train.checkpoints.weights import checked_adapter_config
from tf_train.config.checks import require
from tf_train.config.compose import compose_keywords
from tf_train.config.keys import is_read, refuse_unread_keys
from tf_train.config.schema import PER_TASK
from tf_train.engines.hf.live import LiveModel
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder

_EVAL = {*PER_TASK, "per_task", "run_code", "engine", "dtype", "steps", "every"}
_READ = {"out", "tasks", "trust_tasks", "model", "data_dir", "seed", "description", "report", "compare"}
_READ |= {f"eval.{name}" for name in _EVAL}


def check_keys(keys: Mapping[str, Any], stop: object) -> None:
    request = compose_keywords(keys)
    config = request.config
    refuse_unread_keys("ForgettingCallback", request.given, _READ)
    RunFolder(require(config.out or None, "out", "runs/first")).check_is_ours()
    if not isinstance(stop, bool):
        raise UserError(f"stop={stop!r} must be True or False. With True, every task in tasks= is guarded.")
    if request.names("tasks") and not config.tasks:
        raise UserError("tasks is empty. Name some, or leave it out for the default ones.")
    if config.eval.engine not in (None, "transformers"):
        raise UserError(
            f"eval.engine={config.eval.engine} would need its own copy of the weights. Leave it out: the callback "
            "scores with transformers."
        )
    asks = (config.eval.until_decided, *(own.get("until_decided") for own in config.eval.per_task.values()))
    if any(asks) and any(is_read(key, {"eval.until_decided"}) for key in request.given):
        raise UserError(
            "eval.until_decided returns to each checkpoint for more problems, and by then the trainer has moved on. "
            "Leave it out. eval.limit scores fewer problems."
        )


def check_trainer(trainer: Any) -> None:
    """Every process finds the same."""
    args, model = trainer.args, LiveModel(trainer.model).model
    instead = f"Run `tf-train eval checkpoints={args.output_dir} eval.watch=true model=BASE out=RUN` beside training."
    parameters = list(trainer.model.parameters())
    if trainer.is_fsdp_enabled or any(isinstance(each, DTensor) or hasattr(each, "ds_id") for each in parameters):
        raise UserError(
            "ForgettingCallback needs the whole model in one process, and FSDP, ZeRO-3 or tensor parallelism "
            f"shards it. {instead}"
        )
    if odd := {each.device.type for each in parameters} - {"cpu", "cuda"}:
        raise UserError(f"ForgettingCallback scores on a CPU or with CUDA, and weights are on {odd.pop()}. {instead}")
    if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
        raise UserError(f"ForgettingCallback scores causal language models, and {type(model).__name__} is none.")
    if getattr(model, "quantization_method", None) and not getattr(model, "is_loaded_in_4bit", False):
        raise UserError(
            f"ForgettingCallback shares quantised weights only where bitsandbytes holds them in 4 bits. {instead}"
        )
    if model.config.model_type == "olmo3" and installed_transformers() < OLMO3_MENDED_IN:
        raise UserError(
            f"before {OLMO3_MENDED_IN}, transformers computes Olmo 3 wrongly, and mending that for scoring would "
            "change your training. Upgrade transformers."
        )
    if args.save_strategy == "no":
        raise UserError('ForgettingCallback scores at each save, and save_strategy is "no". Set "steps" or "epoch".')
    if trainer.state.is_hyper_param_search:
        raise UserError("a run folder holds one training, and a hyperparameter search has many. Remove the callback.")
    _check_adapters(trainer.model)


def _check_adapters(model: Any) -> None:
    if not (configs := getattr(model, "peft_config", None)):
        return
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    saved = ["default"] if "default" in configs else [name for name in configs if name != "ref"]  # that is TRL's
    if list(active) != saved or saved[1:]:
        raise UserError(
            f"the active adapters are {', '.join(active)}, and a checkpoint is read as {' or '.join(saved)}. "
            "Train one adapter, and merge or delete the others."
        )
    checked_adapter_config(configs[saved[0]].to_dict(), "the trained model")


def check_folders(run: RunFolder, trainer_folder: Path) -> None:
    if trainer_folder.resolve() in (run.path, *run.parts()):
        raise UserError(
            f"out={run.path} and the trainer's output_dir={trainer_folder} would write the same files. "
            f"Choose another out=, such as {trainer_folder / 'forgetting'}."
        )
