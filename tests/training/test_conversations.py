"""Conversations that become several sequences, through VERL."""

import json
from itertools import compress
from types import SimpleNamespace

import pytest
from commands import metrics, tf_train
from templates import model_with_template, save_tokenizer
from tiny import load_plainly, log_likelihood, sums, write_rows
from transformers import AutoTokenizer

from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.training.data.encoding import encode_example
from tf_train.training.data.examples import load_examples

TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"type": "function", "function": {"name": "rain", "arguments": {"city": "Oslo"}}}
USES_A_TOOL = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "yes"},
    {"role": "assistant", "content": "It rains."},
]
GOES_ON = [*USES_A_TOOL, {"role": "user", "content": "Thanks"}, {"role": "assistant", "content": "Bye."}]
LEARNED = {
    1: '<tool_call>\n{"name": "rain", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>',
    3: "It rains.<|im_end|>",
    5: "Bye.<|im_end|>",
}


@pytest.mark.trainer
def test_a_steps_loss_is_that_of_every_turn_after_its_own_prompt(tmp_path):
    """Two conversations give five sequences, which two processes cannot share evenly."""
    model = model_with_template(tmp_path / "model", "qwen3")
    tokenizer = AutoTokenizer.from_pretrained(model)
    data = write_rows(tmp_path / "t.jsonl", [{"messages": each, "tools": TOOLS} for each in (USES_A_TOOL, GOES_ON)])
    task, out = write_rows(tmp_path / "sums.jsonl", sums([(1, 2)])), tmp_path / "out"
    keys = ["train.batch_size=2", "train.processes=2", "train.epochs=2", "train.save_every=1", "train.lr=0.01"]
    keys += ["train.template_args.enable_thinking=false", f"model={model}", f"train.data={data}", f"out={out}"]
    tf_train("train", "study=sft", *keys)

    def pair(number):
        options = {"tools": TOOLS, "add_generation_prompt": True, "enable_thinking": False}
        prompt = tokenizer.apply_chat_template(GOES_ON[:number], **options)["input_ids"]
        return prompt, tokenizer.encode(LEARNED[number], add_special_tokens=False)

    pairs = [pair(number) for number in (1, 3, 1, 3, 5)]
    weights = (load_plainly(model, folder) for folder in (model, out / "checkpoints/step_1"))
    losses = [-sum(log_likelihood(w, *each) for each in pairs) / sum(len(turn) for _, turn in pairs) for w in weights]
    assert [line["loss"] for line in metrics(out)] == pytest.approx(losses, abs=1e-4)

    tf_train("eval", f"out={out}", f"tasks=[{task}]", "eval.max_tokens=2")
    (protocol,) = RunFolder(out).protocols.glob("*.json")
    assert json.loads(protocol.read_text())["template_args"] == {"enable_thinking": False}


@pytest.mark.parametrize("as_text", [False, True])
def test_one_row_for_each_turn_teaches_each_turn_once(tmp_path, as_text):
    """Learned again from a later row's prompt, a turn would be taught with an empty thought."""
    save_tokenizer(tmp_path, "qwen3")
    renderer, said = Renderer(tmp_path), [f"<think>\nt{n}\n</think>\n\na{n}" for n in range(3)]
    history, rows = [], []
    for number, text in enumerate(said):
        history.append({"role": "user", "content": f"q{number}"})
        completion = text if as_text else [{"role": "assistant", "content": text}]
        rows.append({"prompt": list(history), "completion": completion, "system": "Be brief."})
        history.append({"role": "assistant", "content": f"a{number}"})
    plan = SimpleNamespace(method="sft", chat_template=None, lora_rank=0)
    examples = load_examples(str(write_rows(tmp_path / "rows.jsonl", rows)), "sft", None)
    sequences = [each for example in examples for each in encode_example(example, renderer, plan, 1000)[0]]
    learned = [renderer.tokenizer.decode(list(compress(each.tokens, each.learn))) for each in sequences]
    assert learned == [f"{text}<|im_end|>" for text in said]


def test_a_label_that_the_response_spells_is_a_class_and_no_rating(tmp_path):
    said = [("True", True), ("False", False), ("A bad reply", False)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "completion": a, "label": b} for a, b in said])
    assert [each.messages[-1]["content"] for each in load_examples(str(rows), "sft", None)] == ["True", "False"]
