import gc
import os
import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import workers
from browsers import browser, dark_browser, running_browsers  # noqa: F401
from hypothesis import settings
from tiny import make_model
from vllm_on_cpu import plain_plugin

from tf_train.cli import execute
from tf_train.prompting.renderer import Renderer
from tf_train.runtime import extras

gc.set_threshold(100_000)  # as the command does: scanning the objects of torch and transformers is slow
os.fsync = lambda _: None  # no test cuts the power, and waiting for the disk is a tenth of a small command
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure(config):
    """The product takes any GPU that it sees, and most tests expect a CPU's float32."""
    config.add_cleanup((cache := tempfile.TemporaryDirectory()).cleanup)
    os.environ["TF_TRAIN_CACHE"] = cache.name  # for fixtures that outlive a test
    Path(cache.name, "tokenizers/punkt_tab").mkdir(parents=True)  # IFEval's code downloads this if it is missing
    os.environ["NLTK_DATA"] = cache.name
    if config.option.markexpr != "gpu" and torch.cuda.device_count():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if (item.get_closest_marker("trainer") or item.get_closest_marker("verl")) and not find_spec("verl"):
        pytest.skip("needs VERL")


@pytest.fixture(autouse=True)
def skipped_where_training_is_refused(request, monkeypatch):
    """Without VERL. A test of scoring fails instead, since nothing there may ask for it."""
    if request.path.parent.name in ("config", "pipeline", "runtime", "training") or request.path.stem == "test_manual":
        monkeypatch.setattr(extras, "UserError", lambda message: pytest.skip("needs VERL"))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def new_user(tmp_path_factory, monkeypatch):
    """Each test is a user who has named no judge and no function yet, and has no base model's results."""
    user = tmp_path_factory.getbasetemp() / "users" / uuid.uuid4().hex
    monkeypatch.setenv("XDG_CONFIG_HOME", str(user))
    monkeypatch.setenv("TF_TRAIN_CACHE", str(user / "cache"))


def _from_environment(name):
    if name not in os.environ:
        pytest.skip(f"{name} is not set")
    return os.environ[name]


@pytest.fixture(scope="session")
def real_data():
    return Path(_from_environment("TF_TRAIN_TEST_DATA"))


@pytest.fixture(scope="session")
def real_cases():
    return Path(_from_environment("TF_TRAIN_TEST_CASES"))


@pytest.fixture(scope="session")
def real_model():
    return _from_environment("TF_TRAIN_TEST_MODEL")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def renderer(model):
    return Renderer(model)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test for the GPU also runs on the CPU, so that it cannot rot."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and -m gpu")
    return request.param


@pytest.fixture
def computed(monkeypatch):
    return workers.watch(monkeypatch)


@pytest.fixture
def trained(monkeypatch):
    import without_verl

    return without_verl.install(monkeypatch)


@pytest.fixture
def refused(capsys):
    """Run a command that must be refused, and return its one line."""

    def run(*arguments):
        capsys.readouterr()
        status = execute([str(argument) for argument in arguments])
        lines = capsys.readouterr().err.splitlines()
        assert (status, len(lines)) == (2, 1), lines
        return lines[0]

    return run


@pytest.fixture(scope="session")
def vllm_on_cpu(tmp_path_factory):
    """Lets the real vLLM run with no GPU, in this process and in those that it starts."""
    if not find_spec("vllm"):
        pytest.skip("needs vLLM")
    with plain_plugin.registered(tmp_path_factory.mktemp("plugins")):
        yield
