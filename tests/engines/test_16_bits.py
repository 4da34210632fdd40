"""Each shortcut of the transformers engine in 16 bits, on weights with the outliers of real models.

The truth is plain transformers in float32. The yardstick is how far plain transformers in 16 bits strays from that.
"""

import planted
import pytest
from asking import ask, ask_all
from sixteen_bits import DECODING, PROMPTS, errors_over_plain, outlying
from tiny import make_adapter

from tf_train.engines.hf import pages
from tf_train.engines.hf.packing import PACKABLE
from tf_train.engines.interface import EngineSpec


def start(base, dtype, device):
    return EngineSpec("transformers", base, dtype, int(device == "cuda")).start()


@pytest.mark.parametrize(("kind", "dtype"), [*((kind, "bfloat16") for kind in PACKABLE), ("qwen2", "float16")])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_base_and_its_adapter_in_one_batch_are_as_exact_as_plain_transformers(
    tmp_path, monkeypatch, device, kind, dtype
):
    monkeypatch.setitem(pages.PAGE_TOKENS, device, 5)
    base = outlying(tmp_path / "base", kind)
    targets = "all-linear" if kind in ("gpt2", "gpt_neox") else ["o_proj"]
    folders = [base, make_adapter(tmp_path / "adapter", base, 1, target_modules=targets)]
    engine = start(base, dtype, device)
    for folder, responses in zip(
        folders, ask_all(engine, *((each, PROMPTS, DECODING) for each in folders)), strict=True
    ):
        errors = errors_over_plain(engine, base, folder, responses, dtype, device)
        assert max(errors.values()) < 2, errors


def test_so_are_full_weights_that_were_swapped_in(tmp_path, device):
    base, other = outlying(tmp_path / "base"), outlying(tmp_path / "other", seed=1)
    engine = start(base, "bfloat16", device)
    for folder in (base, other):
        errors = errors_over_plain(engine, base, folder, ask(engine, folder, PROMPTS, DECODING), "bfloat16", device)
        assert max(errors.values()) < 2, errors


def test_these_weights_do_show_rounded_attention_scores(tmp_path, monkeypatch, device):
    planted.round_attention_scores(monkeypatch)
    base = outlying(tmp_path)
    engine = start(base, "bfloat16", device)
    assert (
        errors_over_plain(engine, base, base, ask(engine, base, PROMPTS, DECODING), "bfloat16", device)["decoding"] > 8
    )
