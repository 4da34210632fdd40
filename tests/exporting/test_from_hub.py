"""Checkpoints that lie on a hub, which runs on loopback."""

from pathlib import Path

import torch
from commands import tf_train
from evaluation.test_hub import hub  # noqa: F401
from huggingface_hub import ModelCard
from tiny import load_as_saved, make_model
from trainers import write_task


def test_the_commit_that_was_scored_is_exported(export, hub, computed):  # noqa: F811
    _, scored, later = (
        make_model(hub.root / "org/m" / name, seed=n) for n, name in enumerate(["main", "step8", "new"])
    )
    tf_train("eval", "out=out", "checkpoints=org/m@step*", "model=org/m", f"tasks=[{write_task(Path())}]")
    hub.moved["step8"], downloads = later, len(hub.downloads)
    export("export.step=8", "dry_run=true")
    assert len(hub.downloads) == downloads
    export("export.step=8")
    export("export.step=8")
    assert len(hub.downloads) == downloads + 1
    torch.testing.assert_close(load_as_saved("out/export").state_dict(), load_as_saved(scored).state_dict())
    assert ModelCard.load("out/export/README.md").data.base_model == "org/m"
