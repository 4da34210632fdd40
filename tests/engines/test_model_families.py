"""Each family's weights and adapters, under the names that they are saved with. No trainer runs here."""

import json
import re
from contextlib import nullcontext

import pytest
import torch
from asking import PAIRS, ask
from families import FAMILIES, OLD_PEFT, WRAPPERS, lora_targets, make_family
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import change_tensors, load_as_saved, load_plainly, log_likelihood, make_adapter
from transformers import AutoModelForCausalLM

from tf_train.checkpoints.layouts import read_layout
from tf_train.engines.interface import EngineSpec
from tf_train.engines.vllm_limits import obstacles_to_scoring
from tf_train.errors import UserError
from tf_train.prompting.requests import Decoding, Prompt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SOME = PAIRS[:2] + PAIRS[6:8]


def engine_for(base):
    return EngineSpec("transformers", base, "float32", gpus=0).start()


def scores(model):
    return pytest.approx([log_likelihood(model.eval(), each.context, each.tokens) for each in SOME], abs=1e-4)


def obstacle(base, folder):
    (base / "preprocessor_config.json").write_text("{}")
    return " ".join(obstacles_to_scoring(base, [read_layout(folder, allow_pickle=False)]))


def save_adapter(model, folder, **options):
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **options))
    adapted.save_pretrained(folder)
    return adapted


def text_model(wrapper):
    model = AutoModelForCausalLM.from_config(wrapper.config.text_config)
    model.model.load_state_dict(wrapper.model.language_model.state_dict())
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_full_weights_and_adapters(family, tmp_path):
    base, full = make_family(tmp_path / "base", family), make_family(tmp_path / "full", family, seed=1)
    engine, adapter = engine_for(base), make_adapter(tmp_path / "adapter", base, 2, target_modules=lora_targets(family))
    for folder in (base, full, adapter):
        plain = load_plainly(base, folder)
        assert ask(engine, folder, SOME) == scores(plain)
    prompts = [[1, 20], [1, *range(30, 42)]]
    for prompt, response in zip(
        prompts, ask(engine, adapter, [Prompt(p, 0) for p in prompts], Decoding(3)), strict=True
    ):
        assert sum(response.log_probs) == pytest.approx(log_likelihood(plain, prompt, response.tokens), abs=1e-4)


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_and_its_text_model_take_each_others_adapters(family, tmp_path):
    wrapper, text = make_family(tmp_path / "wrapper", family), make_family(tmp_path / "text", f"{family}_text")
    text_model(load_as_saved(wrapper)).save_pretrained(text)
    more = {"use_dora": True, "modules_to_save": ["norm"], "rank_pattern": {r"language_model\.layers\.1\.mlp\..*": 2}}
    adapters = {
        "plain": (load_as_saved(wrapper), {"target_modules": r".*language_model.*(q|up)_proj"}),
        "more": (load_as_saved(wrapper), {"target_modules": r".*(language_model.*_proj|fc1)", **more}),
        "of_text": (load_as_saved(text), {"target_modules": r"model\.layers\.1\..*_proj"}),
    }
    engines = [engine_for(wrapper), engine_for(text)]
    for name, (model, options) in adapters.items():
        expected = scores(save_adapter(model, tmp_path / name, **options))
        assert [ask(engine, tmp_path / name, SOME) for engine in engines] == [expected, expected], name
    assert ask(engines[0], text, SOME) == scores(load_as_saved(wrapper))
    assert not obstacle(wrapper, tmp_path / "plain")
    assert "would ignore" in obstacle(wrapper, tmp_path / "of_text")
    assert "vision wrapper" in obstacle(wrapper, text)

    change_tensors(tmp_path / "plain", lambda tensors: {k: v for k, v in tensors.items() if "layers.0" not in k})
    with pytest.raises(UserError, match=r"[24] of the adapter's tensors are missing"):
        ask(engines[0], tmp_path / "plain", SOME)


def test_a_gemma_3_adapter_with_the_names_of_transformers_4(tmp_path):
    base, folder = make_family(tmp_path / "base", "gemma3"), tmp_path / "adapter"
    expected = scores(save_adapter(load_as_saved(base), folder, target_modules=["q_proj", "down_proj"]))

    def old(name):
        name = name.replace("model.model.language_model.", "model.language_model.model.")
        return name.replace("model.model.vision_tower.", "model.vision_tower.vision_model.")

    change_tensors(folder, lambda tensors: {old(name): tensor for name, tensor in tensors.items()})
    assert "base_model.model.language_model.model.layers.0.mlp.down_proj.lora_A.weight" in load_file(
        folder / "adapter_model.safetensors"
    )
    assert ask(engine_for(base), folder, SOME) == expected


@pytest.mark.parametrize(
    ("family", "targets"), [("qwen3_moe", ["gate_proj", "up_proj", "down_proj"]), ("mixtral", ["w1", "w2", "w3"])]
)
def test_an_adapter_for_each_expert(family, targets, tmp_path):
    """On disk, experts are the linear layers that transformers 4 had, so their merge is the reference."""
    base, merged, folder = make_family(tmp_path / "base", family), make_family(tmp_path / "m", family), tmp_path / "a"
    weights, factors, targets = load_file(base / "model.safetensors"), {}, [*targets, "q_proj"]
    for name in [name for name in weights if re.search(rf"\.({'|'.join(targets)})\.weight", name)]:
        down, up = torch.randn(4, weights[name].shape[1]) / 8, torch.randn(len(weights[name]), 4) / 8
        module = "base_model.model." + name.removesuffix(".weight")
        factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        weights[name] = weights[name] + 2 * up @ down
    assert any(".experts.3." in name for name in factors)
    LoraConfig(r=4, lora_alpha=8, target_modules=targets).save_pretrained(folder)
    save_file(factors, folder / "adapter_model.safetensors")
    change_tensors(merged, lambda _: weights)
    with pytest.raises(UserError, match=r"peft>=0\.20") if OLD_PEFT else nullcontext():
        assert ask(engine_for(base), folder, SOME) == scores(load_as_saved(merged))
    assert ".experts." in obstacle(base, folder)
    assert not obstacle(base, merged)


@pytest.mark.parametrize(
    ("tied", "change", "options"),
    [
        (True, 3, {}),
        (False, -3, {}),
        (False, 3, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, 3, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        (True, 2, {"trainable_token_indices": [107, 108]}),
    ],
    ids=str,
)
def test_resized_embeddings(tied, change, options, tmp_path):
    base, folder = make_family(tmp_path / "base", "llama", tie_word_embeddings=tied), tmp_path / "adapter"

    def resized():
        model = load_as_saved(base)
        model.resize_token_embeddings(model.config.vocab_size + change, mean_resizing=False)
        return model

    trained = save_adapter(resized(), folder, **{"target_modules": ["q_proj"]} | options)
    engine = engine_for(base)
    assert ask(engine, folder, SOME) == scores(trained)
    assert ask(engine, folder, SOME) == scores(PeftModel.from_pretrained(resized(), folder))
    assert ask(engine, base, SOME) == scores(load_as_saved(base))
    assert "cannot apply" in obstacle(base, folder)


def test_a_vision_model_without_its_processor_and_a_plain_adapter(tmp_path, model):
    base = make_family(tmp_path / "base", "gemma3")
    assert "preprocessor_config.json" in next(obstacles_to_scoring(base, []))
    adapter = make_adapter(tmp_path / "adapter", model, 0)
    assert not list(obstacles_to_scoring(model, [read_layout(adapter, allow_pickle=False)]))
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"r": 1024}))
    assert "its rank" in next(obstacles_to_scoring(model, [read_layout(adapter, allow_pickle=False)]))
