"""What we hand VERL on a GPU node, checked by VERL without one."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf
from tiny import make_model

from tf_train.config.compose import compose_config, shipped_studies
from tf_train.config.schema import TRAINERS, Train
from tf_train.errors import UserError
from tf_train.runtime.machine import Machine
from tf_train.training import verl_config
from tf_train.training.job import Placement, TrainerJob
from tf_train.training.optimiser import describe_optimiser
from tf_train.training.placement import place
from tf_train.training.plan import plan_phases
from tf_train.training.verl_config import build_config

NODE = Machine(gpus=8, cores=64)
pytestmark = [pytest.mark.verl, pytest.mark.filterwarnings("ignore::UserWarning")]


def plan_of(*keys):
    return plan_phases(compose_config(["train.data=gsm8k", *keys])[0])[0]


def job_of(model, tmp_path, *keys):
    return TrainerJob(str(tmp_path), plan_of(*keys), Placement("cuda", 8, 8), {}, str(model), 0, 900)


def validate_sft(config):
    """VERL's SFT trainer checks its config by building these."""
    from verl.utils.config import omega_conf_to_dataclass

    return {name: omega_conf_to_dataclass(config[name]) for name in ("model", "engine", "optim", "checkpoint")}


def validate_grpo(config):
    from tf_train.training.trainers.grpo import validate

    if config.actor_rollout_ref.model.lora_rank and not find_spec("vllm"):
        # The last check of all asks vLLM whether it takes this rank.
        with pytest.raises(ValueError, match="vllm version None"):
            validate(config)
    else:
        validate(config)
    OmegaConf.resolve(config)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("study", sorted(set(shipped_studies()) - {"demo", "temporal_forgetting_released"}))
def test_every_shipped_study_passes_verls_validation(model, tmp_path, study, nodes):
    config = compose_config(
        [f"study={study}", *(["train.data=gsm8k"] if study in ("finetune", "remedies", "sft", "grpo") else [])]
    ).config
    for plan in (each for each in plan_phases(config) if each.method in ("sft", "grpo")):
        placement = place(plan, Machine(8, 64, nodes, "auto", 8, 64), config.train)
        assert placement.world_size == 8 * nodes
        built = build_config(
            TrainerJob(str(tmp_path), replace(plan, parent=0), placement, {}, str(model), plan.start, 1024)
        )
        {"sft": validate_sft, "grpo": validate_grpo}[plan.method](built)


def test_the_published_grpo_settings_reach_verl(model, tmp_path):
    config = build_config(job_of(model, tmp_path, "study=temporal_forgetting"))
    actor, rollout, data = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout, config.data
    assert (actor.optim.lr, data.train_batch_size, actor.ppo_mini_batch_size) == (1e-6, 128, 64)
    assert (rollout.n, rollout.temperature, rollout.prompt_length, rollout.response_length) == (8, 0.6, 1024, 8192)
    assert (actor.use_kl_loss, actor.kl_loss_coef, actor.kl_loss_type) == (True, 0.001, "low_var_kl")


@pytest.mark.parametrize("rank", [0, 32])
def test_sft_passes_verls_validation(model, tmp_path, rank):
    job = job_of(model, tmp_path, "study=sft", f"train.lora_rank={rank}", "train.verl.sft.optim.weight_decay=0.3")
    built = validate_sft(build_config(job))
    assert (built["model"].lora_rank, built["optim"].weight_decay) == (rank, 0.3)
    assert (built["engine"].strategy, built["engine"].mixed_precision) == ("fsdp2", None)
    assert built["checkpoint"].save_lora_only == (rank > 0)
    assert job.save_dtype == ("float32" if rank else "bfloat16")


@pytest.mark.parametrize("rank", [0, 32])
def test_grpo_passes_verls_validation(model, tmp_path, rank):
    from verl.utils.config import omega_conf_to_dataclass

    config = build_config(job_of(model, tmp_path, "study=grpo", f"train.lora_rank={rank}", "train.max_tokens=8192"))
    parts = config.actor_rollout_ref
    assert (parts.rollout.name, config.trainer.n_gpus_per_node, config.trainer.device) == ("vllm", 8, "cuda")
    assert omega_conf_to_dataclass(parts.rollout).max_model_len == parts.actor.ppo_max_token_len_per_gpu == 900 + 8192
    assert omega_conf_to_dataclass(parts.model).lora_rank == rank
    validate_grpo(config)


@pytest.mark.parametrize(("rank", "dtype"), [(0, "fp32"), (32, "bf16")])
def test_only_frozen_weights_are_held_in_16_bits(model, tmp_path, rank, dtype):
    sft, grpo = (build_config(job_of(model, tmp_path, f"study={each}", f"train.lora_rank={rank}")) for each in TRAINERS)
    assert (sft.engine.model_dtype, grpo.actor_rollout_ref.actor.fsdp_config.model_dtype) == (dtype, dtype)


@pytest.mark.parametrize(("kind", "expected"), [("llama", "flash_attention_2"), ("gpt_oss", None)])
def test_flash_attention_is_asked_only_of_a_model_that_takes_it(tmp_path, monkeypatch, kind, expected):
    monkeypatch.setattr(verl_config, "uses_flash_attention", lambda placement: True)
    config = build_config(job_of(make_model(tmp_path / "model", kind=kind), tmp_path, "study=sft"))
    assert config.model.override_config.attn_implementation == expected


@pytest.mark.parametrize("method", TRAINERS)
@pytest.mark.parametrize(
    "own",
    [
        {},
        {"lr_scheduler_type": "cosine", "lr_warmup_steps_ratio": 0.125, "min_lr_ratio": 0.1, "weight_decay": 0},
        {"warmup_style": "cosine", "lr_warmup_steps": 3, "lr_warmup_steps_ratio": 0.5, "grad_clip": 0.5},
        {"optimizer": "SGD", "override_optimizer_config.weight_decay": 0.2, "lr_warmup_steps": 2},
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_plan_describes_the_optimiser_that_verl_builds(model, tmp_path, method, own):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine import FSDPEngine

    section = "optim" if method == "sft" else "actor_rollout_ref.actor.optim"
    keys = [f"train.verl.{method}.{section}.{key}={value}" for key, value in own.items()]
    job = job_of(model, tmp_path, f"study={method}", "train.steps=100", "train.lr=0.002", *keys)
    config = omega_conf_to_dataclass(OmegaConf.select(build_config(job), section))
    engine = SimpleNamespace(optimizer_config=config, rank=1)
    optimiser = FSDPEngine._build_optimizer(engine, torch.nn.Linear(1, 1))
    (factor,) = FSDPEngine._build_lr_scheduler(engine, optimiser).lr_lambdas
    rates = [optimiser.defaults["lr"] * factor(step) for step in range(101)]
    warm_up = rates.index(max(rates))
    assert describe_optimiser(job).split(", ") == [
        f"{type(optimiser).__name__}: lr {max(rates):g}",
        "constant" if rates[-1] == max(rates) else f"cosine to {rates[-1]:g}",
        f"{warm_up} steps of warm-up" if warm_up else "no warm-up",
        f"weight decay {optimiser.defaults['weight_decay']:g}",
        f"gradient norm clipped to {config.clip_grad:g}",
    ]


def test_verls_validation_can_fail(model, tmp_path):
    from tf_train.training.trainers.grpo import validate

    bad = "train.verl.grpo.actor_rollout_ref.actor.use_dynamic_bsz=false"
    with pytest.raises(Exception, match="ppo_micro_batch_size"):
        validate(build_config(job_of(model, tmp_path, "study=grpo", bad)))


def test_the_batch_is_never_rounded_to_fit_the_gpus(capsys):
    assert place(plan_of("study=sft", "train.batch_size=32"), NODE, Train()) == Placement("cuda", 8, 8)
    assert capsys.readouterr().err == ""
    assert place(plan_of("study=sft", "train.batch_size=12"), NODE, Train()).processes == 6
    assert "so 6 of them train" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot share equally"):
        place(plan_of("study=sft", "train.batch_size=12"), NODE, Train(processes=8))


def test_a_step_of_sft_can_be_dealt_out_to_a_clusters_workers(model, tmp_path):
    import ray
    from tensordict import TensorDict
    from verl.single_controller.base.decorator import dispatch_nd_compute_dataproto
    from verl.single_controller.base.worker_group import WorkerGroup

    from tf_train.training.trainers.sft import SavesAfterSteps

    workers, trainer = WorkerGroup(resource_pool=None), SavesAfterSteps()
    workers._workers = [None, None]
    trainer._job, trainer._step = job_of(model, tmp_path, "study=sft"), 0
    trainer._train_batch = partial(dispatch_nd_compute_dataproto, [0, 1], 2, workers)
    with mock.patch.object(ray, "put", lambda value: value):
        (shares,), _ = trainer._start_step(TensorDict({"row": torch.arange(4)}, batch_size=4))
    assert [each["row"].tolist() for each in shares] == [[0, 1], [2, 3]]
