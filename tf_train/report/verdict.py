"""One verdict over several runs: each recipe's loss at equal gain, and the checkpoint to ship."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from tf_train.analysis.changes import RunChanges, paired
from tf_train.analysis.equal_gain import Line, Recipe, equal_gain_table, final_estimate
from tf_train.analysis.frontier import Selection, checkpoint_table, choose
from tf_train.analysis.recipes import differing_settings, grouped_by_recipe, seed_of
from tf_train.analysis.ship import is_hardly_ever_right
from tf_train.analysis.uncertainty import sign_flip_p
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.run_changes import run_changes
from tf_train.report.wording import listed

PLAIN = "plain"
_SURELY_NOT_LUCK = 0.001


class Verdict:
    def __init__(
        self, runs: Mapping[str, RunAnalysis], names: Mapping[str, str], named_by_user: Collection[str]
    ) -> None:
        """The first run is the plain fine-tune, and has a target. `names` are those that a reader sees."""
        self._analyses, self.names, self._named_by_user = runs, names, named_by_user
        self._main_key, self._main = next(iter(runs.items()))
        self.target = str(self._main.target)
        self.left_out = {key: why for key, each in runs.items() if (why := self._other_base(each))}
        alike = {key: each for key, each in runs.items() if key not in self.left_out}
        self.by_accuracy = self._is_measured_by_accuracy(alike)
        found = {key: run_changes(each, self.target, self.by_accuracy) for key, each in alike.items()}
        why = f"it needs {self.target}, problem by problem, and step 0 of every task"
        self.left_out |= {key: why for key, changes in found.items() if changes is None}
        self.runs: dict[str, RunChanges] = {}
        self._unpaired_tasks: dict[str, str] = {}
        if (own := found[self._main_key]) and len(own.gain.problems) > 1:
            pairing = paired({key: changes for key, changes in found.items() if changes}, self.target)
            self.runs, self._unpaired_tasks = pairing.runs, pairing.unpaired_tasks
            self.left_out |= pairing.left_out
            self._problems_of_main = len(own.gain.problems)

    def _is_measured_by_accuracy(self, runs: Mapping[str, RunAnalysis]) -> bool:
        if not any(each.task == self.target for each in self._main.texts):
            return True
        grids = (each.grid(self.target) for each in runs.values())
        return self._main.grid(self.target) is not None and any(g and not is_hardly_ever_right(g) for g in grids)

    def _other_base(self, other: RunAnalysis) -> str:
        """A gain and a loss count from a run's own step 0, so those of two models are on no common scale."""
        why = "it starts from another model, so its gain and loss count from another step 0"
        ours, theirs = self._main.state.base, other.state.base
        if ours and theirs and ours.fingerprint and theirs.fingerprint:
            return why if ours.fingerprint != theirs.fingerprint else ""
        if self._main.model and other.model:
            return why if self._main.model != other.model else ""
        one, two = self._main.grid(self.target), other.grid(self.target)
        if not (one and two and one.has_base and two.has_base and one.protocol == two.protocol):
            return ""
        _, here, there = np.intersect1d(one.problems, two.problems, return_indices=True)
        differs = sign_flip_p(one.scores[here, 0] - two.scores[there, 0]) < _SURELY_NOT_LUCK
        return f"its step 0 scores so differently on {self.target} that it must be another model" if differs else ""

    @cached_property
    def recipes(self) -> list[Recipe]:
        """The plain one first. A run's blends are a recipe of their own."""
        records = {key: self._analyses[key].state.training.trained for key in self.runs}
        recipes: list[Recipe] = []
        for group in grouped_by_recipe(records):
            own, is_plain = records[group[0]], not recipes
            name = PLAIN if is_plain and own and group[0] not in self._named_by_user else self.names[group[0]]
            settings = "" if is_plain else differing_settings(own, records[self._main_key])
            lines = [Line(key, seed_of(records[key]), self._steps_from_the_base(key)) for key in group]
            recipes.append(Recipe(name, settings, [line for line in lines if len(line.steps) > 1]))
            blends: dict[tuple[str, str], list[Line]] = {}
            for line in lines:
                for phase, how, steps in self._blends(line.run):
                    blends.setdefault((phase, how), []).append(replace(line, steps=steps))
            for (phase, how), blended in blends.items():
                both = "; ".join(filter(None, [settings, how]))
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
        own, plain = (
            [phase for phase in self._analyses[each].state.training.trained if phase.method != "blend"]
            for each in (key, self._main_key)
        )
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
            if phase.method == "blend" and own:
                own.sort(key=lambda step: -analysis.blend_weights[step])
                before = [step for step in trained if step <= (phase.toward or 0)]
                toward = f"step {phase.toward}" if phase.toward else "the base"
                how = f"blended with {listed([f'{weight:g}' for weight in phase.weights or ()], 8)} of {toward}"
                yield phase.name, how, [*before, *own, *({phase.parent} & set(trained))]

    @property
    def has_remedies(self) -> bool:
        """Whether there is more to compare than one run's steps."""
        return sum(len(recipe.lines) for recipe in self.recipes) > 1 or self.has_other_runs

    @property
    def has_other_runs(self) -> bool:
        return any(len(run.steps) > 1 for run in list(self.runs.values())[1:])

    @property
    def measures(self) -> list[str]:
        return self.runs[self._main_key].measures

    def tasks(self, measure: str) -> list[str]:
        return list(self.runs[self._main_key].tasks(measure))

    def plain_final(self, measure: str = "gain") -> np.ndarray:
        """The plain fine-tune's gain, or one of its losses, and its bounds."""
        return final_estimate(self.runs, self.recipes[0], measure) if self.recipes[0].lines else np.full(3, np.nan)

    @cached_property
    def equal_gain(self) -> pd.DataFrame:
        return equal_gain_table(self.runs, self.recipes)

    @cached_property
    def checkpoints(self) -> pd.DataFrame:
        table = checkpoint_table(self.runs)
        places = list(zip(table["run"], table["step"], strict=True))
        lines = [(recipe.name, line) for recipe in reversed(self.recipes) for line in recipe.lines]
        recipe_of = {(line.run, step): name for name, line in lines for step in line.steps}
        of_run = {**self.names, **{line.run: name for name, line in lines}}
        table["recipe"] = [recipe_of.get(place, of_run[place[0]]) for place in places]
        table["seed"] = pd.array([seed_of(self._analyses[key].state.training.trained) for key, _ in places], "Int64")
        table["weight"] = [self._analyses[key].blend_weights.get(step, np.nan) for key, step in places]
        table["loss_measure"] = next(iter(self.measures), None)
        for share, column, measure in [
            ("gain_share", "gain", "gain"),
            *(("loss_share", m, m) for m in self.measures[:1]),
        ]:
            final, low, _ = self.plain_final(measure)
            table[share] = table[column] / final if low > 0 else np.nan
        table["takeover"] = [step in self._analyses[key].steps_taken_over for key, step in places]
        return table

    @cached_property
    def _candidates(self) -> pd.DataFrame:
        """Of equal ones the first is taken: the earlier run, and its later step."""
        table = self.checkpoints
        allowed = table[(table["ruled_out_for"] == "") & ~table.apply(self._is_inherited, axis=1)]
        return pd.concat([allowed[allowed["run"] == key].iloc[::-1] for key in self.runs])

    def _is_inherited(self, row: pd.Series) -> bool:
        """A branch lists the checkpoints that it shares with its origin, which would tie with themselves."""
        origin = self._analyses[row["run"]].state.training.origin
        present = {str(self._analyses[key].run.path) for key in self.runs}
        return bool(origin and origin.run in present and row["step"] in origin.steps)

    @cached_property
    def _choice(self) -> Selection | None:
        candidates = self._candidates
        if not candidates["gain"].max() > 0:
            return None
        gains = []
        for row in candidates.itertuples():
            gain = self.runs[row.run].gain
            gains.append(gain.values[:, gain.steps.index(row.step)] / gain.sizes.mean())
        return choose(np.column_stack(gains), candidates["loss"].fillna(0).to_numpy(), gain.padding)

    @property
    def tied(self) -> pd.DataFrame:
        """The rows of `checkpoints` that tie with the advised one for the highest gain."""
        return self._candidates.iloc[self._choice.tied if self._choice and self.has_other_runs else []]

    def ship(self) -> dict[str, object]:
        """The row of `ship_table`, over all runs. `ruled_out` has steps of the advised run, or else of the first."""
        row: dict[str, object] = {"target": self.target, "margin": self._main.settings.margin, "step": None}
        key, choice = self._main_key, self._choice
        if choice:
            key, step = self._candidates.iloc[choice.advised][["run", "step"]]
            row |= {"step": int(step), "reason": "the best within the margin", "run": key}
            row |= dict(zip(("gain", "low", "high"), choice.promised, strict=True))
            row["tied_with"] = "; ".join(f"{each.run} step {each.step}" for each in self.tied.itertuples())
        elif len(self._candidates):
            row["reason"] = "no checkpoint within the margin beats the base model, in any run"
        else:
            failures = " or ".join(filter(None, self.checkpoints["ruled_out_for"].unique()))
            row["reason"] = f"every checkpoint of every run {failures}"
        run = self.runs[key]
        row |= run.checks.ruled_out(run.steps[1:]) | (run.checks.worst_task(row["step"]) if choice else {})
        return row | {"measure": "accuracy" if self.by_accuracy else "bits_per_byte"} | run.checks.described()

    def notes(self) -> Iterator[str]:
        if not self.runs:
            return
        for why in dict.fromkeys(self.left_out.values()):
            names = [self.names[key] for key, own in self.left_out.items() if own == why]
            yield f"the advice and the frontier leave out {listed(names, 8)}: {why}. Its own report has its advice."
        for task, key in self._unpaired_tasks.items():
            yield (
                f"the loss on {task} is not compared between runs, because {self.names[key]} is not scored on the "
                "same problems under the same protocol."
            )
        if (shared := len(self.runs[self._main_key].gain.problems)) < self._problems_of_main:
            yield f"runs are compared on the {shared:,} problems of {self.target} that all of them have."
        table = self.equal_gain if self.has_remedies else pd.DataFrame()
        if len(table) and len(early := table.loc[table["seeds_at_first_step"] > 0, "recipe"].unique()):
            yield (
                f"{listed(list(early), 8)}: the first checkpoint already has the gain at which recipes are compared, "
                "so the loss there is read on a line from the base. A lower train.save_every would measure it."
            )
        for key in self.runs:
            state, reached = self._analyses[key].state, self._trained_steps(key)[-1]
            planned = max((phase.end for phase in state.training.trained if phase.method != "blend"), default=0)
            if self.has_remedies and reached < planned and not state.guard:
                yield f"{self.names[key]} is scored up to step {reached} of {planned}, and is compared as far as that."
