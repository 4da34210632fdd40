import shutil
import socket

import pytest

from tf_train.errors import UserError
from tf_train.runtime import lease
from tf_train.runtime.lease import Lease


@pytest.fixture
def on(tmp_path, monkeypatch):
    """`on(host)` is the folder's lease as that host sees it."""
    for name, seconds in {"BEAT_SECONDS": 0.05, "EXPIRY_SECONDS": 1.5, "PATIENCE_SECONDS": 0.2}.items():
        monkeypatch.setattr(lease, name, seconds)

    def lease_on(host, folder=tmp_path / "run"):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return Lease(folder, "train")

    return lease_on


@pytest.mark.parametrize("second", ["a", "b"])
def test_a_live_holder_is_refused_on_any_host(on, second):
    with on("a").held():
        assert on(second).holder().endswith(" on a")
        with (
            pytest.raises(UserError, match=r"in use by another tf-train train \(process \d+ on a\)"),
            on(second).held(),
        ):
            pass
    assert on(second).holder() is None
    with on(second).held():
        assert on("c").holder().endswith(f" on {second}")


@pytest.mark.parametrize("second", ["a", "b"])
def test_a_dead_holder_blocks_no_host(on, tmp_path, second):
    with on("a").held():
        left_behind = shutil.copytree(tmp_path / "run", tmp_path / "after the crash")
    with on(second, left_behind).held():
        assert on("c", left_behind).holder().endswith(f" on {second}")
