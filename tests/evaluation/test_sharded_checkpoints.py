"""FSDP's and DeepSpeed's folders. Expected scores come from the same weights, saved and loaded plainly."""

import os
import pickle
import re
import shlex
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from commands import tf_train
from safetensors.torch import load_file
from tiny import change_tensors, load_plainly, make_adapter, make_model
from trainers import plain_scores, stored_scores, write_shards


def save_dcp(state, folder):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=folder, no_dist=True)


def assert_scores(model, plain):
    assert stored_scores("out")[10] == pytest.approx(plain_scores(model, plain), abs=1e-4)


@pytest.fixture
def plain(evaluate):
    return make_model(Path("plain"), seed=10)


@pytest.mark.parametrize("layout", ["accelerate", "with_optimiser", "flat", "a_file_for_each_rank"])
def test_fsdp_shards_are_scored_with_the_bases_config(evaluate, model, plain, layout):
    trained, folder = load_plainly(model, plain), Path("theirs/checkpoint-10")
    state = trained.state_dict()
    if layout == "accelerate":
        save_dcp({"model": state}, folder / "pytorch_model_fsdp_0")
    elif layout == "a_file_for_each_rank":
        folder.mkdir(parents=True)
        for rank, path in enumerate(sorted(write_shards(Path("verl"), trained, model).glob("*.pt"))):
            path.rename(folder / f"pytorch_model_fsdp_0_rank{rank}.bin")
    else:
        moments = {"state": {name: {"exp_avg": each * 0} for name, each in state.items()}, "step": 10}
        save_dcp(state if layout == "flat" else {"app": {"model": state, "optim": moments}}, folder)
    assert "has no config.json. Set model=" in evaluate("checkpoints=theirs", status=2)
    evaluate(f"checkpoints={folder}", f"model={model}")
    assert_scores(model, plain)


def test_fsdp_shards_are_exported(evaluate, model, plain):
    save_dcp({"model": load_plainly(model, plain).state_dict()}, Path("theirs/checkpoint-10/pytorch_model_fsdp_0"))
    evaluate("checkpoints=theirs", f"model={model}")
    tf_train("export", "out=out", "export.step=10", "export.to=one")
    assert plain_scores(model, Path("one")) == pytest.approx(plain_scores(model, plain), abs=1e-4)


@pytest.mark.parametrize(
    ("whole_state", "options"), [(False, {}), (True, {}), (True, {"modules_to_save": ["norm"], "use_dora": True})]
)
def test_a_sharded_adapter_is_scored(evaluate, model, whole_state, options):
    plain, folder = make_adapter(Path("plain"), model, 10, **options), Path("theirs/checkpoint-10")
    change_tensors(plain, lambda tensors: {name: each * 1.5 for name, each in tensors.items()})
    state = load_plainly(model, plain).state_dict() if whole_state else load_file(plain / "adapter_model.safetensors")
    save_dcp({"model": state}, folder / "pytorch_model_fsdp_0")
    shutil.copy(plain / "adapter_config.json", folder)
    evaluate("checkpoints=theirs")
    assert_scores(model, plain)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda f: (f / ".metadata").write_bytes(pickle.dumps(MakesAFolder())), "asks to run posix.mkdir"),
        (lambda f: (f / ".metadata").unlink(), "lacks .metadata"),
        (lambda f: (f / "__0_0.distcp").unlink(), "Did every node write"),
    ],
)
def test_damaged_shards_are_named_and_no_code_in_them_runs(evaluate, model, plain, damage, said):
    save_dcp(load_plainly(model, plain).state_dict(), folder := Path("theirs/checkpoint-10"))
    damage(folder)
    assert said in evaluate("checkpoints=theirs", f"model={model}", status=2)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("checkpoint", "tag", "beside"),
    [
        ("checkpoint-10", "global_step10", "config"),  # Trainer
        ("checkpoint-10", "global_step10", "empty_tensors"),
        ("checkpoint-10", "global_step10", "no_tensors"),
        ("step_10", "pytorch_model", None),  # Accelerate
        ("global_step10", ".", None),  # DeepSpeed alone
    ],
)
def test_zero_partitions_name_the_command_after_which_they_are_scored(evaluate, model, plain, checkpoint, tag, beside):
    folder = Path("their run", checkpoint).absolute()
    (folder / tag).mkdir(parents=True)
    for name in ("zero_pp_rank_0_mp_rank_00_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"):
        (folder / tag / name).write_bytes(pickle.dumps(MakesAFolder()))
    if beside:
        shutil.copy(plain / "config.json", folder)
    if is_split := beside in ("empty_tensors", "no_tensors"):
        shutil.copy(plain / "model.safetensors", folder)
        change_tensors(folder, lambda tensors: {name: torch.empty(0) for name in tensors if beside != "no_tensors"})
    keys = "checkpoints=their run", f"model={model}"
    expected = ["python", "-m", "deepspeed.utils.zero_to_fp32", str(folder), str(folder), "--tag", tag]
    for said in (evaluate(*keys, "dry_run=true"), evaluate(*keys, status=2)):
        *command, option = shlex.split(re.findall("`(python .*?)`", said)[-1])
        assert (command, option) == (expected, "--safe_serialization")
    # The converter splits a large model, and may leave an older file in place.
    shutil.copy(plain / "model.safetensors", folder / "model-00001-of-00001.safetensors" if is_split else folder)
    evaluate(*keys)
    assert_scores(model, plain)
    assert not Path("ran").exists()
