"""What is refused before any training starts."""

import json
import shutil

import pytest
from commands import snapshot
from tiny import make_adapter, make_model, sums, write_rows


@pytest.fixture
def command(model, tmp_path):
    data = write_rows(tmp_path / "sums.jsonl", sums([(1, 2)]))
    return ["run", "study=sft", f"model={model}", f"train.data={data}", f"tasks=[{data}]", f"out={tmp_path / 'out'}"]


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("train.data=absent.jsonl", "absent.jsonl: no such file"),
        ("train.data=gsm9k", "Did you mean gsm8k?"),
        ("tasks=[absent.csv]", "absent.csv: no such file"),
        ("tasks=[]", "tasks is not set"),
        ("model=./absent", "model=./absent: no such folder"),
        ("model=a/b/c", "model=a/b/c is not a folder, and cannot be fetched"),
        ("model=null", "model is not set"),
        ("train.max_tokens=2", "no row is usable"),
        ("eval.max_tokens=5000", "leaves no room for a prompt"),
        ("eval.gpus_per_worker=99", "needs 99 GPUs"),
        ("train.processes=5", "train.processes"),
    ],
)
def test_a_mistake_leaves_no_run_folder(refused, command, tmp_path, key, said):
    assert said in refused(*command, key)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_no_whole_model(refused, command, model, tmp_path):
    assert "is an adapter" in refused(*command, f"model={make_adapter(tmp_path / 'adapter', model, 0)}")
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "tokenizer" in refused(*command, f"model={bare}")
    (bare / "config.json").unlink()
    assert "has no config.json" in refused(*command, f"model={bare}")


@pytest.mark.parametrize("theirs", ["config.yaml", "checkpoints/step_1/x", "metrics.jsonl"])
def test_someone_elses_folder_is_left_alone(refused, command, tmp_path, theirs):
    write_rows(tmp_path / "out" / theirs, [{"mine": 1}])
    before = snapshot(tmp_path / "out")
    assert "Choose another out=" in refused(*command)
    assert snapshot(tmp_path / "out") == before


def test_too_little_disk_is_refused(refused, command):
    assert "not enough disk space: training needs" in refused(
        *command, "train.steps=1000000", "train.save_every=1", "train.batch_size=1", "train.lora_rank=512"
    )


def test_a_quantized_model_is_refused(tmp_path, refused, trained):
    config = make_model(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}))
    keys = [f"model={config.parent}", f"train.data={write_rows(tmp_path / 'sums.jsonl', sums([(1, 2)]))}"]
    assert "is quantized" in refused("train", "study=sft", *keys, f"out={tmp_path / 'out'}")
