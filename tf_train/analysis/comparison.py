"""A run beside others: its study's variants, seeds, controls and other models, and those that `compare=` names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tf_train.analysis.advice import Advice, advise, ship_table, verdict_record
from tf_train.analysis.claims import agreement_table, claim_table
from tf_train.analysis.grid import joined
from tf_train.analysis.remedies import PLAIN, Remedies
from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.run_series import Checks
from tf_train.analysis.series import ACCURACY
from tf_train.analysis.uncertainty import sign_flip_p
from tf_train.config.keys import flatten
from tf_train.config.schema import ABILITY_TASKS
from tf_train.errors import UserError
from tf_train.results.schema import IMPORTED
from tf_train.tasks.protocol import stored_protocol
from tf_train.terminal import step_list, warn

_SURELY_NOT_LUCK = 0.001


class Comparison:
    def __init__(self, runs: Mapping[str, RunAnalysis], checked_step: int | None = None) -> None:
        """The first is the run that is reported. Its last trained step is checked, unless another is given."""
        self.runs, self.main, self._checked_step = runs, next(iter(runs.values())), checked_step

    @cached_property
    def names(self) -> dict[str, str]:
        """What a reader sees for each run: the user's name for it, or else the shortest that tells the runs apart."""
        controls = {key: of for of, one in self.runs.items() for key, two in self.runs.items() if one.control is two}
        others = {key: each for key, each in self.runs.items() if key not in controls}
        models = {key: Path(each.model or "").name for key, each in others.items()}
        folders = {key: each.run.path.name for key, each in others.items()}
        if self.is_repair or (self.main.state.training.trained and any(map(self.is_inside, others.values()))):
            folders[next(iter(others))] = PLAIN
        choices = [models, folders] if len(others) > 1 else [folders]
        distinct = (each for each in choices if len(set(each.values()) - {""}) == len(each))
        names = next(distinct, {key: key for key in others}) | self.given_names
        names = {key: names.get(key) or f"{names.get(controls[key], controls[key])}, control" for key in self.runs}
        for name, count in Counter(names.values()).items():
            if count > 1:
                raise UserError(f"report.names would leave {count} runs with the name {name}. Give each its own.")
        return names

    @cached_property
    def given_names(self) -> dict[str, str]:
        """Those of `report.names`, by the keys of `runs`."""
        return {
            key: str(name) for folder, name in flatten(self.main.settings.names).items() for key in self.runs_in(folder)
        }

    def runs_in(self, folder: object) -> list[str]:
        """A user may give a run's path as `compare=` has it, or its folder's name, or call the reported run plain."""
        exact = [key for key in self.runs if Path(key) == Path(str(folder))]
        by_name = [key for key, each in self.runs.items() if str(folder) in (each.run.path.name, str(each.run.path))]
        return exact or by_name or (list(self.runs)[:1] if folder == PLAIN else [])

    @cached_property
    def candidates(self) -> dict[str, RunAnalysis]:
        """A control had other training on purpose, so it is no remedy."""
        controls = [each.control for each in self.runs.values()]
        return {name: each for name, each in self.runs.items() if each is self.main or each not in controls}

    @property
    def is_repair(self) -> bool:
        """Whether the only other runs are repairs of the reported one."""
        _, *others = self.runs.values()
        return bool(others) and all(self.is_inside(each) and each.state.training.repaired_step for each in others)

    def is_inside(self, other: RunAnalysis) -> bool:
        return other.run.path.parent == self.main.run.runs

    @cached_property
    def checks(self) -> Checks:
        """What `check` judges. A last checkpoint that has no results is not passed over for an earlier one."""
        main, step = self.main, self._checked_step
        if step is not None and step not in main.known_steps:
            steps = step_list(sorted(main.known_steps))
            raise UserError(f"check.step={step} is no step of {main.run.path}. It has {steps}.")
        return main.series.checks(main.last_step if step is None else step)

    @cached_property
    def other_bases(self) -> dict[str, str]:
        """A gain and a loss count from a run's own step 0, so those of two models are on no common scale."""
        return {key: why for key, each in self.candidates.items() if (why := _other_base(self.main, each))}

    @cached_property
    def advice(self) -> Advice | None:
        """Over all the runs. None where no task says what training was for, or where `check` has stopped early."""
        if not self.main.target or self.main.series.put_off:
            return None
        runs = {key: each for key, each in self.candidates.items() if key not in self.other_bases}
        paths, copies = {str(each.run.path) for each in runs.values()}, []
        for key, each in runs.items():
            training, origin = each.state.training, each.state.training.origin
            if origin and (training.reuses_outcomes_of if origin.is_outside else origin.run) in paths:
                copies += [(key, step) for step in origin.steps]
        return advise({key: each.series for key, each in runs.items()}, self.main.target, copies)

    @property
    def advised(self) -> tuple[str, int] | None:
        return (self.advice.choice.run, self.advice.choice.step) if self.advice and self.advice.choice else None

    @property
    def own_advised_step(self) -> int | None:
        return self.advised[1] if self.advised and self.runs[self.advised[0]] is self.main else None

    @cached_property
    def verdict(self) -> dict[str, Any]:
        return verdict_record(self.main.series, self.checks, self.advice)

    @cached_property
    def ship(self) -> pd.DataFrame:
        if not self.advice:
            return pd.DataFrame()
        path, deleted = self.runs[self.advised[0]].checkpoint(self.advised[1]) if self.advised else ("", False)
        return ship_table(self.advice).assign(path=path, deleted=deleted)

    @cached_property
    def remedies(self) -> Remedies | None:
        """Where other runs, or blends, can be set against this run's training."""
        if not (self.advice and self.advice.candidates and len(self.advice.target.values) > 1):
            return None
        remedies = Remedies(self.advice, self.candidates, self.names, self.given_names)
        has_more = self.advice.has_other_runs or sum(len(recipe.lines) for recipe in remedies.recipes) > 1
        return remedies if has_more else None

    @property
    def opens_with_frontier(self) -> bool:
        """Where runs are compared, gain against loss tells more than one run's curves."""
        return bool(self.remedies and self.remedies.advice.has_other_runs and self.remedies.measures)

    @cached_property
    def continual(self) -> pd.DataFrame:
        rows = ({"run": key} | own for key, each in self.runs.items() if (own := each.continual))
        return pd.DataFrame(row | {"name": self.names[str(row["run"])]} for row in rows)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Each run's forgetting scores, by task."""
        table = joined(
            each.forgetting.assign(run=name, model=each.model, protocol=[grid.protocol for grid in each.grids])
            for name, each in self.runs.items()
        )
        if len(self.runs) < 2 or table.empty:
            return pd.DataFrame()
        first = ["task", "run", "model"]
        return table.sort_values("task", kind="stable")[[*first, *table.columns.drop(first)]]

    @cached_property
    def agreement(self) -> pd.DataFrame:
        return self._agreement(self.runs)

    def _agreement(self, runs: Mapping[str, RunAnalysis]) -> pd.DataFrame:
        """A control had other training, and a branch shares this run's, so neither is a repetition."""
        repeats = (key for key, each in runs.items() if each is self.main or not each.state.training.reuses_outcomes_of)
        return agreement_table({self.names[key]: runs[key].trained_phases for key in repeats})

    @cached_property
    def claims(self) -> pd.DataFrame:
        """Blends stand for the recovery only where no later phase trains, and then no reader is shown this."""
        main = self.main
        if not main.grids or main.phases["phase"].nunique() < 2:
            return pd.DataFrame()
        known = all(grid.protocol not in (IMPORTED, "") for grid in main.grids)
        differing = {task for task, other, _ in self.protocol_differences() if self.runs[other].model == main.model}
        models = {key: e for key, e in self.runs.items() if e is main or not main.model or e.model != main.model}
        return claim_table(
            main.phases if main.one_phase else main.trained_phases,
            main.selective,
            main.recovery if main.one_phase else main.trained_recovery,
            self._agreement(models),
            main.state.training.overlap,
            protocols_differ=sorted(differing) if known else None,
            models_named=all(each.model for each in self.runs.values()),
        )

    @cached_property
    def trade_off(self) -> pd.DataFrame:
        """At each step: the gain on the target, and the mean change on the other tasks that the runs share."""
        (names, shared), tables = self.with_shared_tasks, []
        target = self.main.target or self._most_improved(shared)
        for name in names if target else ():
            accuracy = self.runs[name].accuracy
            curves = accuracy.pivot(index="step", columns="task", values="accuracy")[sorted(shared)].dropna()
            if len(curves) > 1:
                others = curves.drop(columns=target).mean(axis=1)
                row = {"run": name, "target": target, "step": curves.index, "gain": curves[target] - curves[target][0]}
                row |= {"others_change": others - others[0], "retention": others / (others[0] or float("nan"))}
                tables.append(pd.DataFrame(row))
        return joined(tables)

    @cached_property
    def with_shared_tasks(self) -> tuple[list[str], set[str]]:
        """The runs that have a base model's score on the target and on another task in common, and those tasks."""
        names, shared = list[str](), set(self.main.main_tasks) - {*ABILITY_TASKS}
        for name, each in self.runs.items():
            both = shared & set(each.accuracy.loc[each.accuracy["step"] == 0, "task"])
            if len(both) > 1 and self.main.target in {None, *both}:
                names, shared = [*names, name], both
        return names, shared

    def _most_improved(self, tasks: set[str]) -> str | None:
        curves = self.main.accuracy[self.main.accuracy["task"].isin(tasks)].groupby("task")["accuracy"]
        return str((curves.max() - curves.first()).idxmax()) if tasks and len(self.runs) > 1 else None

    def protocol_differences(self) -> Iterator[tuple[str, str, str]]:
        ours = _protocols(self.main)
        for name, other in list(self.runs.items())[1:]:
            for task, theirs in _protocols(other).items():
                if ours.get(task, theirs) != theirs:
                    one, two = protocol_record(self.main, ours[task]), protocol_record(other, theirs)
                    keys = [key for key in {**one, **two} if one.get(key) != two.get(key)] if one and two else []
                    yield task, name, ", ".join(key.removeprefix("decoding.") for key in keys)


def _other_base(main: RunAnalysis, other: RunAnalysis) -> str:
    why, ours, theirs = "it starts from another model", main.state.base, other.state.base
    if ours and theirs and ours.fingerprint and theirs.fingerprint:
        return why if ours.fingerprint != theirs.fingerprint else ""
    if main.model and other.model:
        return why if main.model != other.model else ""
    for one in main.series.main(ACCURACY):
        two = other.series.series.get((one.task, ACCURACY))
        if two and 0 in one.place and 0 in two.place and one.protocol == two.protocol:
            _, here, there = np.intersect1d(one.units, two.units, return_indices=True)
            if sign_flip_p(one.values[here, 0] - two.values[there, 0]) < _SURELY_NOT_LUCK:
                return f"its step 0 scores so differently on {one.task} that it must be another model"
    return ""


def _protocols(analysis: RunAnalysis) -> dict[str, str]:
    reported = dict(zip(analysis.scores["task"], analysis.scores["protocol"], strict=True))
    return reported | {grid.task: grid.protocol for grid in analysis.grids if not grid.group}


def protocol_record(analysis: RunAnalysis, fingerprint: str) -> dict[str, Any]:
    path = analysis.run.protocols / f"{fingerprint.partition('+')[0]}.json"
    if not (fingerprint[:16].isalnum() and path.exists()):
        return {}
    if not (record := stored_protocol(analysis.run, path.stem)):
        warn(f"{path} is damaged, so the report cannot show that protocol. `tf-train eval` on the run writes it anew.")
    return flatten(record)
