"""A run beside others: its study's controls and other models, and those that `compare=` names."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.analysis.claims import claim_table
from tf_train.analysis.grid import joined
from tf_train.analysis.phases import agreement_table
from tf_train.config.keys import flatten
from tf_train.report.tables import Tables
from tf_train.results.schema import IMPORTED


class Comparison:
    def __init__(self, runs: Mapping[str, Tables]) -> None:
        """The first is the run that is reported."""
        self.runs, self.main = runs, next(iter(runs.values()))

    @cached_property
    def labels(self) -> dict[str, str]:
        """What a reader sees for each run: its model where that tells the runs apart, and otherwise its folder."""
        controls = {name: of for of, one in self.runs.items() for name, two in self.runs.items() if one.control is two}
        models = {name: Path(each.model or "").name for name, each in self.runs.items() if name not in controls}
        folders = {name: self.main.run.path.name if name == "." else name for name in models}
        labels = next(
            (each for each in (models, folders) if len(set(each.values()) - {""}) == len(each)),
            {name: name for name in models},
        )
        return {
            name: f"{labels.get(controls[name], controls[name])}, control" if name in controls else labels[name]
            for name in self.runs
        }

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
        """A control had other training, and a branch shares this run's, so neither is a repetition."""
        repeats = {
            self.labels[name]: each.phases
            for name, each in self.runs.items()
            if each is self.main or not each.record.get("reuses_outcomes_of")
        }
        return agreement_table(repeats)

    @cached_property
    def claims(self) -> pd.DataFrame:
        main = self.main
        if main.one_phase:
            return pd.DataFrame()
        known = all(grid.protocol not in (IMPORTED, "") for grid in main.grids)
        differing = sorted({task for task, other, _ in self._differences() if self.runs[other].model == main.model})
        overlaps = main.record.get("overlap", [])
        return claim_table(
            main.phases, main.selective, main.recovery, self.agreement, overlaps, differing if known else None
        )

    @cached_property
    def trade_off(self) -> pd.DataFrame:
        """At each step: the gain on the target, and the mean change on the other tasks that all runs have."""
        shared = set.intersection(*(set(each.main_tasks) for each in self.runs.values()))
        target, tables = self.main.target or self._most_improved(shared), []
        for name, each in self.runs.items() if target in shared and len(shared) > 1 else ():
            curves = each.accuracy.pivot(index="step", columns="task", values="accuracy")[sorted(shared)].dropna()
            if len(curves) > 1:
                change, others = curves - curves.iloc[0], curves.drop(columns=target).mean(axis=1)
                row = {"run": name, "target": target, "step": curves.index, "gain": change[target]}
                row |= {
                    "others_change": others - others.iloc[0],
                    "retention": others / (others.iloc[0] or float("nan")),
                }
                tables.append(pd.DataFrame(row))
        return joined(tables)

    def notes(self) -> Iterator[str]:
        for task, name, how in self._differences():
            yield (
                f"{task}: the protocol of {name} differs from this run's{f' in {how}' * bool(how)}, so they compare "
                "only roughly."
            )
        for name, other in list(self.runs.items())[1:]:
            ours = {grid.task: grid.problems for grid in self.main.grids if not grid.group}
            for grid in (grid for grid in other.grids if grid.task in ours):
                if len(grid.problems) != len(ours[grid.task]) or (grid.problems != ours[grid.task]).any():
                    yield (
                        f"{grid.task}: {name} is scored on other problems than this run, so their accuracies differ "
                        "by that too."
                    )
            if (other.record.get("judge") or {}).get("model") != (self.main.record.get("judge") or {}).get("model"):
                yield f"{name} does not have the same judge as this run."
            if not set(other.main_tasks) & set(self.main.main_tasks):
                yield f"{name} shares no task with this run."

    def _most_improved(self, tasks: set[str]) -> str | None:
        curves = self.main.accuracy[self.main.accuracy["task"].isin(tasks)].groupby("task")["accuracy"]
        return str((curves.max() - curves.first()).idxmax()) if tasks and len(self.runs) > 1 else None

    def _differences(self) -> Iterator[tuple[str, str, str]]:
        ours = _protocols(self.main)
        for name, other in list(self.runs.items())[1:]:
            for task, theirs in _protocols(other).items():
                if ours.get(task, theirs) != theirs:
                    one, two = protocol_record(self.main, ours[task]), protocol_record(other, theirs)
                    keys = [key for key in {**one, **two} if one.get(key) != two.get(key)] if one and two else []
                    yield task, name, ", ".join(key.removeprefix("decoding.") for key in keys)


def _protocols(tables: Tables) -> dict[str, str]:
    reported = dict(zip(tables.scores["task"], tables.scores["protocol"], strict=True)) if len(tables.scores) else {}
    return reported | {grid.task: grid.protocol for grid in tables.grids if not grid.group}


def protocol_record(tables: Tables, fingerprint: str) -> dict[str, Any]:
    path = tables.run.protocols / f"{fingerprint.partition('+')[0]}.json"
    return flatten(json.loads(path.read_bytes())) if fingerprint[:16].isalnum() and path.exists() else {}
