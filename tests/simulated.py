"""Outcomes from arrays, and models whose chance on each problem is known."""

from dataclasses import replace

import numpy as np
import pandas as pd

from tf_train.analysis import early_stopping
from tf_train.analysis.grid import grids
from tf_train.analysis.likelihood import ScoredTexts
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import Series
from tf_train.tasks.abilities.members import ability_task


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


def run_of(*results, margin=0.03, is_partial=False):
    """The series of outcomes, of `ScoredTexts`, or of series."""
    series = []
    for each in results:
        if isinstance(each, pd.DataFrame):
            graded = [Series.of_accuracy(grid) for grid in grids(each)]
            series += [*graded, *(other for own in graded for other in own.beside_accuracy())]
        else:
            series += [each.likelihood(), *each.kl()] if isinstance(each, ScoredTexts) else [each]
    return RunSeries((replace(each, is_partial=is_partial) for each in series), margin)


def shares(values, task="t", measure="accuracy"):
    """A series from an array of problems by steps, which is far quicker to make than outcomes are."""
    count, steps = np.shape(values)
    values = np.asarray(values, float)
    return Series(task, measure, measure, list(range(steps)), values, np.ones(count), np.arange(count).astype(str))


def accuracy_when_decided(correct, margin=0.03):
    """The change to the last checkpoint, at the look where eval.until_decided stops."""
    for size in early_stopping.look_sizes(len(correct), early_stopping.FIRST_LOOK_PROBLEMS):
        run = run_of(shares(correct[:size, :, 0]), margin=margin, is_partial=size < len(correct))
        if not early_stopping.undecided(run, None):
            break
    return run.whole_run(run.checked[0])


def ability_when_decided(name, side, fall, flips, random):
    """The check, and the problems that it took. A share of `flips` change either way, and `fall` more are lost."""
    ids = np.array([each.id for each in ability_task(name).problems])
    lost, luck = flips / 2 + fall * np.char.startswith(ids, side), random.random(len(ids))
    is_lost, is_gained = luck < lost, luck > 1 - flips / 2
    whole = replace(shares(np.column_stack([~is_gained, ~is_lost]), name), units=ids)
    for size in early_stopping.ability_look_sizes(len(ids)):
        run = RunSeries([replace(whole.only(pd.Index(ids[:size])), is_partial=size < len(ids))], 0.03)
        if not early_stopping.undecided(run, None):
            break
    return run.checks(1).changes[0], size


def likelihood_when_decided(task, margin=0.03):
    for size in early_stopping.look_sizes(len(task.ids), early_stopping.FIRST_LOOK_TEXTS):
        part = replace(task.without(task.ids[size:]), is_partial=size < len(task.ids))
        if not early_stopping.undecided(run := RunSeries([part.likelihood()], margin), None):
            break
    return run.whole_run(run.checked[0])


def with_side_tasks(problems, tasks, fall, random, gains=None, flips=0.1):
    """A base and 8 checkpoints. A target gains 40 points, and side tasks at 50% flip some answers at each checkpoint.

    The first side task has also lost `fall` at every checkpoint.
    """
    gains = np.linspace(0, 0.4, 9) if gains is None else np.asarray(gains)
    ease = random.random((500, 1)) + random.normal(0, 0.05, (500, 9))
    series = [shares(ease < 0.3 + gains, "target")]
    for number in range(tasks):
        base, luck = random.random((problems, 1)) < 0.5, random.random((problems, 8))
        later = np.where(base, luck >= flips + 2 * fall * (number == 0), luck < flips)
        series.append(shares(np.hstack([base, later]), f"side_{number}"))
    return run_of(*series)
