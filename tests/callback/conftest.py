import pytest
from tiny import make_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), attention_dropout=0.1)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch, computed):
    """Trainer keeps its precision in the environment, and accelerate in a global."""
    from accelerate.state import AcceleratorState

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
