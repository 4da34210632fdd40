"""Put an adapter on a model through PEFT, which at most warns of a tensor that it leaves unused."""

import re
import warnings
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from tf_train.checkpoints.tensor_names import (
    PEFT_PREFIX,
    TEXT_PREFIXES,
    has_vision_variant,
    is_tower,
    text_prefix,
    with_text_prefix,
)
from tf_train.checkpoints.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tf_train.data.json_file import read_json
from tf_train.errors import UserError, first_line

Tensors = Mapping[str, torch.Tensor]

_WRAPPER = re.compile(r".+\.(modules_to_save|original_module|token_adapter)(?=\.)")


class TensorMismatch(Exception):
    def __init__(self, names: list[str]) -> None:
        self.names = sorted(name.replace(".default", "") for name in names)


def read_adapter(folder: Path) -> tuple[dict[str, Any], Tensors]:
    return read_json(folder / ADAPTER_CONFIG), load_file(folder / ADAPTER_WEIGHTS)


def renamed_for(model: Any, tensors: Tensors) -> Tensors:
    """An adapter of a vision wrapper fits its text model, and the other way round. Text never meets a tower."""
    if not has_vision_variant(model.config.to_dict()):
        return tensors
    prefix = text_prefix(model.state_dict())
    return {with_text_prefix(name, prefix): tensor for name, tensor in tensors.items() if not is_tower(name)}


def attach_adapter(model: Any, config: Mapping[str, Any], tensors: Tensors) -> Any:
    """`model` is changed, also where this fails."""
    from peft import LoraConfig, __version__, get_peft_model, set_peft_model_state_dict

    if __version__.startswith("0.19.") and any(".experts." in name for name in tensors):
        raise UserError(f"PEFT {__version__} misreads adapters of experts. Run `pip install 'peft>=0.20'`.")
    lora = LoraConfig.from_peft_type(**{**config, "base_model_name_or_path": None, "inference_mode": True})
    if has_vision_variant(model.config.to_dict()):
        _retarget(lora, model, tensors)
    tensors = renamed_for(model, tensors)
    _resize_embeddings(model, tensors)
    frozen = {PEFT_PREFIX + name: tensor.shape for name, tensor in model.state_dict().items()}
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(model, lora)
        try:
            loading = set_peft_model_state_dict(adapted, dict(tensors))
        except KeyError as error:  # one of modules_to_save
            raise TensorMismatch([error.args[0]]) from None
        except RuntimeError as error:
            if misshapen := re.findall(r"size mismatch for (\S+):", str(error)):
                raise TensorMismatch(misshapen) from None
            raise

    def is_spare_copy(name: str) -> bool:
        """With the embeddings, PEFT saves all that their wrappers hold, and reads only a part of it."""
        if wrapper := _WRAPPER.match(name):
            return wrapper[0] in modules
        return name in tensors and frozen.get(name.replace(".base_layer.", ".")) == tensors[name].shape

    modules = {name for name, _ in adapted.named_modules(remove_duplicate=False)}
    unused = [name for name in loading.unexpected_keys if not is_spare_copy(name)]
    if odd := unused or [name for name in loading.missing_keys if ".lora_" in name]:
        raise TensorMismatch(odd)
    return adapted.eval()


@torch.no_grad()
def merged(adapted: Any, name: str) -> Any:
    """The plain model with the adapter merged into it. `adapted` is used up."""
    seen: set[int] = set()
    for module in adapted.modules():
        # An update to the embeddings would otherwise change a tied output layer too, and the other way round.
        if (weight := dict(module.named_parameters(recurse=False)).get("weight")) is not None:
            if id(weight) in seen:
                module.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
            seen.add(id(weight))
    config = deepcopy(adapted.config)  # PEFT unties it
    try:
        with warnings.catch_warnings(action="ignore"):
            model = adapted.merge_and_unload()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{name}: PEFT cannot merge this adapter: {first_line(error).rstrip('.')}. Serve it beside its base model."
        ) from None
    tie_if_equal(model, config)
    return model


def tie_if_equal(model: Any, config: Any) -> None:
    """Where `config` ties the output layer to the embeddings and the two differ, a loader would drop one of them."""
    if not getattr(config, "tie_word_embeddings", False):
        return
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    is_same = head.weight.equal(embedding.weight)
    if is_same:
        head.weight = embedding.weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_same


def _resize_embeddings(model: Any, tensors: Tensors) -> None:
    """Only if the adapter stores both layers whole, since added rows start as random numbers that nothing records."""
    paths = {module: PEFT_PREFIX + name for name, module in model.named_modules()}
    rows = []
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        whole = re.compile(rf"{re.escape(paths.get(layer, ''))}(\.token_adapter)?(\.base_layer)?\.weight")
        rows.append(next((len(tensor) for name, tensor in tensors.items() if whole.fullmatch(name)), None))
    if rows[0] and rows[0] == rows[1] != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows[0], mean_resizing=False)


def _retarget(lora: Any, model: Any, tensors: Tensors) -> None:
    """Make the config name this model's modules one by one, since its patterns were written for other names."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    modules = [name for name, _ in model.named_modules() if name and not is_tower(name)]
    ours = text_prefix(model.state_dict())
    adapted = {with_text_prefix(name, ours).removeprefix(PEFT_PREFIX).partition(".lora_")[0] for name in tensors}

    def targets(prefix: str) -> set[str]:
        return {name for name in modules if check_target_module_exists(lora, with_text_prefix(name, prefix))}

    # transformers saves the tensors under its old names, and the config under its new ones.
    theirs = max((text_prefix(tensors), *TEXT_PREFIXES), key=lambda prefix: len(targets(prefix) & adapted))
    their_names = {name: with_text_prefix(name, theirs) for name in modules}
    if lora.target_modules == "all-linear":
        lora.exclude_modules = {name for name, _ in model.named_modules() if is_tower(name)}
    else:
        lora.target_modules, lora.exclude_modules = targets(theirs), None
        lora.layers_to_transform = lora.layers_pattern = None
    if endings := tuple(f".{name}" for name in lora.modules_to_save or ()):
        lora.modules_to_save = [name for name in modules if f".{their_names[name]}".endswith(endings)]
    if lora.target_parameters:
        lora.target_parameters = [with_text_prefix(name, ours) for name in lora.target_parameters]
    for field in ("rank_pattern", "alpha_pattern"):
        values = getattr(lora, field) or {}
        keys = {name: get_pattern_key(list(values), their_names[name]) for name in modules}
        # PEFT takes the first pattern that matches. The old ones still serve target_parameters.
        setattr(lora, field, {re.escape(name): values[key] for name, key in keys.items() if key in values} | values)
