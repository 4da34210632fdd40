"""The callback in TRL's trainers, with their own defaults: autocast, checkpointed activations and a patched forward."""

import pytest
import torch
from commands import tf_train
from tiny import make_adapter
from transformers import AutoTokenizer
from with_trainer import ARGUMENTS, SMALL, assert_same_results, load, measures

from tf_train import ForgettingCallback

trl = pytest.importorskip("trl")


def _rows(row):
    from datasets import Dataset

    return Dataset.from_list([row([{"role": "user", "content": f"{n}+1="}], str(n + 1)) for n in range(8)])


def _sft(base, folder, callbacks, lora):
    from peft import LoraConfig

    rows = _rows(lambda asked, answer: {"messages": [*asked, {"role": "assistant", "content": answer}]})
    torch.manual_seed(0)
    return trl.SFTTrainer(
        str(base),
        trl.SFTConfig(folder, **ARGUMENTS | {"logging_steps": 3}),
        train_dataset=rows,
        peft_config=LoraConfig(r=4, lora_dropout=0.1) if lora else None,
        callbacks=callbacks,
    )


def _grpo(base, folder, callbacks, lora):
    from peft import PeftModel

    model = load(base)
    if lora:  # with a KL loss, TRL keeps a copy of this adapter beside it
        model = PeftModel.from_pretrained(model, make_adapter(f"{folder}_start", base, seed=1), is_trainable=True)
    return trl.GRPOTrainer(
        model,
        lambda completions, **_: [float(sum(map(ord, each[0]["content"])) % 7) for each in completions],
        trl.GRPOConfig(
            folder, **ARGUMENTS | {"logging_steps": 3}, num_generations=2, max_completion_length=4, beta=0.1
        ),
        train_dataset=_rows(lambda asked, _: {"prompt": asked}),
        processing_class=AutoTokenizer.from_pretrained(base, padding_side="left"),
        callbacks=callbacks,
    )


def _own_logs(trainer):
    lines = (line for line in trainer.state.log_history if "loss" in line)
    return [{key: value for key, value in line.items() if "time" not in key and "per_sec" not in key} for line in lines]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("make", [_sft, _grpo], ids=["sft", "grpo"])
def test_training_is_untouched_and_scores_are_those_of_eval(base, make, lora):
    (plain := make(base, "plain", [], lora)).train()
    (scored := make(base, "trained", [ForgettingCallback("run", ["drift"], SMALL)], lora)).train()

    assert all(torch.equal(*pair) for pair in zip(plain.model.parameters(), scored.model.parameters(), strict=True))
    assert _own_logs(plain) == _own_logs(scored) != []
    logged = measures(scored.state.log_history)
    assert ([*logged], logged[4]["forgetting/kl/drift"] != 0) == ([0, 2, 4], True)
    small = (f"eval.{key}={value}" for key, value in SMALL.items())
    tf_train("eval", f"model={base}", "checkpoints=trained", "tasks=[drift]", *small, "out=after")
    assert_same_results("run", "after")
