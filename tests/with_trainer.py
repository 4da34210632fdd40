"""A tiny model in transformers' own Trainer. As a script, it is what torchrun starts for the callback's tests."""

import json
import random
import string
import sys
from pathlib import Path

import pandas as pd
import torch
from tiny import load_plainly, sums, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import tf_train
from tf_train.results.schema import STORES
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder

SMALL = {"limit": 4, "max_tokens": 6}
ARGUMENTS = {
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": True,
}


def load(base, lora=None, dtype=torch.float32, **options):
    from peft import LoraConfig, get_peft_model

    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, **options)
    torch.manual_seed(0)
    usual = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "lora_dropout": 0.1, "task_type": "CAUSAL_LM"}
    return model if lora is None else get_peft_model(model, LoraConfig(**usual | lora))


def make_trainer(model, base, folder, callbacks=(), tokenizer=None, **arguments):
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(base)
    tokens = [tokenizer.encode(f"{a}+{b}={a + b:02}") for a in range(6) for b in range(6)]
    return Trainer(
        model,
        TrainingArguments(str(folder), **ARGUMENTS | arguments),
        train_dataset=[{"input_ids": each, "labels": each} for each in tokens],
        processing_class=tokenizer,
        callbacks=list(callbacks),
    )


def write_known(path, base):
    """60 questions that the base answers rightly, by construction."""
    model, encode, chance, rows = (
        load_plainly(base, base),
        AutoTokenizer.from_pretrained(base).encode,
        random.Random(0),
        [],
    )
    for _ in range(60):
        question, choices = "".join(chance.sample(string.ascii_letters, 6)), chance.sample(string.ascii_lowercase, 8)
        with torch.no_grad():
            logits = model(torch.tensor([encode(f"Question: {question}\nAnswer: ")])).logits[0, -1]
        best = max(choices, key=lambda choice: logits[encode(choice)[-1]])
        rows.append({"question": question, "choices": choices, "answer": "ABCDEFGH"[choices.index(best)]})
    return write_rows(path, rows)


def write_sums(folder):
    return write_rows(folder / "sums.jsonl", sums((n, 1) for n in range(4)))


class Damage(TrainerCallback):
    """Ruins the model in one step."""

    def __init__(self, step, value=None):
        self._step, self._value = step, value

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self._step:
            for each in (each for each in model.parameters() if each.requires_grad and each.ndim == 2):
                noise = torch.randn(each.shape, generator=torch.Generator().manual_seed(0))
                each.data.copy_(noise if self._value is None else self._value)


def stored(out):
    return {layout.folder: OutcomeStore(RunFolder(out), layout).load() for layout in STORES}


def stored_steps(out):
    return sorted({step for rows in stored(out).values() for step in rows["step"]})


def assert_same_results(ours, theirs):
    for (name, one), other in zip(stored(ours).items(), stored(theirs).values(), strict=True):
        pd.testing.assert_frame_equal(one, other, rtol=1e-4, atol=1e-4, obj=name)


def measures(history):
    return {line["step"]: line for line in history if any(key.startswith("forgetting/") for key in line)}


def _as_one_of_several(base, folder):
    def train(name, callbacks, **arguments):
        trainer = make_trainer(load(base, {}), base, folder / name, callbacks, ddp_backend="gloo", **arguments)
        trainer.train()
        return trainer

    def callback(out, tasks, **keys):
        return tf_train.ForgettingCallback(folder / out, tasks, **keys)

    from tf_train.report import writing

    writing.draw = lambda *_: None
    # A grader runs in a helper process, which must not import this script.
    grader = {"per_task": {"sums": {"grader": f"{folder / 'grader.py'}:always"}}}
    scored = train("scored", [callback("run", ["drift", folder / "sums.jsonl"], eval=SMALL | grader)])
    pairs = zip(train("plain", []).model.parameters(), scored.model.parameters(), strict=True)
    said = {"same": all(torch.equal(*pair) for pair in pairs), "measures": measures(scored.state.log_history)}
    guard = callback("guarded_run", [folder / "known.jsonl"], stop=True)
    said["stopped_at"] = train("guarded", [Damage(3), guard], max_steps=8, learning_rate=1e-6).state.global_step
    try:
        train("refused", [callback("refused_run", ["no_such_task.jsonl"])])
    except tf_train.UserError as error:
        said["refusal"] = str(error)
    (folder / f"rank_{scored.args.process_index}.json").write_text(json.dumps(said))


assert __name__ != "__mp_main__", "a helper process has imported the training script"
if __name__ == "__main__":
    _as_one_of_several(*map(Path, sys.argv[1:]))
