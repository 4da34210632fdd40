"""A folder for each epoch, beside the model that a script saves at its end."""

from commands import tf_train

from tf_train.checkpoints.locations import locate, remarks_on
from tf_train.run_folder.folder import RunFolder


def test_epochs_beside_the_final_model_are_read_if_they_hold_models(tmp_path):
    saved, out = tmp_path / "saved", RunFolder(tmp_path / "out")
    epochs = [saved / "epoch_0", saved / "epoch_1"]
    for folder in epochs:
        folder.mkdir(parents=True)
    (saved / "config.json").write_text("{}")
    assert [each.place for each in locate(str(saved), out).values()] == [saved]
    for folder in epochs:
        (folder / "config.json").write_text("{}")
    assert {step: each.place for step, each in locate(str(saved), out).items()} == {1: epochs[0], 2: epochs[1]}
    assert "itself is left out" in " ".join(remarks_on(str(saved)))


def test_a_dry_run_warns_of_all_that_the_sweep_would(tmp_path, capsys):
    for name in ("saved", "saved/epoch_0", "saved/epoch_1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
    tf_train("eval", f"checkpoints={tmp_path / 'saved'}", "tasks=[arc_easy]", "dry_run=true")
    warnings = capsys.readouterr().err
    assert "steps count epochs" in warnings
    assert "itself is left out" in warnings
