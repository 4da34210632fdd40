"""The callback's results are those of `eval` on the saved checkpoints, and training is as it would be without it."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import tf_train
from tiny import TEMPLATE, load_plainly, log_likelihood, make_adapter, make_model
from trainers import CHOICES, plain_scores, stored_scores, write_task
from transformers import AutoTokenizer, TrainerCallback
from with_trainer import SMALL, assert_same_results, load, make_trainer, measures, stored, write_sums

from tf_train import ForgettingCallback, Run, UserError
from tf_train.engines.hf.live import LiveModel
from tf_train.run_folder.folder import RunFolder

EVAL = [f"eval.{key}={value}" for key, value in SMALL.items()]


class Witness(TrainerCallback):
    """After each step, all that scoring could have disturbed."""

    def __init__(self):
        self.seen, self.logs = [], []

    def on_step_begin(self, args, state, control, model, processing_class, **_):
        modules = [
            (type(each).__name__, each.training, len(each._forward_hooks), len(each._forward_pre_hooks), [*vars(each)])
            for each in model.modules()
        ]
        config = model.config.to_dict(), model.config._attn_implementation, model.is_gradient_checkpointing
        tokenizer = processing_class.padding_side, processing_class.backend_tokenizer.to_str()
        draws = random.random(), np.random.random(), torch.rand(1).item()
        grads = [each.requires_grad for each in model.parameters()], torch.is_grad_enabled()
        self.seen.append((modules, config, tokenizer, draws, grads, torch.get_num_threads(), dict(vars(control))))

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(logs | {"step": state.global_step})


def _losses(trainer):
    return [(line["step"], line["loss"]) for line in trainer.state.log_history if "loss" in line]


def _same_weights(one, other):
    ours, theirs = one.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_training_is_untouched_and_the_run_is_an_ordinary_one(base, lora, computed, capsys):
    arguments = {"bf16": True, "gradient_checkpointing": True, "neftune_noise_alpha": 5, "logging_steps": 3}
    tasks = ["drift", write_sums(Path()), write_task(Path())]
    witnesses = Witness(), Witness()
    (plain := make_trainer(load(base, lora), base, "plain", witnesses[:1], **arguments)).train()
    callbacks = [ForgettingCallback("run", tasks, SMALL), witnesses[1]]
    (scored := make_trainer(load(base, lora), base, "trained", callbacks, **arguments)).train()

    assert _same_weights(plain.model, scored.model)
    assert (witnesses[0].seen, _losses(plain)) == (witnesses[1].seen, _losses(scored))

    logged, drift = measures(scored.state.log_history), Run("run").table("drift").set_index("step")
    assert measures(witnesses[1].logs) == logged
    assert {step: line["forgetting/kl/drift"] for step, line in logged.items()} == pytest.approx(drift["kl"].to_dict())
    assert ([*logged], "forgetting/accuracy/sums" in logged[4]) == ([0, 2, 4], True)
    assert not [*Path("run").rglob("*.safetensors")]

    tf_train("eval", f"model={base}", "checkpoints=trained", "tasks=[drift,sums.jsonl,pick.jsonl]", *EVAL, "out=after")
    assert_same_results("run", "after")
    (picked,) = Run("run").outcomes.query("task == 'pick' and step == 4")["choice_log_probs"]
    assert list(picked) == pytest.approx(plain_scores(base, Path("trained/checkpoint-4")), abs=1e-4)

    computed.clear()
    tf_train("eval", "out=run")
    tf_train("check", "out=run", status=4)
    capsys.readouterr()
    tf_train("status", "out=run")
    assert (computed, "Evaluation: done" in capsys.readouterr().out) == ([], True)


def _with_added_token(base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tokenizer.chat_template = TEMPLATE.replace("<end>", "<end><turn>")
    model = load(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model, tokenizer


@pytest.mark.parametrize(
    ("config", "lora", "dtype"),
    [
        pytest.param({}, {}, torch.bfloat16, id="16 bits"),
        pytest.param({}, {"modules_to_save": ["embed_tokens", "norm"], "use_dora": True}, torch.bfloat16, id="dora"),
        pytest.param({}, {"init_lora_weights": "olora"}, torch.float32, id="rewrites its base"),
        pytest.param({"attention_bias": True}, {"bias": "all"}, torch.float32, id="trains the biases"),
        pytest.param({"kind": "gemma2", "head_dim": 8}, {}, torch.float32, id="not packable"),
        pytest.param({"kind": "mixtral", "num_local_experts": 2}, None, torch.float32, id="fused experts"),
        pytest.param({"template": None}, None, torch.float32, id="added token and template"),
    ],
)
def test_every_kind_of_model_scores_as_its_checkpoints_do(config, lora, dtype, tmp_path):
    base = make_model(tmp_path / "base", **config)
    load(base, dtype=dtype).save_pretrained(tmp_path / "cast")
    (tmp_path / "cast/model.safetensors").replace(base / "model.safetensors")

    def train(folder, callbacks):
        torch.manual_seed(0)
        model, tokenizer = _with_added_token(base) if "template" in config else (load(base, lora, dtype), None)
        make_trainer(model, base, folder, callbacks, tokenizer, max_steps=2, save_steps=1).train()
        return model

    assert _same_weights(train("plain", []), train("trained", [ForgettingCallback("run", "drift", SMALL)]))
    tf_train("eval", f"model={base}", "checkpoints=trained", "tasks=[drift]", *EVAL, "out=after")
    assert_same_results("run", "after")


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_models_that_score_have_no_weights_of_their_own(base, lora, dtype, monkeypatch):
    model, views, view = load(base, lora), [], LiveModel.view
    monkeypatch.setattr(LiveModel, "view", lambda *given, **named: views.append(view(*given, **named)) or views[-1])
    callback = ForgettingCallback("run", "drift", SMALL | {"dtype": dtype})
    make_trainer(model, base, "trained", [callback], max_steps=2).train()

    used = {each.data_ptr() for one in views for name, each in one.named_parameters() if "lora_" not in name}
    assert used == {each.data_ptr() for name, each in model.named_parameters() if "lora_" not in name}
    assert not any(getattr(each, "reordered", None) is not None for one in views for each in one.modules())
    assert set(stored("run")["drift/likelihoods"]["step"]) == {0, 2}


def test_step_0_is_the_base_without_an_adapter_that_was_trained_before(base):
    from peft import PeftModel

    model = PeftModel.from_pretrained(load(base), make_adapter(Path("earlier"), base, seed=1), is_trainable=True)
    make_trainer(model, base, "trained", [ForgettingCallback("run", [write_task(Path())])], max_steps=2).train()
    expected = {0: plain_scores(base, base), 2: plain_scores(base, Path("trained/checkpoint-2"))}
    assert stored_scores("run") == {step: pytest.approx(each, abs=1e-4) for step, each in expected.items()}


def test_a_start_that_no_file_holds_is_saved_and_is_step_0(base, computed):
    merged = load_plainly(base, adapter := make_adapter(Path("earlier"), base, seed=1)).merge_and_unload()
    callback = ForgettingCallback("run", [write_task(Path())])
    make_trainer(merged.requires_grad_(), base, "trained", [callback], max_steps=2).train()
    assert RunFolder("run").state.model == str(Path("run/base").resolve())
    assert stored_scores("run")[0] == pytest.approx(plain_scores(base, adapter), abs=1e-4)
    computed.clear()
    tf_train("eval", "out=run")
    assert computed == []


def test_qlora_is_scored_over_the_quantised_base():
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    base = make_model(Path("base").absolute(), hidden_size=64, intermediate_size=64, attention_bias=True)

    def train(folder, callbacks, bits=4):
        model = load(base, {}, quantization_config=BitsAndBytesConfig(**{f"load_in_{bits}bit": True}))
        make_trainer(model, base, folder, callbacks).train()
        return model

    model = train("trained", [ForgettingCallback("run", [write_task(Path())])])
    assert _same_weights(model, train("plain", []))
    encode = AutoTokenizer.from_pretrained(base).encode
    model.eval()
    for each in model.modules():  # in eval mode, bitsandbytes rounds to 16 bits on some CPUs
        each.training = type(each).__module__.startswith("bitsandbytes.")
    with torch.no_grad():
        own = [log_likelihood(model, encode("Question: Which?\nAnswer:"), encode(f" {c}")[1:]) for c in CHOICES]
    assert stored_scores("run")[4] == pytest.approx(own, abs=1e-3)
    assert stored_scores("run")[0] != pytest.approx(plain_scores(base, base), abs=1e-2)
    with pytest.raises(UserError, match="only where bitsandbytes holds them in 4 bits"):
        train("other", [ForgettingCallback("refused")], bits=8)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_in_mixed_precision_on_a_device_the_scores_are_plain_transformers(base, lora, device):
    arguments = {"bf16": True, "use_cpu": device == "cpu"}
    (plain := make_trainer(load(base, lora), base, "plain", **arguments)).train()
    callback = ForgettingCallback("run", ["drift", write_task(Path())], SMALL)
    (scored := make_trainer(load(base, lora), base, "trained", [callback], **arguments)).train()
    assert (scored.model.device.type, _same_weights(plain.model, scored.model)) == (device, True)
    for step, folder in {0: base, 4: Path("trained/checkpoint-4")}.items():
        assert stored_scores("run")[step] == pytest.approx(plain_scores(base, folder), rel=0.01)
