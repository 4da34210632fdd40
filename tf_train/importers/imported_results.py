"""What an importer hands over."""

from dataclasses import dataclass, field

import pandas as pd

from tf_train.errors import UserError


class UnknownLayout(UserError):
    """No importer understands the source. `read_source` adds the layouts that are known."""


@dataclass
class ImportedResults:
    outcomes: pd.DataFrame = field(default_factory=pd.DataFrame)  # with some of the store's columns
    scores: pd.DataFrame = field(default_factory=pd.DataFrame)  # of whole tasks
    notes: list[str] = field(default_factory=list)
    groups: dict[str, list[str]] = field(default_factory=dict)
