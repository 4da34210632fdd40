"""VERL's FSDP engine, with memory that follows a batch's real tokens whether or not flash-attn is installed.

Rows are packed where the model allows it, and logits are made only for the tokens that the loss falls on. The rows of
any other model are padded in groups of like length.
"""

from typing import Any
from unittest import mock

import torch
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.fsdp import transformer_impl

from tf_train.errors import UserError
from tf_train.training.packing import PACKABLE, group_by_length
from tf_train.training.trainers.log_probs import token_log_probs
from tf_train.training.trainers.packed_attention import use_packed_attention
from tf_train.training.verl_config import FLASH_ATTENTION

# VERL's registry prefers an engine for the vendor in VERL_ENGINE_VENDOR to its own for the same device.
VENDOR = "tf_train"
# With one of these, VERL's own code makes the log-probabilities.
_NEEDS_ALL_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk")


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cuda", vendor=VENDOR)
class PackingEngine(FSDPEngineWithLMHead):
    def _build_module(self) -> Any:
        module = self._load_with_exact_buffers()
        if self.use_ulysses_sp and module.config._attn_implementation != FLASH_ATTENTION:
            raise UserError("ulysses_sequence_parallel_size needs flash-attn, which this model does not use. Set 1")
        self._verl_lays_out = self.model_config.use_fused_kernels or self.use_ulysses_sp or self.pad_to_length
        self._packs = self.use_remove_padding and module.config.model_type in PACKABLE and not self._verl_lays_out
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

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        if self.use_remove_padding or not _setting(data, "use_dynamic_bsz"):
            return super().forward_backward_batch(data, loss_function, forward_only)
        # VERL counts a micro-batch's real tokens, and then pads every row to the longest.
        with mock.patch.object(transformer_impl, "prepare_micro_batches", _padded_micro_batches):
            return super().forward_backward_batch(data, loss_function, forward_only)

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, layout = super().prepare_model_inputs(micro_batch)
        lengths = micro_batch["input_ids"].offsets().diff().tolist()
        if self._own_attention:
            inputs["row_lengths"] = lengths
        if self._packs and not any(_setting(micro_batch, name) for name in _NEEDS_ALL_LOGITS):
            inputs["logits_to_keep"] = layout["kept"] = _before_learned_tokens(micro_batch["loss_mask"], lengths)
        return inputs, layout

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: Any, logits_processor_func: Any
    ) -> dict[str, Any]:
        if self._verl_lays_out or any(_setting(micro_batch, name) for name in _NEEDS_ALL_LOGITS):
            return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        offsets, with_entropy = micro_batch["input_ids"].offsets(), _setting(micro_batch, "calculate_entropy")
        read = _read_packed if self.use_remove_padding else _read_padded
        log_probs, entropy = read(output.logits, output_args, offsets, with_entropy)
        values = {"log_probs": log_probs} | ({"entropy": entropy} if with_entropy else {})
        return {name: torch.nested.nested_tensor_from_jagged(each, offsets) for name, each in values.items()}


def _setting(batch: Any, name: str) -> Any:
    return tensordict_utils.get_non_tensor_data(data=batch, key=name, default=False)


def _before_learned_tokens(loss_mask: Any, lengths: list[int]) -> torch.Tensor:
    """The packed places whose logits the loss reads. SFT's mask covers a whole row, and GRPO's its end."""
    masks = zip(loss_mask.unbind(), lengths, strict=True)
    learned = torch.cat([torch.nn.functional.pad(mask, (length - len(mask), 0)) for mask, length in masks])
    return learned.roll(-1).nonzero()[:, 0]


def _read_packed(logits: torch.Tensor, layout: dict[str, Any], offsets: Any, with_entropy: bool) -> list[torch.Tensor]:
    """A value for each token, which is 0 where no logits were made."""
    labels, temperatures = layout["input_ids_rmpad_rolled"], layout["temperature_rmpad"]
    kept = layout.get("kept", torch.arange(len(labels), device=labels.device))
    # Indexing the first dimension away would copy the logits' gradient.
    values = token_log_probs(logits.squeeze(0), labels[kept], temperatures[kept], with_entropy)
    return [each.new_zeros(len(labels)).index_copy(0, kept, each) for each in values]


def _read_padded(logits: torch.Tensor, layout: dict[str, Any], offsets: Any, with_entropy: bool) -> list[torch.Tensor]:
    width = logits.shape[1]
    real = (torch.arange(width, device=logits.device) < offsets.diff()[:, None]).flatten()
    labels = torch.zeros_like(real, dtype=torch.long).masked_scatter(real, layout["input_ids_rmpad_rolled"])
    values = token_log_probs(logits.flatten(0, 1), labels, layout["temperature"].repeat_interleave(width), with_entropy)
    return [each[real] for each in values]


def _padded_micro_batches(data: Any, dp_group: Any, **_: Any) -> tuple[list[Any], list[list[int]]]:
    """As many on every process, since each forward pass gathers weights from all of them."""
    lengths, budget = data["input_ids"].offsets().diff().tolist(), data["max_token_len_per_gpu"]
    count = torch.tensor(len(group_by_length(lengths, budget)), device=get_device_id())
    torch.distributed.all_reduce(count, op=torch.distributed.ReduceOp.MAX, group=dp_group)
    groups = group_by_length(lengths, budget, at_least=int(count))
    return [tensordict_utils.index_select_tensor_dict(data, group) for group in groups], groups
