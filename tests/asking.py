"""Driving an engine by hand."""

from itertools import count

from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.weights import fingerprint_weights, read_config
from tf_train.engines.interface import EngineJob
from tf_train.prompting.requests import Continuation

QUESTION = [1, 20, 21, 22]
PAIRS = [
    *(Continuation(QUESTION, choice) for choice in ([30, 31], [30, 32], [30], [33], [30, 31, 34], [30, 31])),
    Continuation([1], [40]),
    Continuation([1, 9], [10, 11, 12, 13, 14]),
    Continuation([8, *range(10, 100), *range(10, 100)], [7, 7]),
]
_keys = count()


def at(folder):
    rank = read_config(folder, "").get("r", 0)
    return Checkpoint(1, "sft", "trained", folder.name, folder, fingerprint_weights(folder), rank)


def ask_all(engine, *jobs):
    """Each job is a folder, requests and perhaps a decoding. They are all submitted before the first step."""
    keys, done = [next(_keys) for _ in jobs], {}
    for key, (folder, *rest) in zip(keys, jobs, strict=True):
        engine.submit(EngineJob(key, at(folder), *rest))
    while engine.busy:
        done |= engine.step()
    return [done[key] for key in keys]


def ask(engine, *job):
    return ask_all(engine, job)[0]
