"""A recovery that needs no data: (1 - w) times the last checkpoint, plus w times an earlier one."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tf_train import atomic
from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import MANIFEST, step_folder, write_manifest
from tf_train.checkpoints.generation_config import write_generation_config
from tf_train.checkpoints.model_size import count_experts
from tf_train.checkpoints.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter
from tf_train.data.json_file import read_json
from tf_train.engines.hf.loading import load_model
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.training.plan import BlendPlan


def write_blend(plan: BlendPlan, step: int, base: BaseModel, run: RunFolder) -> None:
    weight, last = plan.weights[step - plan.start - 1], step_folder(run, plan.parent)
    earlier = step_folder(run, plan.toward) if plan.toward else None
    manifest, staging = read_json(last / MANIFEST), run.trainer / "blending"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        shutil.copytree(last, staging, ignore=shutil.ignore_patterns("*.safetensors*", MANIFEST))
        if is_adapter(last):
            experts = count_experts(read_json(base.folder / "config.json"))
            _blend_adapters({last: 1 - weight} | ({earlier: weight} if earlier else {}), experts, staging)
        else:
            _blend_models(last, earlier or base.folder, weight, manifest["dtype"], staging)
            taught = Renderer(base.folder).stop_tokens(bool(manifest.get("chat_template")))
            write_generation_config(staging, [last, earlier or base.folder], taught)
        own = {"step": step, "phase": plan.name, "kind": "blend", "method": "blend", "parent": plan.parent}
        write_manifest(staging, manifest | own | {"kl_reference": None, "toward": plan.toward, "weight": weight})
        atomic.move(staging, step_folder(run, step))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _blend_adapters(shares: dict[Path, float], experts: int, folder: Path) -> None:
    """Stacked factors multiply out to the sum of the updates. Averaged factors would not."""
    parts: dict[str, list[torch.Tensor]] = {}
    ranks: Counter[str] = Counter()  # of fused experts, whose alpha is in the same proportion as any other's
    rank = 0
    for source, share in shares.items():
        config = read_json(source / ADAPTER_CONFIG)
        rank += config["r"]
        ranks.update(config.get("rank_pattern") or {})
        for name, factor in load_file(source / ADAPTER_WEIGHTS).items():
            scale = share * config["lora_alpha"] / config["r"] if _is_b(name) else 1
            parts.setdefault(name, []).append(factor.float() * scale)
    stacked = {name: _stacked(name, factors, experts) for name, factors in parts.items()}
    save_file(stacked, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    config = read_json(folder / ADAPTER_CONFIG) | {"r": rank, "lora_alpha": rank}
    if ranks:
        config |= {"rank_pattern": dict(ranks), "alpha_pattern": dict(ranks)}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def _stacked(name: str, factors: list[torch.Tensor], experts: int) -> torch.Tensor:
    if _is_b(name):
        return torch.cat(factors, dim=1)
    # PEFT keeps the A of fused experts expert by expert, and their B rank by rank.
    groups = experts if re.search(r"\.experts\.(base_layer\.)*lora_A", name) else 1
    return torch.cat([each.unflatten(0, (groups, -1)) for each in factors], dim=1).flatten(0, 1)


def _is_b(name: str) -> bool:
    return ".lora_B" in name or ".lora_embedding_B" in name


@torch.no_grad()
def _blend_models(last: Path, earlier: Path, weight: float, dtype: str, folder: Path) -> None:
    """Through transformers, since a base may name or tie its tensors otherwise than our checkpoints do."""
    model, others = load_model(last, dtype), dict(load_model(earlier, "auto").named_parameters())
    for name, parameter in model.named_parameters():
        parameter.data = parameter.float().lerp(others[name].float(), weight).to(parameter.dtype)
    model.save_pretrained(folder)
