import json

import pytest
from safetensors.torch import save_file
from tiny import make_adapter, make_run

from tf_train.errors import UserError
from tf_train.trajectory.base_model import resolve_base
from tf_train.trajectory.checkpoint import read_trajectory


def test_steps_are_in_order_and_a_folder_without_its_manifest_is_invisible(model, tmp_path):
    run = make_run(tmp_path, model, steps=[300, 5, 40])
    make_adapter(run.checkpoints / "step_7", model, 0)
    trajectory = read_trajectory(run, resolve_base(str(model), run))
    assert [checkpoint.step for checkpoint in trajectory] == [0, 5, 40, 300]
    assert len({checkpoint.weights for checkpoint in trajectory}) == 4


def zero_alpha(folder):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 0}))


def cut_short(folder):
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (zero_alpha, "lora_alpha is 0"),
        (cut_short, "is damaged"),
        (lambda folder: save_file({}, folder / "adapter_model.safetensors"), "holds no tensors"),
        (lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "pickled"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(model, tmp_path, spoil, said):
    run = make_run(tmp_path, model, steps=[2])
    spoil(run.checkpoints / "step_2")
    with pytest.raises(UserError, match=f"step_2.*{said}"):
        read_trajectory(run, resolve_base(str(model), run))
