"""The config that we hand VERL: its stock one, then our defaults, the user's keys, and the keys that are ours."""

from collections.abc import Callable, Collection
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from tf_train.config.keys import flatten
from tf_train.config.schema import TRAINERS, Phase, Train
from tf_train.config.stages import TrainingConfig
from tf_train.data.json_file import read_json_if_present
from tf_train.engines.vllm_options import device_options
from tf_train.errors import UserError
from tf_train.training.algorithms import ACTOR, LENGTH_PENALTY, MINI_BATCH, ROLLOUT, why_unread
from tf_train.training.job import Placement, TrainerJob
from tf_train.training.packing import PACKABLE
from tf_train.training.plan import TrainingPlan
from tf_train.training.verl_keys import check_choice, check_key, stock_config

CPU_ROLLOUT = "transformers"
AGENT_LOOP = "tf_train"
FLASH_ATTENTION = "flash_attention_2"
_QUEUE_STORES = "transfer_queue.backend.SimpleStorage.num_data_storage_units"
_STORES = {"cpu": 1, "cuda": 2}
_MAX_PROMPT_TOKENS = 1024
_USUAL_SFT_TOKENS = 2048
_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
# Beside the weights of a 7B model, a GPU of 24 GB has room for no more.
_SMALL_GPU_BYTES, _SMALL_GPU_TOKENS = 30 << 30, 2048
_ROLLOUTS = {"cpu": 4, "cuda": 8}
_FLOAT32 = {"param_dtype": "fp32", "reduce_dtype": "fp32", "buffer_dtype": "fp32"}


class Sections(NamedTuple):
    """Where a trainer's config keeps what both of VERL's trainers have."""

    model: str
    optim: str
    checkpoint: str
    engine: str
    micro_batch_tokens: str


SECTIONS = {
    "sft": Sections("model", "optim", "checkpoint", "engine", "data.max_token_len_per_gpu"),
    "grpo": Sections(
        "actor_rollout_ref.model",
        *(f"{ACTOR}.{name}" for name in ("optim", "checkpoint", "fsdp_config", "ppo_max_token_len_per_gpu")),
    ),
}
# For each key that only we may set: what the user sets instead, if anything, and its value.
_Reserved = dict[str, tuple[str | None, Callable[[TrainerJob], Any]]]


def _common_keys(method: str) -> _Reserved:
    model, optim, checkpoint, *_ = SECTIONS[method]
    return {
        f"{model}.path": (
            "model",
            lambda job: job.base_folder if job.plan.lora_rank else job.start_folder or job.base_folder,
        ),
        f"{model}.tokenizer_path": ("model", lambda _: None),
        f"{model}.hf_config_path": ("model", lambda _: None),
        f"{model}.trust_remote_code": (None, lambda _: False),
        f"{model}.custom_chat_template": ("train.chat_template", lambda _: None),
        f"{model}.lora_rank": ("train.lora_rank", lambda job: job.plan.lora_rank),
        f"{model}.lora.rank": ("train.lora_rank", lambda _: 0),
        f"{model}.lora_alpha": ("train.lora_alpha", lambda job: job.plan.lora_alpha),
        f"{model}.lora.alpha": ("train.lora_alpha", lambda job: job.plan.lora_alpha),
        f"{model}.lora_adapter_path": ("branch_from", lambda job: job.start_folder if job.plan.lora_rank else None),
        f"{optim}.lr": ("train.lr", lambda job: job.plan.lr),
        f"{optim}.total_training_steps": ("train.steps", lambda job: job.plan.steps),
        f"{checkpoint}.save_contents": (None, lambda _: ["model", "optimizer", "extra"]),
        f"{checkpoint}.load_contents": (None, lambda _: ["model", "optimizer", "extra"]),
        f"{checkpoint}.save_lora_only": ("train.lora_rank", lambda job: job.plan.lora_rank > 0),
        "data.train_files": ("train.data", lambda job: str(job.folder)),
        "data.train_max_samples": ("train.steps", lambda _: -1),
        "data.train_batch_size": ("train.batch_size", lambda job: job.plan.batch_size),
        "data.apply_chat_template_kwargs": ("train.template_args", lambda _: {}),
        "data.custom_cls.path": ("train.data", lambda _: "pkg://tf_train.training.trainers.verl_datasets"),
        "data.custom_cls.name": ("train.data", lambda job: f"{job.plan.method.title()}Dataset"),
        "trainer.total_training_steps": ("train.steps", lambda job: job.plan.steps),
        "trainer.total_epochs": ("train.steps", lambda _: 1),
        "trainer.save_freq": ("train.save_every", lambda _: -1),
        "trainer.test_freq": ("tasks", lambda _: -1),
        "trainer.default_local_dir": ("out", lambda job: str(job.folder)),
        "trainer.resume_mode": ("out", lambda job: "resume_path" if job.resume_folder else "disable"),
        "trainer.resume_from_path": ("out", lambda job: job.resume_folder),
        "trainer.device": ("train.device", lambda job: job.placement.device),
        "trainer.nnodes": ("ray_address", lambda job: job.placement.nodes),
        "trainer.n_gpus_per_node": ("train.processes", lambda job: job.placement.processes),
    }


_RESERVED: dict[str, _Reserved] = {
    "sft": _common_keys("sft")
    | {
        "engine.strategy": (None, lambda _: "fsdp2"),
        "data.val_files": ("tasks", lambda _: None),
        "data.messages_key": ("train.data", lambda _: "messages"),
        "data.max_length": ("train.max_tokens", lambda job: job.plan.max_tokens or job.longest_row),
        "data.truncation": ("train.max_tokens", lambda _: "right"),
        "trainer.seed": ("seed", lambda job: job.plan.seed),
        "engine.seed": ("seed", lambda job: job.plan.seed),
        "trainer.max_ckpt_to_keep": ("train.save_every", lambda _: None),
    },
    "grpo": _common_keys("grpo")
    | {
        f"{ACTOR}.strategy": (None, lambda _: "fsdp2"),
        "data.val_files": ("tasks", lambda job: str(job.folder)),
        "data.max_response_length": ("train.max_tokens", lambda job: job.plan.max_tokens),
        f"{ROLLOUT}.response_length": ("train.max_tokens", lambda job: job.plan.max_tokens),
        "data.prompt_key": ("train.data", lambda _: "prompt"),
        "data.shuffle": ("seed", lambda _: False),
        "data.seed": ("seed", lambda job: job.plan.seed),
        f"{ROLLOUT}.seed": ("seed", lambda job: job.plan.seed),
        f"{ACTOR}.data_loader_seed": ("seed", lambda job: job.plan.seed),
        f"{ROLLOUT}.name": ("train.rollout", lambda job: "vllm" if job.placement.rolls_out_on_vllm else CPU_ROLLOUT),
        f"{ROLLOUT}.agent.default_agent_loop": (None, lambda _: AGENT_LOOP),
        f"{ROLLOUT}.agent.agent_loop_config_path": (None, lambda job: str(job.folder / "agent_loop.yaml")),
        # Our vLLM servers open no HTTP port. Prometheus would find none, and disaggregation starts VERL's own servers.
        f"{ROLLOUT}.prometheus.enable": (None, lambda _: False),
        f"{ROLLOUT}.disaggregation.enabled": (None, lambda _: False),
        # The agent loop grades its own rollouts.
        "reward.num_workers": (None, lambda _: 0),
        "reward.custom_reward_function.path": ("train.reward", lambda _: None),
        "custom_reward_function.path": ("train.reward", lambda _: None),
        "reward.reward_model.enable": (None, lambda _: False),
        "trainer.use_v1": (None, lambda _: True),
        "trainer.v1.trainer_mode": (None, lambda _: "sync"),
        "trainer.val_before_train": ("tasks", lambda _: False),
        "trainer.max_actor_ckpt_to_keep": ("train.save_every", lambda _: None),
        "transfer_queue.enable": (None, lambda _: True),
    },
}


def check_user_keys(config: TrainingConfig, already: Collection[str] = ()) -> None:
    """Keys that are `already` the study's may go unread in one of its variants."""
    train = config.train
    sections: dict[str, Train | Phase] = {"train": train, **{f"phases.{n}": each for n, each in config.phases.items()}}
    for (section, settings), method in product(sections.items(), TRAINERS):
        prefix, own = f"{section}.verl.{method}.", flatten(getattr(settings.verl, method))
        around = [*config.phases.values()] if settings is train else []
        beside = [flatten(getattr(train.verl, method)) | flatten(getattr(e.verl, method)) for e in (settings, *around)]
        algorithms = [each.algorithm or train.algorithm for each in (settings, *around)]
        for key, value in own.items():
            for ours, (instead, _) in _RESERVED[method].items():
                if f"{key}.".startswith(f"{ours}."):
                    way_out = f"Use {instead}= instead." if instead else "Leave it out."
                    raise UserError(f"{prefix}{key} is set by tf-train. {way_out}")
            if not key.startswith(LENGTH_PENALTY):  # which VERL's own config lacks
                check_key(method, prefix, key, value)
            if not any(name.endswith("external_lib") for keys in beside for name in keys):  # it may register names
                check_choice(prefix, key, value)
            reasons = [why_unread(key, *phase) for phase in zip(beside, algorithms, strict=True)]
            if method == "grpo" and all(reasons) and key not in already:
                raise UserError(f"{prefix}{key} is not used: {reasons[0]}")


def token_limit(plan: TrainingPlan) -> int:
    """On the sequence in SFT, and on the prompt in GRPO. 0 is the model's context."""
    sft = plan.method == "sft"
    return plan.max_tokens if sft else _whole_number(plan, "data.max_prompt_length", _MAX_PROMPT_TOKENS)


def expected_longest(plan: TrainingPlan) -> int:
    """For estimates that come before the rows are tokenised."""
    return token_limit(plan) or _USUAL_SFT_TOKENS


def rollouts_a_prompt(plan: TrainingPlan, device: str) -> int:
    return _whole_number(plan, f"{ROLLOUT}.n", _ROLLOUTS[device])


def sequences_per_step(plan: TrainingPlan, device: str) -> int:
    """What one optimiser step divides among the processes."""
    return plan.batch_size if plan.method == "sft" else _mini_batch(plan) * rollouts_a_prompt(plan, device)


def grpo_cpus(plan: TrainingPlan, placement: Placement) -> int:
    """On a node: VERL reserves three beside each GPU, and its queue one for each of its actors."""
    return 3 * placement.processes + 1 + _whole_number(plan, _QUEUE_STORES, _STORES[placement.device])


def uses_flash_attention(placement: Placement) -> bool:
    return placement.device == "cuda" and find_spec("flash_attn") is not None


def build_config(job: TrainerJob) -> DictConfig:
    method = job.plan.method
    defaults = _common_defaults(job) | ({"data.num_workers": 0} if method == "sft" else _grpo_defaults(job))
    ours = {key: value(job) for key, (_, value) in _RESERVED[method].items()}
    if method == "grpo":
        ours[MINI_BATCH] = _mini_batch(job.plan)
    config = stock_config(method)
    for key, value in (defaults | job.plan.verl_keys | ours).items():
        OmegaConf.update(config, key, value, merge=False, force_add=True)
    return config


def _mini_batch(plan: TrainingPlan) -> int:
    """Never more than the batch, which VERL would pad up to it."""
    prompts = min(plan.batch_size, _whole_number(plan, MINI_BATCH, plan.batch_size))
    if plan.batch_size % prompts:
        raise UserError(f"train.batch_size={plan.batch_size} is no multiple of train.verl.grpo.{MINI_BATCH}={prompts}.")
    return prompts


def _whole_number(plan: TrainingPlan, key: str, default: int) -> int:
    value = plan.verl_keys.get(key, default)
    if type(value) is not int or value < 1:
        raise UserError(f"train.verl.{plan.method}.{key}={value} must be a whole number, 1 or more.")
    return value


def _common_defaults(job: TrainerJob) -> dict[str, Any]:
    sections, gpus = SECTIONS[job.plan.method], job.placement.device == "cuda"
    model, engines = sections.model, [sections.engine]
    if job.plan.method == "grpo":
        engines.append("actor_rollout_ref.ref.fsdp_config")
    architecture = read_json_if_present(Path(job.base_folder, "config.json"))  # a dry run may have no model
    flash = uses_flash_attention(job.placement) and _takes_flash_attention(architecture)
    defaults: dict[str, Any] = {
        # With None, transformers takes SDPA, or the model's own attention where SDPA cannot compute that.
        f"{model}.override_config.attn_implementation": FLASH_ATTENTION if flash else None,
        f"{model}.use_remove_padding": _packs(architecture.get("model_type"), flash),
        f"{model}.enable_gradient_checkpointing": gpus,
        sections.micro_batch_tokens: max(job.longest_sequence, _micro_batch_tokens(job.placement)),
        "trainer.logger": ["console", *job.loggers],
        "trainer.project_name": "tf-train",
        "trainer.experiment_name": f"{job.run.path.name}-{job.plan.name}",
    }
    heads = architecture.get("num_attention_heads") or architecture.get("n_head")
    if heads and "num_key_value_heads" not in architecture:  # VERL takes every model for one with grouped attention
        defaults[f"{model}.override_config.num_key_value_heads"] = heads
    for engine in [] if gpus else engines:
        defaults |= {f"{engine}.mixed_precision": _FLOAT32, f"{engine}.use_torch_compile": False}
    for engine in engines if job.plan.lora_rank else []:
        # Frozen weights need no more bits than the arithmetic reads of them. Our engine keeps the adapter in float32.
        arithmetic = job.plan.verl.get(f"{engine}.mixed_precision.param_dtype", "bf16" if gpus else "fp32")
        defaults[f"{engine}.model_dtype"] = arithmetic
    return defaults


def _micro_batch_tokens(placement: Placement) -> int:
    is_small = placement.gpu_bytes and placement.gpu_bytes < _SMALL_GPU_BYTES
    return _SMALL_GPU_TOKENS if is_small else _MICRO_BATCH_TOKENS[placement.device]


def _takes_flash_attention(config: dict[str, Any]) -> bool:
    """Some models, such as gpt-oss with its attention sinks, name the only later versions that they work with."""
    import transformers

    classes = filter(None, (getattr(transformers, name, None) for name in config.get("architectures") or ()))
    return all(
        each._supports_flash_attn and FLASH_ATTENTION in (each._compatible_flash_implementations or [FLASH_ATTENTION])
        for each in classes
    )


def _packs(model_type: str | None, flash: bool) -> bool:
    """VERL has patches of its own that pack the rows of Qwen3.5, for flash-attn."""
    if model_type == "gemma2":  # its eager attention would span the whole micro-batch
        return flash
    return model_type in PACKABLE or (flash and model_type in ("qwen3_5", "qwen3_5_moe"))


def _grpo_defaults(job: TrainerJob) -> dict[str, Any]:
    device = job.placement.device
    defaults: dict[str, Any] = {
        "data.max_prompt_length": _MAX_PROMPT_TOKENS,
        "data.dataloader_num_workers": 0,
        f"{ACTOR}.use_dynamic_bsz": True,
        f"{ROLLOUT}.n": _ROLLOUTS[device],
        f"{ROLLOUT}.tensor_model_parallel_size": 1,
        f"{ROLLOUT}.max_model_len": job.longest_sequence,
        # With the base already loaded, only the adapter has to travel at each step.
        f"{ROLLOUT}.load_format": "safetensors" if job.plan.lora_rank else "dummy",
        # Each of these is a process that imports torch.
        f"{ROLLOUT}.agent.num_workers": job.placement.processes if device == "cuda" else 1,
        _QUEUE_STORES: _STORES[device],
    }
    if job.placement.rolls_out_on_vllm:
        options = device_options(device == "cuda", adapters=job.plan.lora_rank > 0)
        defaults |= {f"{ROLLOUT}.engine_kwargs.vllm.{name}": value for name, value in options.items()}
    if device == "cpu":
        defaults[f"{ROLLOUT}.dtype"] = "float32"
        defaults[f"{ROLLOUT}.enable_sleep_mode"] = False  # it hands GPU memory over, through CUDA's allocator
    return defaults
