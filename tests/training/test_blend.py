from dataclasses import asdict
from itertools import product

import pytest
import torch
from families import make_family
from tiny import load_plainly, make_adapter

from tf_train.checkpoints.base_model import resolve_base
from tf_train.checkpoints.checkpoint import step_folder, write_manifest
from tf_train.checkpoints.locations import locate
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.trajectory import Trajectory
from tf_train.run_folder.folder import RunFolder
from tf_train.training.blend import write_blend
from tf_train.training.plan import BlendPlan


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
    plan = BlendPlan("mix", "blend", start=4, steps=2, parent=4, toward=toward, weights=[0.25, 0.9])
    for step, share in zip(plan.saved_steps, plan.weights, strict=True):
        write_blend(plan, step, base, run)
        expected = {name: (1 - share) * last[name] + share * earlier[name] for name in last}
        torch.testing.assert_close(dict(weights(step)), expected, atol=1e-6, rtol=0)
    checkpoints = Trajectory(ModelUnderTest.of_base(base)).read(locate(None, run))
    assert [(c.step, c.kind, c.adapter) for c in checkpoints[2:]] == [
        (5, "blend", lora),
        (6, "blend", lora),
    ]
    torch.testing.assert_close(weights(4), last)
