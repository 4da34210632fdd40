"""What an importer hands over, and how folders without a step in their name get one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from tf_train.errors import UserError

_END_OF_TRAINING = re.compile(r"(?<![a-z])(?:final|last|latest|best|merged)(?![a-z])[^/]*/?$", re.IGNORECASE)


class UnknownLayout(UserError):
    """No importer understands the source. `read_source` adds the layouts that are known."""


@dataclass
class ImportedResults:
    outcomes: pd.DataFrame = field(default_factory=pd.DataFrame)  # with some of the store's columns
    scores: pd.DataFrame = field(default_factory=pd.DataFrame)  # of whole tasks
    notes: list[str] = field(default_factory=list)
    groups: dict[str, list[str]] = field(default_factory=dict)


def is_named(model: str, base: str | None) -> bool:
    """Whether `model=` names it, whole or by its last parts, as a path or as lm-eval's folder for it."""
    own = "/" + model.replace("__", "/").strip("/")
    return bool(base) and own.endswith("/" + str(base).replace("__", "/").strip("/"))


def number_models(steps: Mapping[str, int | None], notes: list[str]) -> dict[str, int]:
    """`steps` has each model's step where a name gives it, oldest result first."""
    known = {name: step for name, step in steps.items() if step is not None}
    unknown = [name for name in steps if name not in known]
    if len(unknown) == 1 and 0 not in known.values() and not (known and _END_OF_TRAINING.search(unknown[0])):
        if known:
            notes.append(f"{unknown[0]} names no step, and is taken for the base model, step 0.")
        return known | {unknown[0]: 0}
    if unknown and any(known.values()):
        raise UserError(f"nothing says the step of {_listed(unknown)}. Give each its own: 'source={{0:a,100:b}}'.")
    if unknown:
        notes.append(
            f"no name gives a step, so {_listed(unknown)} are steps 1 to {len(unknown)}, in the order of their "
            "evaluation. If training had another order, import them anew with 'source={0:a,100:b}'."
        )
    return known | {name: number for number, name in enumerate(unknown, 1)}


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:3], "..."] if len(names) > 4 else names)
