"""VERL's FSDP engine, with memory that follows a batch's real tokens whether or not flash-attn is installed.

Rows are packed where the model allows it, what they begin with in common is computed once, and logits are made only for
the tokens that the loss falls on. The rows of any other model are padded in groups of like length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.fsdp import transformer_impl

from tf_train.engines.hf import onednn
from tf_train.errors import UserError
from tf_train.training.packing import PACKABLE, Rows, distinct_prefixes, group_by_length, group_by_start, split_into
from tf_train.training.trainers.losses import (
    ANCHOR_MASK,
    LIKELIEST,
    LIKELIEST_LOG_PROBS,
    TOP_ENTROPY,
    WEIGHS_BY_ENTROPY,
    Anchored,
    token_log_probs,
    top_entropy,
)
from tf_train.training.trainers.packed_attention import use_packed_attention
from tf_train.training.verl_config import FLASH_ATTENTION

# VERL's registry prefers an engine for the vendor in VERL_ENGINE_VENDOR to its own for the same device.
VENDOR = "tf_train"
# With one of these, VERL's own code makes the log-probabilities.
_NEEDS_ALL_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk")
_WORTH_SHARING = 0.97  # of the tokens are left. Attention then copies its inputs


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cuda", vendor=VENDOR)
class PackingEngine(FSDPEngineWithLMHead):
    def _build_module(self) -> Any:
        module = self._load_with_exact_buffers()
        if self.use_ulysses_sp and module.config._attn_implementation != FLASH_ATTENTION:
            raise UserError("ulysses_sequence_parallel_size needs flash-attn, which this model does not use. Set 1")
        self.verl_lays_out = self.model_config.use_fused_kernels or self.use_ulysses_sp or self.pad_to_length
        self._packs = self.use_remove_padding and module.config.model_type in PACKABLE and not self.verl_lays_out
        self._own_attention = self._packs and module.config._attn_implementation == "sdpa"
        if self._own_attention:
            use_packed_attention(module)
        return module

    def _load_with_exact_buffers(self) -> Any:
        """VERL patches the loaded model and then casts all of it. In 16 bits, that would change RoPE's frequencies."""
        buffers: dict[str, torch.Tensor] = {}

        def patch_model(model: Any, **options: Any) -> None:
            apply_monkey_patch(model=model, **options)
            buffers.update(model.named_buffers(remove_duplicate=False))

        with mock.patch.object(transformer_impl, "apply_monkey_patch", patch_model):
            module = super()._build_module()
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, buffer)
        return module

    def _build_lora_module(self, module: Any) -> Any:
        """VERL casts the adapter, and with it Adam, to the frozen weights' dtype. 16 bits would drop small updates."""
        module = super()._build_lora_module(module)
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        return module

    def disable_adapter(self) -> Any:
        """FSDP notes the gradients' dtype before its first pass, which may be this one, with no weight trainable."""
        self.module._get_fsdp_state()._lazy_init()
        return super().disable_adapter()

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        if (self.use_remove_padding and not self._own_attention) or not _setting(data, "use_dynamic_bsz"):
            return super().forward_backward_batch(data, loss_function, forward_only)
        # VERL would scatter the rows that begin alike. It also counts real tokens, and then pads to the longest row.
        grouped = partial(_micro_batches, group_by_start if self._own_attention else group_by_length)
        with mock.patch.object(transformer_impl, "prepare_micro_batches", grouped):
            return super().forward_backward_batch(data, loss_function, forward_only)

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, layout = super().prepare_model_inputs(micro_batch)
        lengths = micro_batch["input_ids"].offsets().diff().tolist()
        if self._own_attention:
            inputs["row_lengths"] = lengths
        if self._packs and not any(_setting(micro_batch, name) for name in _NEEDS_ALL_LOGITS):
            masks = (micro_batch.get(name, None) for name in ("loss_mask", ANCHOR_MASK))
            learned = [_before_learned_tokens(mask, lengths) for mask in masks if mask is not None]
            inputs["logits_to_keep"] = layout["kept"] = torch.cat(learned)
            if self._own_attention:
                inputs |= _without_repeats(inputs, _rows(micro_batch))
        return inputs, layout

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: Any, logits_processor_func: Any
    ) -> dict[str, Any]:
        weighs_by_entropy, anchor_mask = _setting(micro_batch, WEIGHS_BY_ENTROPY), micro_batch.get(ANCHOR_MASK, None)
        if self.verl_lays_out or any(_setting(micro_batch, name) for name in _NEEDS_ALL_LOGITS):
            if weighs_by_entropy or anchor_mask is not None:
                raise UserError(
                    "train.anchor and train.eaft need the logits, which VERL keeps to itself with use_fused_kernels, "
                    "ulysses_sequence_parallel_size or pad_to_length. Leave that key out"
                )
            return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        offsets, with_entropy = micro_batch["input_ids"].offsets(), _setting(micro_batch, "calculate_entropy")
        labels = output_args["input_ids_rmpad_rolled"]
        # Indexing the first dimension away would copy the logits' gradient.
        logits = output.logits.flatten(0, 1)
        tokens, temperatures = (_packed if self.use_remove_padding else _padded)(output.logits, output_args, offsets)
        anchored = None if anchor_mask is None else _anchored(micro_batch, tokens)
        log_probs, entropy = token_log_probs(logits, labels[tokens], temperatures, with_entropy, anchored)
        values = {"log_probs": log_probs} | ({"entropy": entropy} if with_entropy else {})
        values |= {TOP_ENTROPY: top_entropy(logits)} if weighs_by_entropy else {}
        real = tokens >= 0
        by_token = {
            name: each.new_zeros(len(labels)).index_copy(0, tokens[real], each[real]) for name, each in values.items()
        }
        return {name: torch.nested.nested_tensor_from_jagged(each, offsets) for name, each in by_token.items()}


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuEngine(PackingEngine):
    def _build_fsdp_module(self, module: Any) -> Any:
        """VERL offloads a forward-only model to pinned memory, which needs a GPU. It is on the CPU already."""
        onednn.adopt_for_training(module)
        forward_only = self.engine_config.forward_only
        object.__setattr__(self.engine_config, "forward_only", False)
        try:
            return super()._build_fsdp_module(module)
        finally:
            object.__setattr__(self.engine_config, "forward_only", forward_only)


def _setting(batch: Any, name: str) -> Any:
    return tensordict_utils.get_non_tensor_data(data=batch, key=name, default=False)


def _rows(batch: Any) -> Rows:
    return [row.tolist() for row in batch["input_ids"].cpu().unbind()]


def _without_repeats(inputs: dict[str, Any], rows: Rows) -> dict[str, Any]:
    tokens = inputs["input_ids"]
    computed, stand_ins = (torch.tensor(each, device=tokens.device) for each in distinct_prefixes(rows))
    if len(computed) > _WORTH_SHARING * len(stand_ins):
        return {}
    return {
        "input_ids": tokens[:, computed],
        "position_ids": inputs["position_ids"][:, computed],
        "logits_to_keep": stand_ins[inputs["logits_to_keep"]],
        "shared_tokens": (computed, stand_ins),
    }


def _before_learned_tokens(loss_mask: Any, lengths: list[int]) -> torch.Tensor:
    """The packed places whose logits the loss reads. SFT's mask covers a whole row, and GRPO's its end."""
    masks = zip(loss_mask.unbind(), lengths, strict=True)
    learned = torch.cat([torch.nn.functional.pad(mask, (length - len(mask), 0)) for mask, length in masks])
    return learned.roll(-1).nonzero()[:, 0]


def _packed(logits: torch.Tensor, layout: dict[str, Any], offsets: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of logits: its token's place in the micro-batch, and its temperature."""
    tokens = layout.get("kept", torch.arange(len(layout["input_ids_rmpad_rolled"]), device=logits.device))
    return tokens, layout["temperature_rmpad"][tokens]


def _padded(logits: torch.Tensor, layout: dict[str, Any], offsets: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Likewise, with the place -1 for padding."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    tokens = (offsets[:-1, None] + columns).where(columns < offsets.diff()[:, None], -1)
    return tokens.flatten(), layout["temperature"].repeat_interleave(len(columns))


def _anchored(micro_batch: Any, tokens: torch.Tensor) -> Anchored | None:
    is_anchored = micro_batch[ANCHOR_MASK].values().roll(-1) > 0
    if not (count := int(is_anchored.sum())):
        return None
    rows = (is_anchored.cumsum(0) - 1).where(is_anchored, -1)  # the last token predicts nothing, so padding gets -1
    return Anchored(
        rows[tokens], *(micro_batch[name].values().view(count, -1) for name in (LIKELIEST, LIKELIEST_LOG_PROBS))
    )


def _micro_batches(
    group: Callable[[Rows, int], list[list[int]]], data: Any, dp_group: Any, **_: Any
) -> tuple[list[Any], list[list[int]]]:
    """As many on every process, since each forward pass gathers weights from all of them."""
    groups = group(_rows(data), data["max_token_len_per_gpu"])
    count = torch.tensor(len(groups), device=get_device_id())
    torch.distributed.all_reduce(count, op=torch.distributed.ReduceOp.MAX, group=dp_group)
    groups = split_into(groups, int(count))
    return [tensordict_utils.index_select_tensor_dict(data, each) for each in groups], groups
