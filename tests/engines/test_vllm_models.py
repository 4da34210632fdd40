"""Models that vLLM needs help with. Expected values come from transformers and PEFT, used plainly."""

import json

import pytest
import torch
from asking import PAIRS, ask
from tiny import change_tensors, load_plainly, log_likelihood, make_adapter, make_model
from transformers import AutoConfig, NemotronConfig
from vllm_models import as_chatglm, make_gemma_4, make_glm

from tf_train.engines.compatibility import check_adapter_fits
from tf_train.engines.interface import EngineSpec, NeedsNewProcess
from tf_train.errors import UserError


def expected(base, folder):
    plain = load_plainly(base, folder)
    return pytest.approx([log_likelihood(plain, each.context, each.tokens) for each in PAIRS], abs=1e-3)


def start(base, rank=0, **options):
    return EngineSpec("vllm", base, "float32", 0, 256, rank, options).start()


@pytest.mark.vllm
def test_gemma_4s_experts_are_the_same_after_a_reload(vllm_on_cpu, tmp_path):
    """The batch is too small for a video, which vLLM would refuse at the start."""
    base, other = (make_gemma_4(tmp_path / str(seed), seed, experts=True) for seed in range(2))
    engine = start(base, max_num_batched_tokens=128)
    for folder in (base, other, base):
        assert ask(engine, folder, PAIRS) == expected(base, folder)


@pytest.mark.vllm
def test_an_adapter_of_a_vision_wrapper(vllm_on_cpu, tmp_path):
    base = make_gemma_4(tmp_path / "base")
    adapter = make_adapter(tmp_path / "adapter", base, 1, target_modules=r".*language_model.*\.(q|o|up|down)_proj")
    engine = start(base, 8)
    for folder in (adapter, base):
        assert ask(engine, folder, PAIRS) == expected(base, folder)


@pytest.mark.vllm
def test_transformers_keeps_its_config_class_where_vllm_has_its_own(vllm_on_cpu, tmp_path):
    base = make_model(tmp_path, kind="nemotron", head_dim=32)
    assert ask(start(base), base, PAIRS) == expected(base, base)
    assert type(AutoConfig.from_pretrained(base)) is NemotronConfig


@pytest.mark.vllm
def test_an_unknown_kind_that_lacks_a_tensor_is_refused_with_no_base_to_compare(vllm_on_cpu, tmp_path):
    folder = as_chatglm(make_glm(tmp_path / "glm"), tmp_path / "odd")
    change_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if "1.mlp.dense_4h_to_h" not in k})
    engine = start(folder)
    with pytest.raises(UserError, match=r"odd: 1 of the model's tensors are missing .*1\.mlp\.dense_4h_to_h"):
        ask(engine, folder, PAIRS)
    with pytest.raises(NeedsNewProcess):
        ask(engine, folder, PAIRS)


@pytest.mark.parametrize(
    ("name", "way_out"),
    [("transformers", "upgrade transformers"), pytest.param("vllm", "Upgrade both", marks=pytest.mark.vllm)],
)
def test_a_kind_that_only_its_own_code_knows_is_refused(request, tmp_path, name, way_out):
    if name == "vllm":
        request.getfixturevalue("vllm_on_cpu")
    folder, ran = make_model(tmp_path / "model"), tmp_path / "ran"
    own = {"model_type": "novel", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    with pytest.raises(UserError, match=f"does not know the model type 'novel'.*{way_out}"):
        ask(EngineSpec(name, folder, "float32", 0).start(), folder, PAIRS)
    assert not ran.exists()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensors: {k.replace("encoder.layers", "encoder.blocks"): v for k, v in tensors.items()},
        lambda tensors: {k: v for k, v in tensors.items() if "layers.1.mlp" not in k},
        lambda tensors: {k: v[:, :3].clone() for k, v in tensors.items()},
        lambda tensors: tensors | {"base_model.model.transformer.extra.lora_A.weight": torch.zeros(4, 32)},
    ],
    ids=["another prefix", "some missing", "other shapes", "one unused"],
)
def test_an_adapter_must_fit_the_files_of_an_unknown_kind(tmp_path, spoil):
    glm = make_glm(tmp_path / "glm")
    base = as_chatglm(glm, tmp_path / "base")
    adapter = make_adapter(tmp_path / "theirs", glm, 1, target_modules=["o_proj", "down_proj"])
    adapter = as_chatglm(adapter, tmp_path / "adapter")
    check_adapter_fits(base, adapter, "it")
    with pytest.raises(UserError, match=r"it: .* do not match the modules"):
        check_adapter_fits(base, change_tensors(adapter, spoil), "it")
