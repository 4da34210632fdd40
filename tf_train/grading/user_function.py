"""A user's own reward or grader, named as module:function or file.py:function."""

import asyncio
import importlib
import inspect
import math
import numbers
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tf_train.data.table import is_blank, parsed
from tf_train.digest import fingerprint
from tf_train.errors import UserError, root_cause
from tf_train.grading.built_in import names_a_function


@dataclass(frozen=True)
class UserFunction:
    name: str
    folder: str  # the user's working folder, where the name starts

    @classmethod
    def find(cls, name: str, key: str, **more: Any) -> "UserFunction":
        """`more` are further arguments that its caller can pass."""
        function = cls(name, str(Path.cwd()))
        try:
            function._arguments("", "", "", **more)
        except Exception as error:  # importing runs the user's code
            raise UserError(f"{key}={name}: {root_cause(error).rstrip('.')}.") from None
        return function

    @property
    def path(self) -> Path:
        return self._loaded[1]

    @property
    def fingerprint(self) -> str:
        """Of the file that defines it. What that file imports is not covered."""
        return fingerprint(self._split()[1], self.path.read_bytes().hex())

    def call(self, response: str, reference: str, prompt: str, **more: Any) -> Any:
        bound = self._arguments(response, reference, prompt, **more)
        value = self._loaded[0](*bound.args, **bound.kwargs)
        value = asyncio.run(value) if inspect.iscoroutine(value) else value
        return _plain(correctness(value) if isinstance(value, dict) else value)

    async def reward(self, response: str, reference: str, prompt: str, **columns: Any) -> dict[str, float]:
        """Its `score`, and the other numbers in the dict that it may return. `columns` are as `for_reward` has them."""
        bound = self._arguments(response, reference, prompt, **columns)
        value: Any = await asyncio.to_thread(self._loaded[0], *bound.args, **bound.kwargs)
        value = await value if inspect.isawaitable(value) else value
        given = {name: _plain(each) for name, each in (value if isinstance(value, dict) else {"score": value}).items()}
        parts = {str(name): float(e) for name, e in given.items() if isinstance(e, numbers.Real) and math.isfinite(e)}
        if "score" not in parts:
            raise ValueError(f"{self.name} returned {value!r}, and a reward must be a finite number, or have a 'score'")
        return parts

    def _arguments(self, response: str, reference: str, prompt: str, **more: Any) -> inspect.BoundArguments:
        signature = inspect.signature(self._loaded[0])
        ours = {"response": response, "reference": reference, "prompt": prompt, **more}
        verls = {"solution_str": response, "ground_truth": reference, **for_reward({})}
        named = {name: value for name, value in (verls | ours).items() if name in signature.parameters}
        # Only by name: a guess by position could score the reference as if it were the response.
        unknown = [
            p.name
            for p in signature.parameters.values()
            if p.name not in named and p.default in (p.empty, None) and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        if unknown or not named.keys() & {"response", "solution_str"}:
            found = f"nothing would be passed for '{unknown[0]}'" if unknown else "it takes no response"
            raise ValueError(f"{found}. Name its parameters response, and reference or prompt if it needs them")
        return signature.bind(**named)

    def _split(self) -> tuple[str, str]:
        where, _, function = self.name.rpartition(":" if ":" in self.name else ".")
        if not where or self.name.endswith(".py"):
            raise ValueError("name a function, as module:function or file.py:function")
        return where, function

    @cached_property
    def _loaded(self) -> tuple[Callable[..., Any], Path]:
        where, function = self._split()
        is_file = where.endswith(".py")
        path = Path(self.folder) / Path(where).expanduser()
        sys.path.append(str(path.parent) if is_file else self.folder)
        names = runpy.run_path(str(path)) if is_file else vars(importlib.import_module(where))
        if not callable(names.get(function)):
            raise ValueError(f"{where} has no function {function}")
        return names[function], Path(names["__file__"])


def for_reward(cells: Mapping[str, Any]) -> dict[str, Any]:
    """A row under VERL's names. `extra_info` has all other columns, and what a column of that name holds."""
    own, source = parsed(cells.get("extra_info")), cells.get("data_source")
    others = {name: cell for name, cell in cells.items() if name != "data_source"}
    if isinstance(own, dict):
        others = {name: cell for name, cell in others.items() if name != "extra_info"} | own
    return {"data_source": "tf_train" if is_blank(source) else source, "extra_info": others}


def correctness(parts: Mapping[str, Any]) -> Any:
    """A reward may also pay for form, or lie on any scale. By VERL's custom, its `acc` then says what is right."""
    return parts.get("acc", parts.get("score"))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def absolute_function(name: str) -> str:
    """A function in the working folder, by a name that holds in any other."""
    if not names_a_function(name):
        return name
    where, _, function = name.rpartition(":" if ":" in name else ".")
    path = Path(where if where.endswith(".py") else f"{where}.py").expanduser()
    return f"{path.absolute()}:{function}" if path.is_file() else name
