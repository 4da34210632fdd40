import pytest
from tiny import make_adapter, make_run

from tf_train.checkpoints.locations import locate
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder


def test_steps_are_in_order_and_a_folder_without_its_manifest_is_invisible(model, tmp_path):
    run = make_run(tmp_path, model, steps=[300, 5, 40])
    make_adapter(run.checkpoints / "step_7", model, 0)
    for entries in (None, str(run.path), [str(run.checkpoints)]):
        assert list(locate(entries, run)) == [5, 40, 300]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("UWNSL/Qwen2.5-7B-deepscaler_4k_step_32", 32),
        ("allenai/OLMo-2-1124-7B@stage1-step1000-tokens5B", 1000),
        ("EleutherAI/pythia-160m@step143000", 143000),
        ("./run_step_9/global_step_20/actor/huggingface", 20),
        ("./a/Checkpoint-0040", 40),
        ("./a/iter_0000300", 300),
        ("./a/150", 150),
    ],
)
def test_the_step_in_a_name(tmp_path, name, step):
    assert set(locate([name, "./other/step_7"], RunFolder(tmp_path))) == {7, step}


@pytest.mark.parametrize("name", ["sft-500steps-1e-5", "grpo_200steps_8gpu", "ghostwriter-7", "ckpt-7b", "m_step2k_v2"])
def test_a_number_that_is_no_step(tmp_path, name):
    with pytest.raises(UserError, match="its name gives no step"):
        locate([f"./{name}", "./step_9"], RunFolder(tmp_path))


def test_a_folder_yet_to_come_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs").mkdir()
    assert locate("outputs/first", RunFolder("out"), may_be_empty=True) == {}
