"""Every command, key and Python name of commit eca335e, with its default. `interface.json` was written by that code."""

import inspect
import json
from dataclasses import fields

import pytest
from released import STORED

import tf_train
from tf_train.cli import execute
from tf_train.config.compose import shipped_studies
from tf_train.config.keys import walk
from tf_train.config.schema import Config, Phase
from tf_train.results.schema import SCHEMA

RELEASED = json.loads((STORED / "interface.json").read_text())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands(command, capsys):
    assert execute([command, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: tf-train {command} ")


def test_keys_their_defaults_presets_and_columns():
    defaults = {key: default for key, _, default in walk(Config())}
    assert {key: defaults.get(key, "gone") for key in RELEASED["keys"]} == RELEASED["keys"]
    assert set(RELEASED["phase_keys"]) <= {each.name for each in fields(Phase)}
    assert set(RELEASED["studies"]) <= set(shipped_studies())
    assert SCHEMA.names[: len(RELEASED["outcome_columns"])] == RELEASED["outcome_columns"]


@pytest.mark.parametrize("name", RELEASED["python"])
def test_python_names_and_their_parameters(name):
    released = RELEASED["python"][name]
    now = {
        each.name: [each.kind.name, *([] if each.default is each.empty else [each.default])]
        for each in inspect.signature(getattr(tf_train, name)).parameters.values()
    }
    now = json.loads(json.dumps(now))
    if name == "TemporalSampler":
        assert now["seed"] == ["KEYWORD_ONLY", None]  # the run's seed, and 0 where there is no run
        now["seed"] = released["seed"]
    assert [(key, value) for key, value in now.items() if key in released] == list(released.items())
    assert all(len(value) == 2 for key, value in now.items() if key not in released), "a new one has a default"
