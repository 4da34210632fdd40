"""Fingerprints and seeds that are the same in every process, on every machine and in every release."""

import hashlib
import json
from collections.abc import Iterable


def fingerprint(*parts: object) -> str:
    """16 hex digits that depend on nothing but the JSON form of `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def fingerprint_of_lists(lists: Iterable[tuple[float, Iterable[str]]]) -> str:
    """`fingerprint([[number, [text, ...]], ...])`, without holding the texts."""
    digest = hashlib.sha256(b"[[")
    for place, (number, texts) in enumerate(lists):
        digest.update(f"{', ' if place else ''}[{json.dumps(number)}, [".encode())
        for inner, text in enumerate(texts):
            digest.update(f"{', ' if inner else ''}{json.dumps(text)}".encode())
        digest.update(b"]]")
    digest.update(b"]]")
    return digest.hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A seed of 53 bits, which survives a column of floats. Similar parts give unrelated seeds."""
    return int(fingerprint(*parts), 16) >> 11
