"""One of two processes that take a batch through our engine, as VERL builds it, and through plain transformers."""

import json
import os
import sys
from pathlib import Path

os.environ |= {"VERL_PLATFORM": "cpu", "VERL_USE_EXTERNAL_MODULES": "tf_train.training.trainers.cpu.platform"}
sys.path.append(str(Path(__file__).parents[1]))

import torch
from families import FAMILIES, make_family
from safetensors.torch import load_file
from tiny import load_plainly, make_adapter, make_model
from transformers import AutoModelForCausalLM
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import sft_loss

from tf_train.config.compose import compose_config
from tf_train.training.job import Placement, TrainerJob
from tf_train.training.plan import plan_phases
from tf_train.training.trainers.export import export_checkpoint
from tf_train.training.trainers.worker_setup import prepare_worker
from tf_train.training.verl_config import build_config

# For each process: the length of each row, and how many tokens at its end are learned.
ROWS = [[(60, 40), (5, 1), (7, 3), (6, 5), (4, 2), (9, 2)], [(8, 2), (8, 7), (9, 1), (8, 3), (10, 4), (8, 2)]]
MODELS = {"llama": {}, "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}}
MODELS["gpt_oss"] = {
    "head_dim": 8,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 5,
}  # has no SDPA
GPU_LORA = ["train.lora_rank=4", "train.verl.sft.engine.mixed_precision.param_dtype=bf16"]
TEMPERATURE = 0.7


def job_of(model, *more):
    keys = ["study=sft", "train.data=x", "train.verl.sft.model.enable_gradient_checkpointing=true"]
    (plan,) = plan_phases(compose_config([*keys, *more])[0])
    return TrainerJob(
        str(model), plan, Placement("cpu", 2, 1), {"name": str(model), "revision": None}, str(model), 0, 60
    )


def start_engine(job, adapter=None):
    config = build_config(job)
    config.model.lora_adapter_path = adapter and str(adapter)
    sections = [omega_conf_to_dataclass(config[name]) for name in ("model", "engine", "optim", "checkpoint")]
    sections[0].model_type = "language_model"
    engine = EngineRegistry.new("language_model", "fsdp2", *sections)
    engine.initialize()
    return engine


def nested(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def with_entropy_bonus(model_output, data, dp_group):
    """As in GRPO, where the mask covers the response alone."""
    rows = zip(
        model_output["log_probs"].unbind(), model_output["entropy"].unbind(), data["loss_mask"].unbind(), strict=True
    )
    total = sum((log_probs + entropy)[-len(mask) - 1 : -1].sum() for log_probs, entropy, mask in rows)
    return -total / data["batch_num_tokens"] * data["dp_size"], {}


def loss_alone(model, tokens, grpo):
    total = 0
    for row, (_, learned) in zip(tokens[0] + tokens[1], ROWS[0] + ROWS[1], strict=True):
        logits = model(row[None], use_cache=False).logits[0, -learned - 1 : -1] / TEMPERATURE
        following = torch.distributions.Categorical(logits=logits)
        total -= (following.log_prob(row[-learned:]) + grpo * following.entropy()).sum()
    return total / sum(learned for _, learned in ROWS[0] + ROWS[1])


def tokens_and_batch(engine, rank, grpo):
    torch.manual_seed(1)
    tokens = [[torch.randint(7, 100, (length,)) for length, _ in rows] for rows in ROWS]
    for first, *others in tokens:  # as a prompt's rollouts do, and into the tokens that are learned
        for row in others[::2]:
            row[:5] = first[:5]
    masks = [torch.tensor([0] * (0 if grpo else length - learned) + [1] * learned) for length, learned in ROWS[rank]]
    positions = (torch.arange(length) for length, _ in ROWS[rank])
    batch = tensordict_utils.get_tensordict(
        {"input_ids": nested(tokens[rank]), "position_ids": nested(positions), "loss_mask": nested(masks)},
        {"use_remove_padding": engine.use_remove_padding, "use_dynamic_bsz": True, "max_token_len_per_gpu": 400}
        | {"temperature": TEMPERATURE, "calculate_entropy": grpo},
    )
    return tokens, batch


def mean_loss(output):
    loss = torch.tensor(sum(output["loss"]) / 2)
    torch.distributed.all_reduce(loss)
    return loss.item()


def compare(engine, folder, rank, grpo):
    tokens, batch = tokens_and_batch(engine, rank, grpo)
    made, read = [], []
    reading = engine.module.get_input_embeddings().register_forward_hook(
        lambda *call: read.append(call[2].shape[:-1].numel())
    )
    hook = engine.module.lm_head.register_forward_hook(lambda *call: made.append(call[2].shape[:-1].numel()))
    with engine.train_mode():
        output = engine.forward_backward_batch(batch, with_entropy_bonus if grpo else lambda **k: sft_loss(None, **k))
        ours = {name: parameter.grad.full_tensor() for name, parameter in engine.module.named_parameters()}
    hook.remove()
    reading.remove()
    plain = AutoModelForCausalLM.from_pretrained(folder)
    (expected := loss_alone(plain, tokens, grpo)).backward()
    return {
        "packed": engine.use_remove_padding,
        "loss": mean_loss(output),
        "loss_alone": expected.item(),
        "gradient_error": max((ours[name] - each.grad).abs().max().item() for name, each in plain.named_parameters()),
        "largest_gradient": max(each.abs().max().item() for each in ours.values()),
        "logits": sum(made),
        "computed": sum(read),
        "distinct": len({tuple(row[: end + 1].tolist()) for row in tokens[rank] for end in range(len(row))}),
        "tokens": sum(length for length, _ in ROWS[rank]),
        "learned": sum(learned for _, learned in ROWS[rank]),
    }


def precision(engine, folder, adapter):
    """Of LoRA as it is set up on GPUs, where it goes on from an `adapter`."""
    model, plain = engine.module, dict(AutoModelForCausalLM.from_pretrained(folder).named_buffers())
    held = {name.replace(".default", ""): each.full_tensor() for name, each in model.named_parameters()}
    saved = load_file(adapter / "adapter_model.safetensors")
    return {
        "frozen": sorted({str(each.dtype) for each in model.parameters() if not each.requires_grad}),
        "adapter_is_exact": all(held[name].equal(each) for name, each in saved.items()),
        "exact_buffers": [name for name, each in model.get_base_model().named_buffers() if each.equal(plain[name])],
    }


def train_and_export(base, saved, rank, *keys):
    """The losses of two steps, and those that plain transformers gives the base and the checkpoint between them."""
    job = job_of(base, "train.lr=0.01", *keys)
    engine, losses = start_engine(job), []
    for step in (1, 2):
        tokens, batch = tokens_and_batch(engine, rank, grpo=False)
        with engine.train_mode():
            losses.append(mean_loss(engine.train_batch(batch, lambda **k: sft_loss(None, **k))))
        if step == 1:
            export_checkpoint(engine.module, job, saved)
    with torch.no_grad():
        plain = [loss_alone(load_plainly(base, each), tokens, grpo=False).item() for each in (base, saved)]
    return {"losses": losses, "plain": plain}


def main(scratch, rank):
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    prepare_worker(0)
    cases = []
    for kind, settings in MODELS.items():
        folder = make_model(scratch / f"{kind}-{rank}", kind=kind, **settings)
        engine = start_engine(job_of(folder))
        cases += [{"kind": kind, **compare(engine, folder, rank, grpo)} for grpo in (False, True)]
    folder = scratch / f"llama-{rank}"
    adapter = make_adapter(scratch / f"adapter-{rank}", folder, seed=0)
    lora = precision(start_engine(job_of(folder, *GPU_LORA), adapter), folder, adapter)
    families = {}
    for family in FAMILIES:
        base = make_family(scratch / f"{family}-base-{rank}", family)
        for method, keys in {"full": [], "lora": ["train.lora_rank=4"]}.items():
            families[f"{family} {method}"] = train_and_export(base, scratch / family / method, rank, *keys)
    if rank == 0:
        (scratch / "families.json").write_text(json.dumps(families))
        (scratch / "lora.json").write_text(json.dumps(lora))
        (scratch / "cases.json").write_text(json.dumps(cases))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
