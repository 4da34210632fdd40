"""The names that the manual of commit 0f69931 shows still exist."""

import json

from released import STORED

import tf_train
from tf_train.cli.help import COMMANDS
from tf_train.config.compose import shipped_studies
from tf_train.config.keys import walk
from tf_train.config.schema import Config
from tf_train.results.schema import SCHEMA


def test_no_name_is_gone():
    now = {
        "commands": COMMANDS,
        "keys": [key for key, *_ in walk(Config())],
        "studies": shipped_studies(),
        "outcome_columns": SCHEMA.names,
        "python": tf_train.__all__,
    }
    released = json.loads((STORED / "released_names.json").read_text())
    assert [name for kind, names in now.items() for name in released[kind].split() if name not in names] == []
