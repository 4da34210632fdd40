"""Importing results in tests."""

from pathlib import Path

import pandas as pd
from commands import tf_train

from tf_train.config.compose import compose_keywords
from tf_train.config.stages import ImportConfig
from tf_train.importers.source import read_source
from tf_train.importers.storing import store_imported
from tf_train.run_folder.folder import RunFolder


def imported(source, *keys, out="run"):
    tf_train("import", f"source={source}", f"out={out}", *keys)
    return pd.read_csv(f"{out}/report/accuracy.csv")


def read(source, **keys):
    return read_source(ImportConfig.of(compose_keywords({"source": str(source), **keys}).config))


def stored(source, out="run"):
    """With no report, which takes most of an import's time."""
    return store_imported(read(source), str(source), RunFolder(out))


def saved(text, name="t.csv"):
    Path(name).write_text(text, "utf-8", newline="")
    return name
