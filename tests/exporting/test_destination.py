"""Nothing of a user's is lost, and a repeat does no work."""

import shutil
from pathlib import Path

import pytest
from commands import snapshot
from tiny import make_adapter, make_run

import tf_train
from tf_train import atomic
from tf_train.exporting import model_files
from tf_train.run_folder.folder import RunFolder

EXPORT = Path("out/export")


@pytest.fixture(autouse=True)
def run(export, model):
    return make_run("out", shutil.copytree(model, Path("base").absolute()))


def test_a_repeat_loads_no_model_and_keeps_what_the_user_did(export, monkeypatch):
    export("export.step=2")
    monkeypatch.delattr(model_files, "write_model")
    written = {path: path.stat().st_mtime_ns for path in EXPORT.iterdir()}
    assert "already holds this model" in export("export.step=2")
    assert written == {path: path.stat().st_mtime_ns for path in EXPORT.iterdir()}

    card = (EXPORT / "README.md").read_text()
    (EXPORT / "README.md").write_text("My own words")
    before = snapshot(Path())
    assert "README.md was edited, and is left as it is" in export("export.step=2")
    assert "README.md was added or edited" in export("export.step=4", status=2)
    assert snapshot(Path()) == before

    (EXPORT / "README.md").unlink()
    (EXPORT / "notes.txt").write_text("mine")
    export("export.step=2")
    assert (EXPORT / "README.md").read_text() == card
    assert "notes.txt was added or edited" in export("export.step=4", status=2)


def test_an_earlier_export_is_replaced_whole_or_not_at_all(export, monkeypatch):
    export("export.step=2")
    before, move = snapshot(Path()), atomic.move

    def interrupted(source, target):
        if source.is_dir():
            raise KeyboardInterrupt
        move(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "move", interrupted)
        export("export.step=4", status=130)
    assert snapshot(Path()) == before
    assert "replaces an earlier export of step 2" in export("export.step=4")
    after = snapshot(Path())
    assert after.keys() == before.keys()
    assert after[EXPORT / "model.safetensors"] != before[EXPORT / "model.safetensors"]


def test_folders_that_are_not_its_own_are_refused(export):
    Path("mine").mkdir()
    Path("mine/config.json").write_text("{}")
    make_run("other", Path("base").absolute(), steps=[2])
    before = snapshot(Path())
    causes = {
        "has files that tf-train export did not write": ["mine", "base", "out", "."],
        "is a file": ["mine/config.json", "mine/config.json/model"],
        "belongs to a model, its checkpoints or a run": [
            *("base/final", "out/checkpoints/step_2", "out/checkpoints/step_9", "out/report/model"),
            *("out/runs/final", "other/checkpoints/final", "mine/../out/checkpoints/final"),
        ],
    }
    for cause, targets in causes.items():
        for target in targets:
            for dry_run in ("true", "false"):
                assert cause in export("export.step=2", f"export.to={target}", f"dry_run={dry_run}", status=2), target
    assert snapshot(Path()) == before


def test_another_trainers_folder_is_refused_unless_the_run_is_in_it(export, model):
    make_adapter(Path("theirs/checkpoint-1"), model, 1)
    for out in ("sweep", "theirs/sweep"):
        RunFolder(out).save_settings({"checkpoints": str(Path("theirs").absolute())})
    assert "belongs to a model" in export("out=sweep", "export.step=1", "export.to=theirs/checkpoint-2", status=2)
    assert "theirs/sweep/export" in export("out=theirs/sweep", "export.step=1", "dry_run=true")


def test_a_dry_run_writes_nothing(export):
    before = sorted(Path().rglob("*"))
    assert f"Would export step 4 of {Path('out').absolute()} to " in export("export.step=4", "dry_run=true")
    assert "there is no step 3" in export("export.step=3", "dry_run=true", status=2)
    assert sorted(Path().rglob("*")) == before


def test_the_python_function_returns_the_folder(export):
    export("export.step=2", "export.to=final")
    assert tf_train.export(out="out", export={"step": 2, "to": Path("final")}) == Path("final").absolute()
    assert callable(tf_train.export)
