"""A weighted mean of checkpoints: the last one with an earlier one, or the last few in equal shares."""

import json
import math
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from tf_train import atomic
from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import MANIFEST, coarser, dtypes_served, step_folder, write_manifest
from tf_train.checkpoints.model_size import count_experts
from tf_train.checkpoints.tokenizer_files import write_generation_config
from tf_train.checkpoints.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter
from tf_train.data.json_file import read_json
from tf_train.digest import derive_seed
from tf_train.engines.hf.loading import load_model
from tf_train.errors import RunError
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.training.plan import BlendPlan
from tf_train.training.rounding import in_pieces, neighbours, round_at_random

# For Bernstein's inequality: chance alone refuses fewer than one blend in a billion.
_LOG_ODDS = math.log(2e9)


def write_blend(plan: BlendPlan, step: int, base: BaseModel, run: RunFolder, sweep_dtype: str) -> None:
    """Full weights are blended as a sweep in `sweep_dtype` loads them, so that it has nothing left to round."""
    shares = {step_folder(run, each) if each else base.folder: share for each, share in plan.shares(step).items()}
    last = step_folder(run, plan.parent)
    manifest, staging = read_json(last / MANIFEST), run.trainer / "blending"
    own = {"step": step, "phase": plan.name, "kind": "blend", "method": "blend", "parent": plan.parent}
    own |= {"kl_reference": None, "toward": plan.toward, "weight": plan.shares(step).get(plan.toward)}
    own |= {"method": "average", "toward": None, "averaged": plan.averaged} if plan.averaged else {}
    shutil.rmtree(staging, ignore_errors=True)
    try:
        shutil.copytree(last, staging, ignore=shutil.ignore_patterns("*.safetensors*", MANIFEST))
        if is_adapter(last):
            experts = count_experts(read_json(base.folder / "config.json"))
            _blend_adapters({each: share for each, share in shares.items() if each != base.folder}, experts, staging)
        else:
            dtype = coarser(manifest["dtype"], sweep_dtype)
            # A blend of a blend must not draw the same numbers again.
            seed = derive_seed("blend", plan.parent)
            if plan.averaged:
                _average_models([*shares], dtype, seed, staging)
            else:
                other, weight = [*shares.items()][1]
                _blend_models(last, other, weight, dtype, seed, staging)
                _check_share(last, other, weight, dtype, staging)
            taught = Renderer(base.folder).stop_tokens(bool(manifest.get("chat_template")))
            write_generation_config(staging, [*shares], taught)
            own |= {"dtype": dtype, "serves": dtypes_served(manifest["dtype"], dtype)}
        write_manifest(staging, manifest | own)
        _publish(staging, step_folder(run, step))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: Path, folder: Path) -> None:
    """A blend that is replaced serves no dtype meanwhile. So after a crash it is not scored, and is written again."""
    if not (folder / MANIFEST).exists():
        return atomic.move(staging, folder)
    write_manifest(folder, read_json(folder / MANIFEST) | {"serves": []})
    for path in list(folder.glob("*.safetensors*")):
        path.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST):
        atomic.move(path, folder / path.name)
    return None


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


def _weights(model: Any) -> dict[str, torch.Tensor]:
    return {name: parameter.data.contiguous() for name, parameter in model.named_parameters()}


def _blend_models(last: Path, earlier: Path, weight: float, dtype: str, seed: int, folder: Path) -> None:
    """Through transformers, since a base may name or tie its tensors otherwise than our checkpoints do."""
    model, others = load_model(last, dtype), _weights(load_model(earlier, dtype))
    random = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.contiguous()
        for ours, theirs in in_pieces(parameter.data, others.pop(name)):
            ours.copy_(round_at_random(ours.double().lerp(theirs.double(), weight), ours.dtype, random))
    model.save_pretrained(folder)


def _average_models(sources: list[Path], dtype: str, seed: int, folder: Path) -> None:
    """One at a time. Summing their differences from the first keeps float32 exact enough for an RL step's update."""
    model, random = load_model(sources[0], dtype), torch.Generator().manual_seed(seed)
    sums = {name: torch.zeros(parameter.shape) for name, parameter in model.named_parameters()}
    for source in sources[1:]:
        others = _weights(load_model(source, dtype))
        for name, parameter in model.named_parameters():
            sums[name] += others.pop(name).float() - parameter.data.float()
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.contiguous()
        for ours, differences in in_pieces(parameter.data, sums.pop(name)):
            ours.copy_(round_at_random(ours.double() + differences.double() / len(sources), ours.dtype, random))
    model.save_pretrained(folder)


def _check_share(last: Path, earlier: Path, weight: float, dtype: str, folder: Path) -> None:
    """Load the blend as a sweep does, and project it onto the update from `earlier` to `last`."""
    models = [_weights(load_model(each, dtype)) for each in (folder, last, earlier)]
    whole = excess = variance = widest = 0.0
    for name in models[0]:
        for pieces in in_pieces(*(model[name] for model in models)):
            written, end, start = (piece.double() for piece in pieces)
            exact, update = end.lerp(start, weight), end - start
            below, above = neighbours(exact, pieces[0].dtype)
            whole += float(update.square().sum())
            excess += float(((written - exact) * update).sum())
            variance += float(((exact - below) * (above - exact) * update.square()).sum())
            widest = max(widest, float(((above - below) * update).abs().max()))
    chance = math.sqrt(2 * _LOG_ODDS * variance) + 2 / 3 * _LOG_ODDS * widest
    if abs(excess) > chance:
        raise RunError(
            f"the blend of {weight:g} keeps {1 - weight + excess / whole:.3f} of the update of {last} in {dtype}, "
            f"and should keep {1 - weight:g}, give or take {chance / whole:.1g}. It was not saved. This is a bug in "
            "tf-train or in a library: please report it, and leave the blend phase out meanwhile."
        )
