"""Fingerprints and seeds that are the same in every process, on every machine and in every release."""

import hashlib
import json


def fingerprint(*parts: object) -> str:
    """16 hex digits that depend on nothing but the JSON form of `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A seed of 53 bits, which survives a column of floats. Similar parts give unrelated seeds."""
    return int(fingerprint(*parts), 16) >> 11
