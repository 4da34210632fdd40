"""A run beside others: its study's variants, seeds, controls and other models, and those that `compare=` names."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.analysis.claims import claim_table
from tf_train.analysis.grid import joined
from tf_train.analysis.phases import agreement_table
from tf_train.config.keys import flatten
from tf_train.errors import UserError
from tf_train.report.run_analysis import RunAnalysis
from tf_train.report.task_summary import TaskSummary, task_summaries
from tf_train.report.verdict import PLAIN, Verdict
from tf_train.report.wording import Hint, listed
from tf_train.results.schema import IMPORTED
from tf_train.tasks.protocol import stored_protocol
from tf_train.terminal import warn


class Comparison:
    def __init__(self, runs: Mapping[str, RunAnalysis]) -> None:
        """The first is the run that is reported."""
        self.runs, self.main = runs, next(iter(runs.values()))

    @cached_property
    def names(self) -> dict[str, str]:
        """What a reader sees for each run: the user's name for it, or else the shortest that tells the runs apart."""
        controls = {key: of for of, one in self.runs.items() for key, two in self.runs.items() if one.control is two}
        others = {key: each for key, each in self.runs.items() if key not in controls}
        models = {key: Path(each.model or "").name for key, each in others.items()}
        folders = {key: each.run.path.name for key, each in others.items()}
        if self.main.state.training.trained and any(map(self.is_inside, others.values())):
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
            key: str(name)
            for folder, name in flatten(self.main.settings.names).items()
            for key in self._runs_in(folder)
        }

    def _runs_in(self, folder: object) -> list[str]:
        """A user may give a run's path as `compare=` has it, or its folder's name, or call the reported run plain."""
        exact = [key for key in self.runs if Path(key) == Path(str(folder))]
        by_name = [key for key, each in self.runs.items() if str(folder) in (each.run.path.name, str(each.run.path))]
        return exact or by_name or (list(self.runs)[:1] if folder == PLAIN else [])

    @cached_property
    def summaries(self) -> list[TaskSummary]:
        return task_summaries(self.main)

    @cached_property
    def advised(self) -> tuple[str, int] | None:
        """The run and the step of the checkpoint to ship. One with no clear gain is not advised."""
        rows = (row for row in self.ship.itertuples() if pd.notna(row.step) and row.low > 0)
        return next(((row.run, int(row.step)) for row in rows), None)

    @property
    def own_advised_step(self) -> int | None:
        return self.advised[1] if self.advised and self.runs[self.advised[0]] is self.main else None

    @cached_property
    def candidates(self) -> dict[str, RunAnalysis]:
        """A control had other training on purpose, so it is no remedy."""
        controls = [each.control for each in self.runs.values()]
        return {name: each for name, each in self.runs.items() if each is self.main or each not in controls}

    def is_inside(self, other: RunAnalysis) -> bool:
        return other.run.path.parent == self.main.run.runs

    @cached_property
    def _verdict(self) -> Verdict | None:
        has_more = len(self.candidates) > 1 or self.main.blend_weights
        return Verdict(self.candidates, self.names, self.given_names) if has_more and len(self.main.ship) else None

    @cached_property
    def remedies(self) -> Verdict | None:
        """Where other runs, or blends, can be set against this run's training."""
        return self._verdict if self._verdict and self._verdict.has_remedies else None

    @property
    def opens_with_frontier(self) -> bool:
        """Where runs are compared, gain against loss tells more than one run's curves."""
        return bool(self.remedies and self.remedies.has_other_runs and self.remedies.measures)

    @cached_property
    def variants(self) -> pd.DataFrame:
        if not self.remedies:
            return pd.DataFrame()
        table, advice = self.remedies.checkpoints, self.ship.iloc[0]
        advised = (table["run"] == advice["run"]) & (table["step"] == advice["step"])
        table = table.assign(advised=advised, tied=table.index.isin(self.remedies.tied.index))
        by_task = [name for name in table if ":" in name]
        return table[[*table.columns.drop(by_task), *by_task]]

    @cached_property
    def ship(self) -> pd.DataFrame:
        """One row, or none where no task says what training was for. `run` is a key of `runs`."""
        if self.main.ship.empty:
            return self.main.ship
        row: dict[str, Any] = {"run": next(iter(self.runs)), "tied_with": ""}
        row |= (
            self.remedies.ship() if self.remedies and self.remedies.has_other_runs else self.main.ship.iloc[0].to_dict()
        )
        if pd.isna(row["step"]):
            row |= {"run": "", "path": "", "deleted": False}
        else:
            row["path"], row["deleted"] = self.runs[row["run"]].checkpoint(row["step"])
        added = ["run", "path", "deleted", "tied_with"]
        table = pd.DataFrame([row])
        return table[[*table.columns.drop(added), *added]]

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
        return self._agreement(lambda _: True)

    def _agreement(self, counts: Callable[[RunAnalysis], bool]) -> pd.DataFrame:
        """A control had other training, and a branch shares this run's, so neither is a repetition."""
        repeats = {
            self.names[name]: each.trained_phases
            for name, each in self.runs.items()
            if each is self.main or (counts(each) and not each.state.training.reuses_outcomes_of)
        }
        return agreement_table(repeats)

    @cached_property
    def claims(self) -> pd.DataFrame:
        """Blends stand for the recovery only where no later phase trains, and then no reader is shown this."""
        main = self.main
        if main.phases["phase"].nunique() < 2:
            return pd.DataFrame()
        known = all(grid.protocol not in (IMPORTED, "") for grid in main.grids)
        differing = sorted({task for task, other, _ in self._differences() if self.runs[other].model == main.model})
        overlaps = main.state.training.overlap
        models = self._agreement(lambda other: not main.model or other.model != main.model)
        named = all(each.model for each in self.runs.values())
        phases, recovery = (
            (main.phases, main.recovery) if main.one_phase else (main.trained_phases, main.trained_recovery)
        )
        return claim_table(phases, main.selective, recovery, models, overlaps, differing if known else None, named)

    @cached_property
    def trade_off(self) -> pd.DataFrame:
        """At each step: the gain on the target, and the mean change on the other tasks that the runs share."""
        (names, shared), tables = self._with_shared_tasks, []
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
    def _with_shared_tasks(self) -> tuple[list[str], set[str]]:
        """The runs that have a base model's score on the target and on another task in common, and those tasks."""
        names, shared = list[str](), set(self.main.main_tasks)
        for name, each in self.runs.items():
            both = shared & set(each.accuracy.loc[each.accuracy["step"] == 0, "task"])
            if len(both) > 1 and self.main.target in {None, *both}:
                names, shared = [*names, name], both
        return names, shared

    def notes(self) -> Iterator[str]:
        if others := list(self.runs)[1:]:
            own = next(iter(self.names.values()))
            if self.remedies and self.remedies.has_other_runs:
                yield Hint(
                    f"the advice and the remedies are over all runs, and the other findings are about {own} alone. "
                    "For another run's, give its folder to `tf-train report`."
                )
            else:
                yield Hint(f"the findings are about {own} alone. Each run's folder has its own: {listed(others)}.")
        if unknown := [folder for folder in flatten(self.main.settings.names) if not self._runs_in(folder)]:
            folders = [each.run.path.name for each in self.runs.values()]
            yield f"report.names has no effect for {listed(unknown)}. The runs' folders are {listed(folders, 12)}."
        yield from self._verdict.notes() if self._verdict else ()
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
            if other.state.judge.model != self.main.state.judge.model:
                yield f"{name} does not have the same judge as this run."
            if not set(other.all_tasks) & set(self.main.all_tasks):
                yield f"{name} shares no task with this run."
        left_out = [label for name, label in self.names.items() if name not in self._with_shared_tasks[0]]
        if left_out and len(self.runs) > 1 and len(self.main.main_tasks) > 1:
            yield Hint(
                f"the figure of gain against retention leaves out {listed(left_out)}: it needs the target and one more "
                "shared task at step 0."
            )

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


def _protocols(tables: RunAnalysis) -> dict[str, str]:
    reported = dict(zip(tables.scores["task"], tables.scores["protocol"], strict=True)) if len(tables.scores) else {}
    return reported | {grid.task: grid.protocol for grid in tables.grids if not grid.group}


def protocol_record(tables: RunAnalysis, fingerprint: str) -> dict[str, Any]:
    path = tables.run.protocols / f"{fingerprint.partition('+')[0]}.json"
    if not (fingerprint[:16].isalnum() and path.exists()):
        return {}
    if not (record := stored_protocol(tables.run, path.stem)):
        warn(f"{path} is damaged, so the report cannot show that protocol. `tf-train eval` on the run writes it anew.")
    return flatten(record)
