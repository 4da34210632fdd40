"""`train.anchor` and `train.eaft`, against plain transformers with the base model live beside the trained one."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from able import TEMPLATE
from commands import metrics, tf_train
from safetensors.torch import load_file
from tiny import load_plainly, make_model, sums, write_rows

from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Generation
from tf_train.tasks.abilities.members import MEMBERS, ability_task
from tf_train.tasks.drift_prompts import drift_task
from tf_train.training.data import varied_prompts
from tf_train.training.data.replay import read_replay
from tf_train.training.data.schedule import ScheduledRows
from tf_train.training.trainers.losses import Anchored, token_log_probs

SPLIT = ["train.processes=2", "train.verl.sft.data.max_token_len_per_gpu=150"]


@pytest.fixture
def keys(model, tmp_path, monkeypatch, computed):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("sums.jsonl"), sums((n, 1) for n in range(6, 12)))
    small = ["train.batch_size=4", "train.replay_tokens=24", "train.save_every=1", "train.lr=0.01"]
    return ["study=sft", f"model={model}", "train.data=sums.jsonl", *small, "train.anchor=0.7", "out=out"]


def coarse_kl(base_logits, logits, kept):
    """Over the base's likeliest tokens, and all others as one."""
    order = base_logits.argsort(-1, descending=True)
    theirs, ours = (each.double().softmax(-1).gather(1, order) for each in (base_logits, logits))
    if kept < order.shape[1]:
        theirs, ours = (torch.cat([each[:, :kept], each[:, kept:].sum(1, keepdim=True)], 1) for each in (theirs, ours))
    return (theirs * (theirs / ours).log()).sum(1)


@pytest.mark.parametrize(("kept", "sharpness"), [(5, 1), (5, 12), (40, 1)], ids=["top 5", "very sure", "all"])
def test_the_kl_and_its_gradient(kept, sharpness):
    torch.manual_seed(0)
    base, logits = torch.randn(9, 40), (sharpness * torch.randn(9, 40)).requires_grad_()
    labels, weights, places = torch.randint(40, (9,)), torch.rand(9), torch.tensor([1, 2, 7])
    expected = (
        logits.double().log_softmax(-1)[range(9), labels].index_put((places,), -coarse_kl(base, logits, kept)[places])
    )
    top = base[places].log_softmax(-1).topk(kept)
    anchored = Anchored(torch.tensor([-1, 0, 1, -1, -1, -1, -1, 2, -1]), top.indices, top.values)
    found, _ = token_log_probs(logits * 1, labels, torch.ones(9), False, anchored)
    assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    ours, theirs = (torch.autograd.grad((each * weights).sum(), logits)[0] for each in (found, expected))
    assert torch.allclose(ours, theirs, atol=1e-5)


def plain_step(base, model, rows, eaft):
    """The loss, its KL and the norm of its gradient."""
    task, kls = [], []
    for row in rows:
        tokens, learned = torch.tensor([row.tokens]), torch.tensor(row.learn[1:])
        logits = model(tokens).logits[0, :-1][learned]
        if row.likeliest:
            kls.append(coarse_kl(base(tokens).logits[0, :-1][learned].detach(), logits, 64).mean())
            continue
        losses = torch.nn.functional.cross_entropy(logits, tokens[0, 1:][learned], reduction="none")
        entropy = torch.distributions.Categorical(logits=logits.detach().topk(20).values).entropy()
        task.append(losses * entropy / math.log(20) if eaft else losses)
    kl = torch.stack(kls).mean()
    loss = torch.cat(task).mean() + 0.7 * kl
    trained = [each for name, each in model.named_parameters() if "lora" in name or not hasattr(model, "peft_config")]
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)])
    return {"loss": loss.item(), "anchor_kl": kl.item(), "grad_norm": gradient.norm().item()}


@pytest.mark.trainer
@pytest.mark.parametrize(
    "more",
    [
        [*SPLIT, "train.eaft=true"],
        [*SPLIT, "train.lora_rank=4", "train.verl.sft.model.use_remove_padding=false"],
    ],
    ids=["all weights, packed, EAFT", "LoRA, padded"],
)
def test_loss_and_gradient_are_a_plain_implementations_however_a_batch_is_split(keys, model, more):
    tf_train("train", *keys, "train.steps=2", "train.anchor_rows=7", *more)
    rows, trained = ScheduledRows(Path("out/trainer/sft")), load_plainly(model, Path("out/checkpoints/step_1"))
    second = [rows[place] for place in range(len(rows)) if rows.steps[place] == 1]
    assert [bool(row.likeliest) for row in second] == [False] * 4 + [True] * 7
    expected = plain_step(load_plainly(model, model), trained.requires_grad_(), second, "train.eaft=true" in more)
    first, logged = metrics(Path("out"))
    assert first["anchor_kl"] == pytest.approx(0, abs=1e-5)
    assert expected["anchor_kl"] > 0.01
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.trainer
@pytest.mark.parametrize(
    "more",
    [
        pytest.param(["train.lora_rank=4", "train.verl.sft.engine.mixed_precision.param_dtype=bf16"], id="16-bit LoRA"),
        pytest.param([], marks=pytest.mark.extended, id="all weights"),
    ],
)
def test_a_resumed_run_has_the_same_weights_and_they_are_trained_in_float32(keys, more):
    keys += more
    tf_train("train", *keys, "train.steps=2")
    tf_train("train", *keys, "train.steps=4")
    shutil.copytree("out/replay", "whole/replay")  # drawn in one batch, they would differ in their last digits
    tf_train("train", *keys, "train.steps=4", "out=whole")
    resumed, whole = (load_file(*Path(out, "checkpoints/step_4").glob("*.safetensors")) for out in ("out", "whole"))
    assert all(resumed[name].equal(whole[name]) for name in whole)
    assert not any(each.equal(each.bfloat16().float()) for each in resumed.values())
    (state,) = Path("out").rglob("optim_world_size*.pt")
    assert {each["exp_avg"].dtype for each in torch.load(state)["state"].values()} == {torch.float32}


def test_the_tasks_rows_stay_as_they_are_and_most_responses_are_openings(keys, trained):
    tf_train("train", *keys, "train.steps=4", "variants.plain.train.anchor=0")
    anchored, plain = (ScheduledRows(Path(out, "trainer/sft")) for out in ("out", "out/runs/plain"))
    rows = [anchored[place] for place in range(len(anchored))]
    assert [row for row in rows if not row.likeliest] == [plain[place] for place in range(len(plain))]
    lengths = sorted(sum(row.learn) for row in rows if row.likeliest)
    assert (len(lengths), lengths[20]) == (24, 6)
    assert 6 < lengths[-1] <= 24


def teachers(computed):
    found = {job.checkpoint.folder for job in computed if job.decoding}
    computed.clear()
    return found


def test_a_branch_and_an_export_of_an_export_learn_from_the_original(
    keys, model, trained, computed, refused, monkeypatch
):
    keys += ["train.steps=1", "train.lora_rank=4"]
    tf_train("train", *keys)
    assert teachers(computed) == {model}
    tf_train("train", *keys, "branch_from=out/checkpoints/step_1", "out=branch")
    assert teachers(computed) == {model}
    for source, name in (("out", "first"), ("after_first", "second")):
        tf_train("export", f"out={source}", "export.step=1", f"export.to={name}")
        assert str(model.parent) not in Path(name, "tf_train_export.json").read_text()
        tf_train("train", *keys, f"model={name}", "train.replay=0.25", f"out=after_{name}")
        assert teachers(computed) == {model}

    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("another user").absolute()))
    assert "train.original=MODEL" in refused("train", *keys, "model=second", "out=elsewhere")
    tf_train("train", *keys, "model=second", "train.original=second", "out=elsewhere")
    assert teachers(computed) == {Path("second").resolve()}
    other = make_model(Path("other"), alphabet="abc")
    assert "another tokenizer" in refused("train", *keys, f"train.original={other}", "out=third")


def test_prompts_are_of_every_kind_that_the_template_has(tmp_path):
    def generate(requests, decoding):
        return [Generation(" went on. And on. And", [7], [0.0], True) for _ in requests]

    def texts(**template):
        renderer = Renderer(make_model(tmp_path / str(len(template)), **template))
        prompts = varied_prompts.write_prompts(range(100), renderer, generate, "seed")
        return prompts, [renderer.tokenizer.decode(each.tokens) for each in prompts]

    prompts, able = texts(template=TEMPLATE)
    assert len({each.text for each in prompts}) > 70
    assert [sum(each.text.endswith(end) for each in prompts) for end in ("went on.", "And on.", "And")] == [45, 45, 10]
    assert sum("<system>" in text for text in able) == 20, "system prompts, and tools"
    assert sum(text.count("<user>") == 2 for text in able) == 10
    assert 30 < sum(text.endswith("</think>\n\n") for text in able) < 70
    assert sum("<system>" in text for text in texts()[1]) == 10


def test_no_first_words_or_tools_are_those_of_a_check():
    words = varied_prompts._first_words()
    tasks = [drift_task(), *map(ability_task, MEMBERS)]
    asked = json.dumps([[problem.question, problem.turns] for task in tasks for problem in task.problems])
    assert not [name for name in words["tools"] if name in asked]
    assert max(len(each.split()) for each in words["openers"] + words["languages"]) <= 2


def test_a_prompt_that_a_task_asks_is_never_anchored(keys, trained):
    Path("prompts.txt").write_text(f"{drift_task().problems[0].question}\nName a bird.")
    tf_train("train", *keys, "train.steps=1", "train.replay_prompts=prompts.txt")
    (path,) = Path("out/replay").iterdir()
    assert {row.prompt for row in read_replay(path)} == {"Name a bird."}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["study=grpo"], "kl_loss_coef"),
        (["train.anchor=-1"], "0 or more"),
        (["phases.rl={method:grpo,eaft:true}"], "are for SFT"),
    ],
)
def test_refusals(keys, refused, more, message):
    assert message in refused("train", *keys, *more)
