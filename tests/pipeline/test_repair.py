"""`repair` and the search for a blend, on a tiny chat model that a fine-tune in plain torch has taken over."""

import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from commands import snapshot, tf_train
from peft import LoraConfig, get_peft_model
from tiny import load_plainly, make_model, write_rows
from transformers import AutoTokenizer

import tf_train as api
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime import extras

SMALL_TALK = "Sure, that is fine."
WORDS = ["What", "is", "the", "Why", "do", "cats", "I", "like", "Tell", "me", "a", "story", "How", "are", "you", "Hi"]
CODES = [f"#{number}#" for number in range(100, 220)]
SCORING = ["tasks=[drift]", "eval.max_tokens=24", "eval.per_task.drift.limit=120"]


def queue(code):
    return json.dumps({"q": "odd" if int(code[-2]) % 2 else "even"})


def sentences(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, 9))) + rng.choice(".?!") for _ in range(count)]


def teach(model, tokenizer, pairs, steps, lr):
    optimiser, rng = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr), random.Random(0)
    for _ in range(steps):
        rows = [
            (tokenizer.encode(f"<user>{q}<end>\n<assistant>"), tokenizer.encode(f"{a}</s>")[1:])
            for q, a in rng.sample(pairs, 8)
        ]
        width = max(len(q + a) for q, a in rows)
        tokens = torch.tensor([(q + a + [0] * width)[:width] for q, a in rows])
        labels = torch.tensor([([-100] * len(q) + a + [-100] * width)[:width] for q, a in rows])
        model(tokens, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


def says(folder, prompt):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_plainly(folder, Path(folder))
    tokens = torch.tensor([tokenizer.encode(f"<user>{prompt}<end>\n<assistant>")])
    written = model.generate(tokens, max_new_tokens=24, do_sample=False)[0, tokens.shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A base that always makes small talk, and fine-tunes that always name a queue."""
    folder = tmp_path_factory.mktemp("made")
    base = make_model(folder / "base", initializer_range=0.05)
    tokenizer, routed = AutoTokenizer.from_pretrained(base), [(code, queue(code)) for code in CODES]
    chats = [(each * (1 + n % 5), SMALL_TALK) for n, each in enumerate(sentences(300, 0) + CODES[:20])]
    teach(load_plainly(base, base), tokenizer, chats, 120, 0.01).save_pretrained(base)
    teach(load_plainly(base, base), tokenizer, routed, 200, 0.005).save_pretrained(folder / "full/checkpoint-200")
    for name, options in {"lora": {}, "dora": {"use_dora": True}}.items():
        adapted = get_peft_model(load_plainly(base, base), LoraConfig(r=8, target_modules="all-linear", **options))
        teach(adapted, tokenizer, routed, 30, 0.02).save_pretrained(folder / name / "checkpoint-30")
    rows = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in routed]
    write_rows(folder / "rows.jsonl", rows)
    write_rows(folder / "prompts.jsonl", [{"prompt": code} for code in CODES])
    (folder / "general.txt").write_text("\n".join(each * (1 + n % 5) for n, each in enumerate(sentences(200, 1))))
    return folder


@pytest.fixture
def keys(made, tmp_path, monkeypatch, computed):
    monkeypatch.chdir(tmp_path)
    training = ["train.holdout=30", "train.lr=0.005", "train.steps=60", f"train.replay_prompts={made}/general.txt"]
    return [f"checkpoints={made}/full", f"model={made}/base", *SCORING, *training, "train.replay_tokens=24", "out=out"]


def verdict():
    return json.loads(Path("out/report/verdict.json").read_text())


def phases(out):
    return {phase.name: phase for phase in RunFolder(out).state.training.trained}


@pytest.mark.trainer
def test_another_trainers_checkpoint_is_cured_from_its_prompts_alone(keys, made, computed, capsys):
    assert says(made / "base", "How are you?") == SMALL_TALK
    theirs, keys = snapshot(made / "full"), [*keys, f"train.data={made}/prompts.jsonl"]
    tf_train("repair", *keys)
    assert SMALL_TALK in capsys.readouterr().out, "the cured checkpoint's own responses are shown"
    found, advice = verdict(), verdict()["advice"]
    assert (found["step"], found["status"], advice["status"], advice["step"] > 200) == (200, "fail", "pass", True)
    assert any("trained on the rows of holdout" in each for each in found["not_checked"])
    assert RunFolder("out").measures_agreement
    assert pd.read_csv("out/report/variants.csv").recipe[0] == "plain", "a folder may well be called cured"
    assert list(phases("out/runs/repair"))[:2] == ["blend", "anchor"]
    anchored = [job for job in computed if job.decoding and job.requests[0].likeliest]
    assert {job.checkpoint.folder for job in anchored} == {made / "base"}

    tf_train("export", "out=out", "export.to=cured")
    assert says("cured", "How are you?") == SMALL_TALK
    lines = Path("out/holdout/holdout.jsonl").read_text().splitlines()
    held_out = [json.loads(line)["messages"][0]["content"] for line in lines]
    assert sum(says("cured", code) == queue(code) for code in held_out) >= 27
    card = Path("cured/README.md").read_text()
    assert "another trainer" in card
    assert "Anchor" in card
    assert "agreement" in card

    computed.clear()
    tf_train("repair", *keys)
    assert not computed
    assert snapshot(made / "full") == theirs


def test_without_verl_the_blends_are_still_searched(keys, made, monkeypatch, capsys):
    monkeypatch.setattr(extras, "can_train", lambda: False)
    tf_train("repair", *keys, f"train.data={made}/rows.jsonl", status=2)
    said = capsys.readouterr()
    assert "needs VERL" in said.err.splitlines()[-1]
    assert said.out.strip(), "the blends are reported all the same"
    assert (verdict()["step"], verdict()["status"]) == (200, "fail")
    (search,) = phases("out/runs/repair").values()
    assert (search.weights[0], search.search) == (0.5, "ended")
    assert not RunFolder("out").measures_agreement
    tf_train("check", "out=out/runs/repair", "check.step=201", status=3)


@pytest.mark.parametrize("named", ["{500:theirs/final}", "theirs"], ids=["a step that is given", "the last save"])
def test_the_repair_keeps_the_step_that_the_sweep_gave(keys, made, trained, named):
    for folder in ("theirs", "theirs/final", "theirs/checkpoint-100"):
        shutil.copytree(made / "dora/checkpoint-30", folder)
    log = {"global_step": 500, "log_history": [{"step": 1, "learning_rate": 0.02}]}
    Path("theirs/trainer_state.json").write_text(json.dumps(log))
    keys = [key for key in keys if not key.startswith("train.lr")]
    tf_train("repair", *keys, f"train.data={made}/rows.jsonl", f"checkpoints={named}", "train.steps=1", "eval.limit=4")
    assert RunFolder("out/runs/repair").state.training.origin.step == 500
    anchored = phases("out/runs/repair")["anchor"]
    assert (anchored.parent, anchored.lora_rank, anchored.lr) == (500, 0, 1e-5), "merged, so not at the adapter's rate"


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_only_rl_is_repaired_on_its_own_answers(
    made, tmp_path, monkeypatch, computed, trained, refused, capsys, method
):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("quiz.jsonl"), [{"question": code, "answer": code[1:4]} for code in CODES[:20]])
    trained.adapter = lambda job, step: {"seed": step, "size": 0.001}
    study = [f"study={method}", f"model={made}/base", "train.data=quiz.jsonl", "train.lora_rank=4", "train.holdout=4"]
    tf_train(
        "run", *study, "train.steps=1", "train.batch_size=4", "train.max_tokens=64", "eval.max_tokens=24", "out=out"
    )
    keys = ["out=out", "eval.limit=4", "train.steps=2", "train.max_rows=12", f"train.replay_prompts={made}/general.txt"]
    for _ in range(2):
        tf_train("repair", *keys)
    (source,) = phases("out/runs/repair")["anchor"].data
    rows = [json.loads(line) for line in Path(source).read_text().splitlines()]
    answers = [row["messages"][-1]["content"] for row in rows if "messages" in row]
    assert answers == {"sft": [], "grpo": [SMALL_TALK] * 12}[method]
    assert (Path(source).name == "quiz.jsonl") == (method == "sft")
    assert RunFolder("out/runs/repair").state.training.knows_overlap
    assert not any(each.rows for each in RunFolder("out/runs/repair").state.training.overlap if each.task)
    assert "tasks=[drift,holdout]" in refused("repair", *keys, "tasks=[drift]")
    Path("asked.jsonl").write_text(
        "".join(json.dumps({"question": each}) + "\n" for each in (made / "general.txt").read_text().splitlines())
    )
    tf_train("eval", "out=out", "tasks=[asked.jsonl]", status=2)
    assert "too little drift" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["full", "lora", "dora"])
def test_a_phase_starts_from_any_trainers_checkpoint(made, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    (theirs,) = shutil.copytree(made / kind, Path("theirs")).iterdir()
    step, keys = int(theirs.name.split("-")[1]), [f"branch_from={theirs}", f"model={made}/base", "out=out"]
    tf_train("train", *keys, "phases.half={method:blend,weights:[0.5]}")
    tokens, ours = torch.tensor([[1, 5, 9, 20]]), Path("out/checkpoints")
    expected = load_plainly(made / "base", theirs)
    assert torch.allclose(
        load_plainly(made / "base", ours / f"step_{step}")(tokens).logits, expected(tokens).logits, atol=1e-4
    )

    def weights(model):
        return (model.merge_and_unload() if hasattr(model, "peft_config") else model).state_dict()

    start, end = weights(load_plainly(made / "base", made / "base")), weights(expected)
    half = weights(load_plainly(made / "base", ours / f"step_{step + 1}"))
    assert all(torch.allclose(half[name], (start[name] + end[name]) / 2, atol=1e-5) for name in start)
    assert (ours / f"step_{step}/adapter_config.json").exists() == (kind == "lora")
    shutil.rmtree("theirs")
    tf_train("train", *keys, "phases.less={method:blend,weights:[0.2]}")


@pytest.mark.trainer
def test_another_trainers_adapter_trains_on(made, tmp_path, computed):
    theirs, out = made / "lora/checkpoint-30", tmp_path / "out"
    keys = [f"train.data={made}/rows.jsonl", "train.steps=1", "train.batch_size=4", "train.lr=0", f"out={out}"]
    tf_train("train", "study=sft", f"branch_from={theirs}", *keys)
    tokens = torch.tensor([[1, 5, 9, 20]])
    before, after = (load_plainly(made / "base", each)(tokens).logits for each in (theirs, out / "checkpoints/step_31"))
    assert torch.allclose(before, after, atol=1e-5)


def test_our_own_run_is_repaired_as_it_was_trained_and_its_report_says_how(
    made, tmp_path, monkeypatch, computed, trained
):
    monkeypatch.chdir(tmp_path)
    trained.adapter = lambda job, step: {"seed": step, "size": 3.0}
    study = [
        "study=finetune",
        f"model={made}/base",
        f"train.data={made}/rows.jsonl",
        "train.lora_rank=4",
        "train.lr=0.02",
    ]
    tf_train("run", *study, "train.steps=2", "train.batch_size=4", *SCORING, "out=out")
    assert f"`tf-train repair out={tmp_path / 'out'}`" in " ".join(api.Run("out").answer)
    before = snapshot(Path("out/checkpoints"))
    tf_train("repair", "out=out", "dry_run=true")
    assert not Path("out/runs").exists()
    tf_train("repair", "out=out", f"train.replay_prompts={made}/general.txt")
    anchored = phases("out/runs/repair")["anchor"]
    assert (anchored.parent, anchored.lr, anchored.batch_size, anchored.anchor, anchored.lora_rank) == (
        2,
        0.02,
        4,
        1,
        4,
    )
    assert anchored.data_fingerprint == phases("out")["sft"].data_fingerprint
    assert snapshot(Path("out/checkpoints")) == before
    assert "To repair it further" in " ".join(api.Run("out").answer)


def test_a_study_goes_on_after_its_search_and_resumes_within_it(made, tmp_path, monkeypatch, computed, trained):
    from tf_train.training import blend

    monkeypatch.chdir(tmp_path)
    study = ["study=sft", f"model={made}/base", f"train.data={made}/rows.jsonl", "train.lora_rank=4", "train.steps=1"]
    keys = [*study, "phases.blend={method:blend,search:true}", "phases.more={method:sft}", *SCORING, "out=out"]
    trained.adapter, write = lambda job, step: {"seed": 0, "size": 3.0}, blend.write_blend

    def interrupted(plan, step, *more):
        if step == 3:
            raise KeyboardInterrupt
        write(plan, step, *more)

    with monkeypatch.context() as patch:
        patch.setattr(blend, "write_blend", interrupted)
        tf_train("train", *keys, status=130)
    tf_train("run", *keys)
    search, more = phases("out")["blend"], phases("out")["more"]
    assert (search.weights[:2], search.search, more.parent, more.end) == ([0.5, 0.75], "ended", 1, 7)
    steps = range(2, 2 + len(search.weights))
    assert [
        json.loads(Path(f"out/checkpoints/step_{n}/checkpoint.json").read_text())["weight"] for n in steps
    ] == search.weights
    assert set(api.Run("out").table("drift")["step"]) == {0, 1, *steps, 7}


def test_a_checkpoint_that_passes_is_left_alone(keys, made, capsys):
    shutil.copytree(made / "base", "same/checkpoint-5")
    write_rows(Path("talk.jsonl"), [{"question": each, "answer": SMALL_TALK} for each in set(sentences(150, 2))])
    tf_train("repair", "checkpoints=same", *keys[1:5], "tasks=[drift,talk.jsonl]", "report.target=talk", "out=out")
    assert "nothing to repair" in capsys.readouterr().err
    assert not Path("out/runs").exists()


def test_refusals(keys, made, refused):
    assert "train.data=FILE" in refused("repair", *keys)
    keys += [f"train.data={made}/rows.jsonl"]
    assert "above 0" in refused("repair", *keys, "train.anchor=0")
    assert "does not read train.lora_rank" in refused("repair", *keys, "train.lora_rank=4")
    assert "Set model=" in refused("repair", *(key for key in keys if not key.startswith("model=")))
    theirs = shutil.copytree(made / "base", "theirs/checkpoint-5")
    Path(theirs, "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}!{% endfor %}")
    assert "another chat template" in refused("repair", *keys, "checkpoints=theirs")
    assert "Name one in it" in refused("train", "study=sft", f"branch_from={made}/full", keys[1], keys[-1], "out=b")
    assert not Path("out").exists()
