"""Outcomes from arrays, and models whose chance on each problem is known."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tf_train.analysis import early_stopping
from tf_train.analysis.grid import grids
from tf_train.analysis.likelihood import ScoredTexts, likelihood_table
from tf_train.analysis.phases import phase_table


def outcomes(correct, phases=None, task="t", **columns):
    """From arrays of problems by steps by samples. Steps count from 0."""
    correct = np.asarray(correct, bool)
    problem, step, sample = np.indices(correct.shape).reshape(3, -1)
    table = {"task": task, "problem_id": problem, "step": step, "sample": sample, "correct": correct.ravel()}
    table |= {name: np.ravel(values) for name, values in columns.items()}
    return pd.DataFrame(table | ({"phase": np.array(phases)[step]} if phases else {}))


def draw(chances, samples, random):
    return random.random((*chances.shape, samples)) < chances[..., None]


def unchanging(problems, steps, random):
    """As on AIME: most problems are hopeless, and a few are easy."""
    return np.repeat(random.beta(0.3, 0.9, (problems, 1)), steps, 1)


def improving(problems, steps, random):
    start = unchanging(problems, steps, random)
    return start + (1 - start) * random.uniform(0, 0.4, (problems, 1)) * np.linspace(0, 1, steps)


def forgetting_while_learning(problems, steps, random):
    """A fifth of the problems fall from 0.9 to 0.4, and another fifth rise from 0.1 to 0.8."""
    chances, fifth = unchanging(problems, steps, random), problems // 5
    chances[:fifth] = np.where(np.arange(steps) < random.integers(1, steps, (fifth, 1)), 0.9, 0.4)
    chances[fifth : 2 * fifth] = np.linspace(0.1, 0.8, steps)
    return chances


def prose(random, words=20):
    letters = np.array(list("aeioubdklmnprst"))[random.integers(15, size=(words, 6))]
    return " ".join(map("".join, letters)) + "."


def scored_texts(texts, rises, random, ranks=None, task="t"):
    """Documents of very different lengths. At each step the loss rises by so many nats a token, and the log-rank too.

    Each document has its own share of a change, and each of its tokens has noise.
    """
    tokens = np.ceil(random.lognormal(5, 1, (texts, 1))) * np.ones(len(rises))

    def noise():
        return (random.normal(0, 0.02, tokens.shape) + random.normal(0, 0.5, tokens.shape) / tokens**0.5) * moved

    moved, share = np.arange(len(rises)) > 0, random.gamma(4, 0.25, (texts, 1))
    shared = noise()
    nats = (3 + share * rises + shared) * tokens
    # Scaled logits leave every rank as it was.
    ranks = np.array(rises if ranks is None else ranks)
    has_moved = (ranks != 0) | (np.array(rises) == 0)
    log_ranks = (1.5 + share * ranks + (0.7 * shared + 0.4 * noise()) * has_moved) * tokens
    ids, kinds = np.arange(texts).astype(str), ["base", *["trained"] * (len(rises) - 1)]
    return ScoredTexts(
        task, ids, np.arange(len(rises)), kinds, kinds, nats, nats / tokens, log_ranks, tokens, 4 * tokens[:, 0], ids
    )


def flipping(problems, fall, random, checkpoints=1):
    """One answer a problem. At each checkpoint a tenth flip by chance, and more are lost, up to `fall` at the last."""
    base, luck = random.random((problems, 1)) < 0.5, random.random((problems, checkpoints))
    falls = fall * np.arange(1, checkpoints + 1) / checkpoints
    return np.hstack([base, np.where(base, luck >= 0.1 + 2 * falls, luck < 0.1)])[..., None]


def accuracy_when_decided(correct, margin=0.03):
    """The phase's row at the look where eval.until_decided stops."""
    for size in early_stopping.look_sizes(len(correct), early_stopping.FIRST_LOOK_PROBLEMS):
        grid = replace(next(grids(outcomes(correct[:size]))), is_partial=size < len(correct))
        table = phase_table([grid], margin, {})
        if not early_stopping.undecided_accuracy([grid], table, pd.DataFrame(), margin):
            break
    return table.iloc[0]


def likelihood_when_decided(task, margin=0.03):
    arrays = ("ids", "nats", "first_nats", "log_ranks", "tokens", "sizes", "texts")
    for size in early_stopping.look_sizes(len(task.ids), early_stopping.FIRST_LOOK_TEXTS):
        part = replace(task, **{name: getattr(task, name)[:size] for name in arrays}, is_partial=size < len(task.ids))
        if not early_stopping.undecided_likelihood(table := likelihood_table([part], margin), margin):
            break
    return table.iloc[-1]
