"""The order of a built-in set, in which the first few problems that `eval.limit` keeps are a fair sample."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def spread(kinds: Iterable[Sequence[_Item]]) -> list[_Item]:
    """The kinds take turns, each as often as its size says, and each keeps its own order."""
    placed = [((number + 0.5) / len(kind), item) for kind in kinds for number, item in enumerate(kind)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]
