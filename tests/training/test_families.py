"""Whatever we train, we can score, and transformers and PEFT load as it is."""

import pytest
from commands import metrics, tf_train
from families import FAMILIES, make_family
from tiny import load_plainly, log_likelihood, sums, write_rows
from trainers import plain_scores, stored_scores, write_task
from transformers import AutoTokenizer

pytestmark = [pytest.mark.extended, pytest.mark.trainer]

ROWS = sums([(1, 2), (30, 40), (500, 600), (7, 8)])


def loss(base, folder, end):
    model, tokenizer = load_plainly(base, folder), AutoTokenizer.from_pretrained(base)
    texts = [(f"<s><user>{row['problem']}<end>\n<assistant>", f"{row['answer']}{end}") for row in ROWS]
    pairs = [[tokenizer.encode(text, add_special_tokens=False) for text in pair] for pair in texts]
    return -sum(log_likelihood(model, *pair) for pair in pairs) / sum(len(answer) for _, answer in pairs)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_agrees_with_plain_transformers(family, method, computed, tmp_path):
    base, out = make_family(tmp_path / "base", family), tmp_path / "out"
    keys = [f"model={base}", f"out={out}", f"train.data={write_rows(tmp_path / 'sums.jsonl', ROWS)}"]
    keys += ["train.steps=2", "train.save_every=1", f"train.batch_size={len(ROWS)}", "train.lr=0.01"]
    keys += ["train.lora_rank=4"] if method == "lora" else []
    tf_train("run", "study=sft", f"tasks=[{write_task(tmp_path)}]", *keys)

    folders = {0: base, 1: out / "checkpoints/step_1", 2: out / "checkpoints/step_2"}
    scores = stored_scores(out)
    assert scores == {step: pytest.approx(plain_scores(base, folder), abs=1e-4) for step, folder in folders.items()}
    assert scores[2] != pytest.approx(scores[0], abs=1e-2)
    # Each batch is all the rows, so a step's loss is that of the checkpoint before it.
    end = "</s>" if method == "lora" else "<end>"
    logged = [line["loss"] for line in metrics(out)]
    assert logged == pytest.approx([loss(base, folders[step], end) for step in (0, 1)], abs=1e-4)
