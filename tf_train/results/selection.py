"""The columns, tasks and steps of a store that a user asks for by name."""

from collections.abc import Collection, Iterable
from typing import Any

import pandas as pd

from tf_train.errors import UserError, did_you_mean
from tf_train.results.schema import IDENTITY, SCHEMA
from tf_train.results.store import OutcomeStore

_MOST_LISTED = 40


def load_selected(store: OutcomeStore, columns: Any, tasks: Any, steps: Any) -> pd.DataFrame:
    """What a user asks for by name. Each is one value, several, or None for all."""
    columns = _checked("column", columns, SCHEMA.names)
    if tasks is not None or steps is not None:
        present = store.distinct(["task", "step"])
        tasks = _checked("task", tasks, sorted({task for task, _ in present}))
        steps = _checked("step", steps, sorted({step for _, step in present}))
    if columns is None:
        return store.load(None, tasks, steps)
    return store.load(list(dict.fromkeys([*IDENTITY, *columns])), tasks, steps)[columns]


def _checked(kind: str, given: Any, known: Collection[Any]) -> list[Any] | None:
    if given is None:
        return None
    wanted = list(dict.fromkeys(given)) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for each in wanted:
        if each not in known:
            names = [str(name) for name in known]
            listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
            hint = "" if kind == "step" else did_you_mean(str(each), names)
            raise UserError(f"the outcomes have no {kind} {each!r}.{hint} They have: {listed or 'none'}.")
    return wanted
