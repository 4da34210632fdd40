import json
import shutil
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import pytest
import torch
from commands import snapshot, tf_train
from families import make_family
from safetensors.torch import load_file
from tiny import change_tensors, load_plainly, make_adapter, make_model, sums, write_rows
from trainers import plain_scores, stored_scores, write_task
from transformers import AutoModelForCausalLM

from tf_train.checkpoints.base_model import resolve_base
from tf_train.checkpoints.checkpoint import saved_steps, step_folder, write_manifest
from tf_train.checkpoints.locations import locate
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.trajectory import Trajectory
from tf_train.errors import RunError
from tf_train.run_folder.folder import RunFolder
from tf_train.training import blend, checkpoint_commit, run_trainer
from tf_train.training.blend import write_blend
from tf_train.training.plan import BlendPlan

PLAN = BlendPlan(name="mix", method="blend", start=4, steps=2, parent=4, toward=0, weights=[0.25, 0.75])


@pytest.mark.parametrize(
    ("family", "lora", "toward"),
    [*product(["llama"], [True, False], [0, 2]), ("qwen3_moe", True, 2), ("qwen3_5", False, 0)],
)
def test_a_blend_is_the_weighted_mean_of_the_merged_weights(tmp_path_factory, tmp_path, family, lora, toward):
    model = make_family(tmp_path_factory.mktemp("base"), family)
    run = RunFolder(tmp_path)
    base = resolve_base(str(model), run)
    run.save_settings({"base": base.record()})
    for step in (2, 4):
        folder = step_folder(run, step)
        make_adapter(folder, model, step) if lora else make_family(folder, family, seed=step)
        write_manifest(folder, {"phase": "sft", "kind": "trained", "dtype": "float32", "base": asdict(base.record())})

    def weights(step):
        loaded = load_plainly(model, step_folder(run, step) if step else model)
        return (loaded.merge_and_unload() if lora and step else loaded).state_dict()

    last, earlier = weights(4), weights(toward)
    plan = replace(PLAN, toward=toward, weights=[0.25, 0.9])
    for step, share in zip(plan.saved_steps, plan.weights, strict=True):
        write_blend(plan, step, base, run, "float32")
        expected = {name: (1 - share) * last[name] + share * earlier[name] for name in last}
        torch.testing.assert_close(dict(weights(step)), expected, atol=1e-6, rtol=0)
    checkpoints = Trajectory(ModelUnderTest.of_base(base)).read(locate(None, run))
    assert [(c.step, c.kind, c.adapter) for c in checkpoints[2:]] == [
        (5, "blend", lora),
        (6, "blend", lora),
    ]
    torch.testing.assert_close(weights(4), last)


# As in a real model, whose weights are about 0.02. A few hundred steps at GRPO's rate of 1e-6 move each by about 2e-5.
WIDE, UPDATE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.02}, 2e-5


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("wide"), **WIDE)
    AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").save_pretrained(folder)
    return folder


def fine_tune(base, folder, dtype):
    random = torch.Generator().manual_seed(0)

    def update(tensors):
        moved = {name: each + UPDATE * torch.randn(each.shape, generator=random) for name, each in tensors.items()}
        return {name: each.to(getattr(torch, dtype)) for name, each in moved.items()}

    change_tensors(shutil.copytree(base, folder), update)


def run_with_step_4(out, model, dtype, lora=False):
    run = RunFolder(out)
    base, folder = resolve_base(str(model), run), step_folder(run, 4)
    run.save_settings({"model": str(model), "base": base.record()})
    if lora:
        make_adapter(folder, model, seed=4, size=UPDATE)
        change_tensors(folder, lambda tensors: {name: each.to(getattr(torch, dtype)) for name, each in tensors.items()})
    else:
        fine_tune(model, folder, dtype)
    kind = {"phase": "sft", "kind": "trained", "weights": "lora" if lora else "full"}
    write_manifest(folder, kind | {"dtype": dtype, "base": asdict(base.record())})
    return run, base


def flat(model):
    return torch.cat([each.detach().double().flatten() for each in model.parameters()])


def share(blended, last, base):
    return float((blended - base) @ (last - base) / (last - base).square().sum())


def loaded(folder, dtype, device="cpu"):
    return flat(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device))


@pytest.mark.parametrize(("saved", "swept"), list(product(["bfloat16", "float16", "float32"], repeat=2)))
def test_a_blend_keeps_its_share_of_a_small_update_as_the_sweep_loads_it(wide, tmp_path, device, saved, swept):
    run, base = run_with_step_4(tmp_path, wide, saved)
    ends = [loaded(folder, swept, device) for folder in (step_folder(run, 4), wide)]
    for step, expected in {5: 0.75, 6: 0.25}.items():
        write_blend(PLAN, step, base, run, swept)
        assert share(loaded(step_folder(run, step), swept, device), *ends) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_average_keeps_an_equal_share_of_each_small_update(wide, tmp_path, dtype):
    run, base = run_with_step_4(tmp_path, wide, dtype)
    for step in (2, 3):
        shutil.copytree(wide, step_folder(run, step))
    write_blend(replace(PLAN, steps=1, weights=[], averaged=[2, 3, 4]), 5, base, run, dtype)
    mean, last, first = (loaded(step_folder(run, step), dtype) for step in (5, 4, 2))
    assert share(mean, last, first) == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_blend_of_adapters_keeps_its_share_in_16_bits(wide, tmp_path, device, dtype):
    run, base = run_with_step_4(tmp_path, wide, dtype, lora=True)

    def update(step):
        """As vLLM holds an adapter: both factors in the model's dtype, with the scale in B."""
        config = json.loads((step_folder(run, step) / "adapter_config.json").read_text())
        stored = load_file(step_folder(run, step) / "adapter_model.safetensors", device)
        factors = {name: each.to(getattr(torch, dtype)) for name, each in stored.items()}
        pairs = [(factors[name], factors[name.replace("_B", "_A")]) for name in sorted(factors) if "lora_B" in name]
        return torch.cat(
            [((b * (config["lora_alpha"] / config["r"])).double() @ a.double()).flatten() for b, a in pairs]
        )

    for step, expected in {5: 0.75, 6: 0.25}.items():
        write_blend(PLAN, step, base, run, dtype)
        assert share(update(step), update(4), 0) == pytest.approx(expected, abs=0.002)


def test_a_blend_is_the_same_each_time(wide, tmp_path):
    run, base = run_with_step_4(tmp_path, wide, "bfloat16")
    files = []
    for _ in range(2):
        write_blend(PLAN, 5, base, run, "bfloat16")
        files.append((step_folder(run, 5) / "model.safetensors").read_bytes())
    assert files[0] == files[1]


@pytest.mark.parametrize(("step", "kept"), [(5, r"0\.9\d\d"), (6, r"0\.0\d\d")])
def test_a_blend_that_was_rounded_to_the_nearest_is_not_saved(wide, tmp_path, monkeypatch, step, kept):
    run, base = run_with_step_4(tmp_path, wide, "bfloat16")
    monkeypatch.setattr(blend, "round_at_random", lambda values, dtype, random: values.to(dtype))
    with pytest.raises(RunError, match=f"keeps {kept} of the update"):
        write_blend(PLAN, step, base, run, "bfloat16")
    assert saved_steps(run) == [4]


@pytest.mark.parametrize("lora", [False, True])
def test_a_blend_that_is_exported_in_16_bits_keeps_its_share(wide, tmp_path, monkeypatch, lora):
    run, base = run_with_step_4(tmp_path / "out", wide, "float32", lora)
    write_blend(PLAN, 6, base, run, "float32")
    # Rounding so small an update adds more noise than an export allows.
    monkeypatch.setattr("tf_train.exporting.model_files._ROUNDED_AWAY", 100)
    tf_train("export", f"out={run.path}", "export.step=6", "export.dtype=bfloat16")
    last = load_plainly(wide, step_folder(run, 4)).float()
    if lora:
        last = last.merge_and_unload()
    kept = share(loaded(run.path / "export", "bfloat16"), flat(last), loaded(wide, "float32"))
    assert kept == pytest.approx(0.25, abs=0.04)


@pytest.fixture
def study(wide, tmp_path, monkeypatch, trained, computed):
    """Its first phase leaves full weights where VERL would."""

    def train_phase(job, schedule, lock, supervisor):
        fine_tune(wide, checkpoint_commit.staging_folder(job, job.plan.end), job.save_dtype)
        job.run.metrics.touch()
        checkpoint_commit.commit(job, job.plan.end)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_trainer, "train_phase", train_phase)
    write_rows(Path("sums.jsonl"), sums([(1, 2)]))
    keys = ["study=sft", f"model={wide}", "train.data=sums.jsonl", "train.steps=1", "train.batch_size=1"]
    return [*keys, "phases.mix={method:blend,weights:[0.25,0.75]}", f"tasks=[{write_task(tmp_path)}]", "out=out"]


def kept_by_the_blends(base, dtype):
    ends = loaded("out/checkpoints/step_1", dtype), loaded(base, dtype)
    return [share(loaded(f"out/checkpoints/step_{step}", dtype), *ends) for step in (2, 3)]


def test_blends_of_an_earlier_release_are_not_presented_and_are_written_again(
    study, wide, monkeypatch, refused, capsys, computed
):
    run = RunFolder("out")
    branch = ["train", "study=sft", "train.data=sums.jsonl", "train.steps=1", "branch_from=out/checkpoints/step_2"]
    with monkeypatch.context() as earlier:
        earlier.setattr(blend, "round_at_random", lambda values, dtype, random: values.to(dtype))
        earlier.setattr(blend, "_check_share", lambda *_: None)
        tf_train("run", *study, "train.save_dtype=bfloat16")
        tf_train(*branch, "out=branch")
    for path in Path().glob("*/checkpoints/*/checkpoint.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "serves"}))
    trained, scores = snapshot(step_folder(run, 1)), stored_scores(run.path)
    branched = snapshot(Path("branch/checkpoints"))

    way_out = f"`tf-train run out={run.path}"
    assert way_out in refused("export", "out=out", "export.step=2")
    assert way_out in refused(*branch, "out=another")
    tf_train("report", "out=out")
    assert "step 2 is not the blend that it says" in capsys.readouterr().out
    tf_train("eval", "out=out", status=2)
    assert set(run.state.evaluation.sweep.failed) == {2, 3}

    computed.clear()
    tf_train("run", "out=out")
    assert "the blends at steps 2, 3 do not have their stated weights" in capsys.readouterr().err
    assert kept_by_the_blends(wide, "bfloat16") == pytest.approx([0.75, 0.25], abs=0.01)
    assert (snapshot(step_folder(run, 1)), {job.checkpoint.step for job in computed}) == (trained, {2, 3})
    for step in (2, 3):
        scores[step] = pytest.approx(plain_scores(wide, step_folder(run, step)), abs=1e-5)
    assert (stored_scores(run.path), run.state.evaluation.sweep.failed) == (scores, {})

    tf_train("run", *branch[1:], "tasks=[pick.jsonl]", "out=branch")
    assert snapshot(Path("branch/checkpoints")) == branched


def test_a_float32_run_that_is_then_swept_in_16_bits_is_blended_again(study, wide, capsys):
    tf_train("run", *study)
    tf_train("eval", "out=out", "eval.dtype=bfloat16", status=2)
    assert "eval.dtype=bfloat16` writes it again" in capsys.readouterr().err
    tf_train("run", "out=out", "eval.dtype=bfloat16")
    assert kept_by_the_blends(wide, "bfloat16") == pytest.approx([0.75, 0.25], abs=0.01)

    shutil.rmtree("out/checkpoints/step_1")
    tf_train("run", "out=out", "eval.dtype=float32", status=2)
    assert "cannot be written again" in capsys.readouterr().err
    assert saved_steps(RunFolder("out")) == [2, 3]
