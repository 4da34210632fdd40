"""Faults to plant in a worker. Each function changes its own process for good, unless it is given a `patch`."""

from unittest import mock

import pytest
import torch

from tf_train.engines.hf import cache, mixed_lora, prefix_tree, swapping
from tf_train.engines.hf.passages import _OutputLayer
from tf_train.engines.registry import ENGINES

FOR_GOOD = pytest.MonkeyPatch()


def register_engine(name):
    ENGINES[name] = ENGINES["transformers"]


def round_attention_scores(patch=FOR_GOOD):
    """To 16 bits before the softmax, in decoding. They are the only tensors that it masks."""
    attend, mask = cache._DecodingStep.attend, torch.Tensor.masked_fill_

    def rounding(*arguments):
        with mock.patch.object(torch.Tensor, "masked_fill_", lambda x, *rest: mask(x.copy_(x.bfloat16()), *rest)):
            return attend(*arguments)

    patch.setattr(cache._DecodingStep, "attend", rounding)


def scale_rope_in_every_layer(patch=FOR_GOOD):
    """Olmo 3 with YaRN in its sliding layers too, on every path of the engine."""
    load = swapping.load_model

    def misreading(*arguments):
        model = load(*arguments)
        rotary, forward = model.model.rotary_emb, model.model.rotary_emb.forward

        def scaled(states, positions, kind=None):
            return forward(states, positions, "full_attention") if kind else forward(states, positions)[:2] * 2

        rotary.forward = scaled
        return model

    patch.setattr(swapping, "load_model", misreading)


def overwrite_a_buffer_in_a_reload(patch=FOR_GOOD):
    """One that no checkpoint holds, as vLLM did to Gemma 4."""
    copy_in = swapping.SwappableModel._copy_in

    def spoiling(held, folder):
        held.model.model.rotary_emb.inv_freq.mul_(0.5)
        return copy_in(held, folder)

    patch.setattr(swapping.SwappableModel, "_copy_in", spoiling)


def ignore_adapters(patch=FOR_GOOD):
    patch.setattr(mixed_lora.Lora, "scale", property(lambda _: 0.0, lambda *_: None), raising=False)


def forget_the_attention_scale(patch=FOR_GOOD):
    attend = prefix_tree._TreeAttention.__call__
    patch.setattr(prefix_tree._TreeAttention, "__call__", lambda *arguments: attend(*arguments[:-1], 1.0))


def skew_the_logits_of_texts(patch=FOR_GOOD):
    logits = _OutputLayer.logits
    patch.setattr(_OutputLayer, "logits", lambda *arguments: 2 * logits(*arguments))
