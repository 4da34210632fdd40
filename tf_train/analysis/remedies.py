"""A study's runs as recipes: what each loses at equal gain, and every checkpoint's gain against its loss."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tf_train.analysis.advice import Advice, failures
from tf_train.analysis.change import LOST
from tf_train.analysis.equal_gain import Line, Recipe, equal_gain_table, final_estimate
from tf_train.analysis.pairing import GAIN
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.series import TAKEOVER
from tf_train.analysis.uncertainty import with_bounds
from tf_train.run_folder.state import PhaseRecord
from tf_train.terminal import listed

_FOLLOW_FROM_THE_SEED = {"seed", "data_fingerprint", "reward_columns_fingerprint", "dropped_rows", "rows"}
_FOLLOW_FROM_OTHER_SETTINGS = {"name", "start", "parent", "holdout_tasks", "kl_reference"}


def seed_of(phases: Sequence[PhaseRecord]) -> int | None:
    return next((phase.seed for phase in reversed(phases) if phase.seed is not None), None)


def grouped_by_recipe(runs: Mapping[str, Sequence[PhaseRecord]]) -> list[list[str]]:
    """A run that recorded no training stands alone, and so does one that repeats a seed: it is no new draw."""
    groups: list[list[str]] = []
    for name, phases in runs.items():
        for group in groups:
            is_new_seed = seed_of(phases) not in {None, *(seed_of(runs[other]) for other in group)}
            if is_new_seed and _is_same_recipe(phases, runs[group[0]]):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def _is_same_recipe(one: Sequence[PhaseRecord], two: Sequence[PhaseRecord]) -> bool:
    one, two = without_blends(one), without_blends(two)
    return len(one) == len(two) and all(map(_is_same_phase, one, two))


def _is_same_phase(ours: PhaseRecord, theirs: PhaseRecord) -> bool:
    if not (ours.max_rows or ours.replay or ours.data_fingerprint == theirs.data_fingerprint):
        return False  # a file has changed
    # Each seed picks other rows, of which drop_overlap leaves out more or fewer. An epoch's length follows.
    rows, other_rows = ours.rows or 1, theirs.rows or 1
    if rows != other_rows and abs(ours.steps / rows - theirs.steps / other_rows) < 1 / min(rows, other_rows):
        theirs = replace(theirs, steps=ours.steps, save_every=ours.save_every)
    return _settings([ours]) == _settings([theirs])


def differing_settings(phases: Sequence[PhaseRecord], plain: Sequence[PhaseRecord]) -> str:
    """As in "lr=1e-05 instead of 0.0001"."""
    ours, theirs = _settings(phases), _settings(plain)
    if not ours or not theirs:
        return "not recorded"
    differing = [each for each in theirs | ours if ours.get(each) != theirs.get(each)]
    names, plain_names = ([phase.name for phase in without_blends(each)] for each in (phases, plain))
    if len(names) != len(plain_names):
        return f"phases {', '.join(names)} instead of {', '.join(plain_names)}"
    if not (ours[0, "lora_rank"] and theirs[0, "lora_rank"]):
        differing = [(place, key) for place, key in differing if key != "lora_alpha"]
    parts = [
        f"{names[place]}." * (len(names) > 1)
        + f"{key}={_written(ours.get((place, key)))} instead of {_written(theirs.get((place, key)))}"
        for place, key in differing
    ]
    rows, plain_rows = ([phase.data_fingerprint for phase in without_blends(each)] for each in (phases, plain))
    return "; ".join(parts) or ("the training rows" if rows != plain_rows else "none")


def without_blends(phases: Sequence[PhaseRecord]) -> list[PhaseRecord]:
    return [phase for phase in phases if phase.method != "blend"]


def _settings(phases: Sequence[PhaseRecord]) -> dict[tuple[int, str], Any]:
    """By the place of the phase, and the key. A blend comes after training and does not change it."""
    settings: dict[tuple[int, str], Any] = {}
    for place, phase in enumerate(without_blends(phases)):
        own = asdict(replace(phase, algorithm=phase.algorithm or "VERL's GRPO") if phase.method == "grpo" else phase)
        own |= {f"verl.{key}": value for key, value in own.pop("verl").items()}
        settings |= {(place, k): own[k] for k in own if k not in _FOLLOW_FROM_THE_SEED | _FOLLOW_FROM_OTHER_SETTINGS}
    return settings


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_written(each)}" for key, each in value.items()) + "}"
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


PLAIN = "plain"
_COLUMNS = ["run", "step", "gain", "gain_low", "gain_high", "on_frontier"]


class Remedies:
    def __init__(
        self, advice: Advice, runs: Mapping[str, RunAnalysis], names: Mapping[str, str], named_by_user: Collection[str]
    ) -> None:
        """The first run is the plain fine-tune. `names` are those that a reader sees."""
        assert advice.pairing
        self.advice, self.runs, self.names = advice, advice.pairing.runs, names
        self._analyses, self._named_by_user, self._main = runs, named_by_user, next(iter(runs))
        self.losses = self.runs[self._main].losses
        self.measures = list(self.losses)

    @cached_property
    def recipes(self) -> list[Recipe]:
        """The plain one first. A run's blends are a recipe of their own."""
        records = {key: self._analyses[key].state.training.trained for key in self.runs}
        recipes: list[Recipe] = []
        for group in grouped_by_recipe(records):
            own, is_plain = records[group[0]], not recipes
            name = PLAIN if is_plain and own and group[0] not in self._named_by_user else self.names[group[0]]
            settings = "" if is_plain else differing_settings(own, records[self._main])
            lines = [Line(key, seed_of(records[key]), self._steps_from_the_base(key)) for key in group]
            recipes.append(Recipe(name, settings, [line for line in lines if len(line.steps) > 1]))
            blends: dict[tuple[str, str], list[Line]] = {}
            for line in lines:
                for phase, how, steps in self._blends(line.run):
                    blends.setdefault((phase, how), []).append(replace(line, steps=steps))
            for (phase, how), blended in blends.items():
                is_before_training = own[0].name == phase  # on a branch
                both = how if is_before_training else "; ".join(filter(None, [settings, how]))
                recipes.append(Recipe(phase if is_plain else f"{name}+{phase}", both, blended))
        taken = [recipe.name for recipe in recipes]
        return [
            replace(recipe, name=f"{recipe.name} ({recipe.lines[0].run})") if recipe.name in taken[:place] else recipe
            for place, recipe in enumerate(recipes)
            if recipe.lines or not place
        ]

    def _trained_steps(self, key: str) -> list[int]:
        return [step for step in self.runs[key].steps if step not in self._analyses[key].blend_steps]

    def _steps_from_the_base(self, key: str) -> list[int]:
        """In the order of `Line`."""
        steps = self._trained_steps(key)
        if self._analyses[key].state.training.repaired_step:
            return [0, *steps[:0:-1]]
        own, plain = (without_blends(self._analyses[each].state.training.trained) for each in (key, self._main))
        shared = own[: len(plain)]
        if not plain or len(own) <= len(plain) or [each.name for each in shared] != [each.name for each in plain]:
            return steps
        earlier = [step for step in steps[1:] if step <= shared[-1].end]
        added = steps[1 + len(earlier) :]
        return [0, *reversed(added), *earlier[-1:]] if added else steps

    def _blends(self, key: str) -> Iterator[tuple[str, str, list[int]]]:
        """Each phase's name, its settings, and its steps from the base to the checkpoint that was blended."""
        analysis, trained = self._analyses[key], self._trained_steps(key)
        for phase in analysis.state.training.trained:
            own = [step for step in self.runs[key].steps if phase.start < step <= phase.end]
            if phase.averaged and own:
                yield phase.name, f"the mean of {len(phase.averaged)} checkpoints", [0, *own]
            elif phase.method == "blend" and own:
                own.sort(key=lambda step: -analysis.blend_weights[step])
                before = [step for step in trained if step <= (phase.toward or 0)]
                toward = f"step {phase.toward}" if phase.toward else "the base"
                how = f"blended with {listed([f'{weight:g}' for weight in phase.weights or ()], 8)} of {toward}"
                yield phase.name, how, [*before, *own, *({phase.parent} & set(trained))]

    def plain_final(self, measure: str = GAIN) -> np.ndarray:
        """The plain fine-tune's gain, or one of its losses, and its bounds."""
        return final_estimate(self.runs, self.recipes[0].lines, measure)

    @cached_property
    def equal_gain(self) -> pd.DataFrame:
        return equal_gain_table(self.runs, self.recipes)

    @cached_property
    def checkpoints(self) -> pd.DataFrame:
        """A row for each step but 0, as measured. `loss` is the sharpest measure that the runs have."""
        lines = [(recipe.name, line) for recipe in reversed(self.recipes) for line in recipe.lines]
        recipe_of = {(line.run, step): name for name, line in lines for step in line.steps}
        of_run, rows = {**self.names, **{line.run: name for name, line in lines}}, []
        for each in sorted(self.advice.candidates, key=lambda each: (list(self.runs).index(each.run), each.step)):
            run, analysis = self.runs[each.run], self._analyses[each.run]
            estimates = {name: run.estimate(name, each.step) for name in (GAIN, *self.measures)}
            estimates["loss"] = estimates[self.measures[0]] if self.measures else np.full(3, np.nan)
            row: dict[str, object] = {"run": each.run, "step": each.step}
            for name, values in estimates.items():
                row |= with_bounds(name, values)
            row |= {"loss_measure": next(iter(self.measures), None), "status": each.status}
            row |= {"ruled_out_for": failures([each.checks]), "weight": analysis.blend_weights.get(each.step, np.nan)}
            row |= {"recipe": recipe_of.get((each.run, each.step), of_run[each.run])}
            row |= {"seed": seed_of(analysis.state.training.trained), "advised": each is self.advice.choice}
            row["tied"] = each in self.advice.tied
            row["takeover"] = any(own.measure == TAKEOVER and own.verdict == LOST for own in each.checks.changes)
            for name, tasks in run.losses.items():
                for series in tasks:
                    gains, sizes = series.gains()
                    row[f"{name}:{series.task}"] = 0.0 - gains[:, series.place[each.step]].sum() / sizes.sum()
            rows.append(row)
        table = pd.DataFrame(rows).astype({"seed": "Int64"})
        table["on_frontier"] = on_frontier(table["gain"].to_numpy(), table["loss"].fillna(0).to_numpy())
        for share, measure in zip(("gain_share", "loss_share"), (GAIN, *self.measures), strict=False):
            final, low, _ = self.plain_final(measure)
            table[share] = table[measure] / final if low > 0 else np.nan
        return table[[*_COLUMNS, *sorted(table.columns.drop(_COLUMNS), key=lambda name: ":" in name)]]


def on_frontier(gains: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Where no other checkpoint, nor the base, is as good in both and better in one."""
    gains, losses = np.append(gains, 0).round(12), np.append(losses, 0).round(12)
    as_good = (gains >= gains[:, None]) & (losses <= losses[:, None])
    return (as_good & ~as_good.T).sum(1)[:-1] == 0
