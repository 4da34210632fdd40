import pytest
from released import copy_released


@pytest.fixture
def run(tmp_path, monkeypatch, computed):
    """A finished and scored run of two phases, as `run` in the working folder."""
    monkeypatch.chdir(copy_released(2, tmp_path))
    return tmp_path / "run"
