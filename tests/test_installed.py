"""The main job, from an installed copy outside the checkout. Dependencies are borrowed from this environment."""

import shutil
import site
import subprocess
import sys
import venv

import pandas as pd
import pytest
from commands import CHECKOUT, beyond_loopback, run_watched
from tiny import sums, write_rows

pytestmark = pytest.mark.trainer


def install(requirement, folder):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    # A path in a .pth file does not bring its own .pth files along, so the checkout stays out of sight.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "bin/python"
    pip = [python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    subprocess.run([*pip, requirement], check=True, cwd=folder)
    where = subprocess.check_output([python, "-c", "import tf_train; print(tf_train.__file__)"], text=True, cwd=folder)
    assert where.startswith(str(folder))
    return folder / "bin/tf-train"


def check_run(out):
    adapters = sorted(path.parent.name for path in out.glob("checkpoints/*/adapter_model.safetensors"))
    assert adapters == ["step_2", "step_4", "step_6"]
    outcomes = pd.read_parquet(out / "outcomes")
    assert outcomes.groupby("step").size().to_dict() == dict.fromkeys([0, 2, 4, 6], 5)
    accuracy = pd.read_csv(out / "report/accuracy.csv")
    assert accuracy.accuracy.tolist() == pytest.approx(outcomes.groupby("step").correct.mean().tolist())
    assert pd.read_csv(out / "report/forgetting.csv").final[0] == accuracy.accuracy.iloc[-1]
    return accuracy


KEYS = ["study=sft", "train.steps=6", "train.batch_size=1", "train.save_every=2", "train.lora_rank=4", "out=r"]


def test_the_wheel_runs_the_main_job_and_nothing_leaves_the_machine(model, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path / "dist"]
    subprocess.run(build, cwd=CHECKOUT, check=True)
    tf_train = install(next((tmp_path / "dist").glob("*.whl")), tmp_path / "environment")
    write_rows(tmp_path / "sums.jsonl", sums((n, 1) for n in range(5)))
    row = {"question": "q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "A"}
    write_rows(tmp_path / "data/arc_easy/test.jsonl", [row] * 5)
    command = [tf_train, "run", *KEYS, f"model={model}", "train.data=sums.jsonl", "data_dir=data", "tasks=[arc_easy]"]
    # Two workers, so that Ray starts too.
    assert beyond_loopback(run_watched([*command, "eval.workers=2"], tmp_path)) == set()
    check_run(tmp_path / "r")


@pytest.mark.extended
def test_the_git_url_runs_the_main_job_on_a_real_model(real_model, real_data, tmp_path):
    if not shutil.which("git") or not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout")
    tf_train = install(f"git+{CHECKOUT.as_uri()}", tmp_path / "environment")
    work = tmp_path / "work"
    work.mkdir()
    keys = [f"model={real_model}", f"data_dir={real_data}", "train.data=gsm8k", "tasks=[arc_easy]", "eval.limit=5"]
    done = subprocess.run([tf_train, "run", *KEYS, *keys], cwd=work, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    check_run(work / "r")
    assert [path.name for path in work.iterdir()] == ["r"]
    assert "From the base model to step 6, the last checkpoint:" in done.stdout
    ours = ("Training ", "train sft ", "Grader of ", "Scoring ", "eval ", "The whole report is ")
    assert [line for line in done.stderr.splitlines() if not line.startswith(ours)] == []
