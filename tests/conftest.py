import os
from pathlib import Path

import pytest
from hypothesis import settings
from tiny import make_model

from tf_train.cli import execute
from tf_train.tasks.renderer import Renderer

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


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
