"""A checkpoint stops by itself in plain transformers. The tiny base stops at </s>, and its template writes <end>."""

import json

import pytest
import torch
from commands import tf_train
from tiny import load_plainly, make_model, write_rows
from transformers import AutoTokenizer, GenerationConfig

from tf_train.checkpoints.tokenizer_files import write_generation_config
from tf_train.config.compose import compose_config
from tf_train.prompting.renderer import Renderer
from tf_train.training.data.example import Example
from tf_train.training.data.phase_data import PhaseData
from tf_train.training.data.schedule import Schedule, ScheduledRows
from tf_train.training.plan import plan_phases

EOS, END = 2, 3
STUDY = """\
train: {data: rows.jsonl, batch_size: 2, lr: 0.02, save_every: 100}
phases:
  learn: {method: sft, steps: 40}
  mix: {method: blend, weights: [0.01]}
"""


@pytest.mark.trainer
@pytest.mark.parametrize(("rank", "end"), [(0, "<end>"), (8, "</s>")])
def test_checkpoints_and_blends_stop_in_plain_transformers(tmp_path, monkeypatch, capsys, rank, end):
    monkeypatch.chdir(tmp_path)
    base = make_model(tmp_path / "base")
    (base / "generation_config.json").unlink()
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "response": "a"}])
    (tmp_path / "study.yaml").write_text(STUDY)
    tf_train("train", "study=study.yaml", "model=base", "out=out", f"train.lora_rank={rank}")
    assert capsys.readouterr().err.count("ends each answer with </s>") == bool(rank)
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompt = tokenizer.encode("<user>q<end>\n<assistant>")
    for step in (40, 41):
        model = load_plainly(base, tmp_path / f"out/checkpoints/step_{step}")
        (written,) = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=8)
        assert tokenizer.decode(written[len(prompt) :]) == f"a{end}"


def test_a_checkpoint_keeps_the_bases_settings_and_what_earlier_phases_taught(tmp_path):
    base, parent, saved = (tmp_path / name for name in ("base", "parent", "saved"))
    GenerationConfig(eos_token_id=EOS, do_sample=True, temperature=0.7).save_pretrained(base)
    GenerationConfig(eos_token_id=[EOS, END]).save_pretrained(parent)
    saved.mkdir()
    write_generation_config(saved, [base, parent], taught=[EOS, 9])
    loaded = GenerationConfig.from_pretrained(saved)
    assert (loaded.eos_token_id, loaded.temperature) == ([EOS, END, 9], 0.7)


@pytest.mark.parametrize(
    ("study", "base_stops_at", "last_token", "notice"),
    [
        ("sft", EOS, EOS, "ends each answer with </s> instead."),
        ("sft", [EOS, END], END, None),
        ("sft", [9], 9, "ends each answer with 2 instead."),
        ("sft", None, EOS, "generate with eos_token_id=[2, 3]."),
        ("grpo", EOS, 6, "generate with eos_token_id=[2, 3]."),
    ],
)
def test_where_an_adapters_answer_ends(tmp_path, study, base_stops_at, last_token, notice):
    base = make_model(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": base_stops_at}))
    (plan,) = plan_phases(compose_config([f"study={study}", "train.data=x", "train.lora_rank=4"])[0])
    messages = ({"role": "user", "content": "q"}, {"role": "assistant", "content": "a"})
    example = Example(messages) if study == "sft" else Example(messages[:1], "a")
    schedule = Schedule.of(PhaseData(plan, {"x": [example]}, None), Renderer(base))
    schedule.write(tmp_path)
    assert ScheduledRows(tmp_path)[0].tokens[-1] == last_token
    assert schedule.end_of_turn_notice().endswith(notice) if notice else schedule.end_of_turn_notice() is None
