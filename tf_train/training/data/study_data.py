"""The data of a study's phases. One command reads each data set once, however many phases and runs use it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tf_train.config.stages import TrainingConfig
from tf_train.data.sources import DATA_SETS
from tf_train.errors import UserError
from tf_train.grading.user_function import UserFunction
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.tasks.problem import Task
from tf_train.terminal import say, warn
from tf_train.training import checkpoint_commit
from tf_train.training.data.example import Examples
from tf_train.training.data.examples import check_source, is_on_disk, is_own_data, load_examples, random_subset
from tf_train.training.data.holdout import Holdout
from tf_train.training.data.overlap import Sources, overlapping_rows
from tf_train.training.data.phase_data import PhaseData, fingerprint_of_data, without_rows
from tf_train.training.data.replay import ReplayPrompts
from tf_train.training.origin import Origin
from tf_train.training.plan import PhasePlan, TrainingPlan, plan_phases


class StudyData:
    def __init__(
        self,
        data_dir: str | None,
        tasks: Callable[[], Sequence[Task] | None] = lambda: None,
        downloads: bool = True,
        quiet: bool = False,
    ) -> None:
        """`tasks` is called only for `train.drop_overlap`. It gives None if the command has none."""
        self._data_dir, self._tasks, self._downloads = data_dir, tasks, downloads
        self._loaded: dict[str, Examples] = {}
        self.holdout = Holdout()
        self._replay_prompts = cache(ReplayPrompts.read)
        self._warn, self._say = (cache(_ignore if quiet else each) for each in (warn, say))  # each message once

    def plan(
        self, config: TrainingConfig, origin: Origin | None, run: RunFolder
    ) -> tuple[list[PhasePlan], dict[str, PhaseData]]:
        """The phases, and the data that it `can_read`. With `train.epochs`, a phase's steps follow from its data."""
        started = {phase.name: phase for phase in checkpoint_commit.started_phases(run)}
        data: dict[str, PhaseData] = {}
        self.holdout.continue_from([*(origin.phases if origin else ()), *started.values()])
        self.hold_out(plan_phases(config, origin))

        def load(plan: TrainingPlan) -> PhaseData:
            if plan.name not in data:
                data[plan.name] = self._load(plan, started.get(plan.name))
            return replace(data[plan.name], plan=plan)

        def count_rows(plan: TrainingPlan) -> int:
            if self.can_read(plan.data):
                return load(plan).rows
            if all(rows := self.expected_rows(plan).values()):
                return sum(rows)
            self._warn(f"the steps of phase {plan.name} follow from data on the hub. This plan takes {plan.steps}.")
            return 0

        plans = plan_phases(config, origin, count_rows, list(started.values()))
        trained = (plan for plan in plans if isinstance(plan, TrainingPlan))
        return plans, {plan.name: load(plan) for plan in trained if self.can_read(plan.data)}

    def can_read(self, sources: Collection[str]) -> bool:
        for source in () if self._downloads else sources:
            check_source(source)
        return self._downloads or all(is_on_disk(source, self._data_dir) for source in sources)

    def expected_rows(self, plan: TrainingPlan) -> dict[str, int]:
        """Of each source, for a phase whose data it cannot all read. 0 where only the hub knows."""
        rows = {}
        for source in plan.data:
            if self.can_read([source]):
                rows[source] = len(self.examples(source, plan))
            else:
                published = DATA_SETS[source].train_rows if source in DATA_SETS else 0
                rows[source] = min(published, plan.max_rows or published)
        return rows

    def hold_out(self, phases: Sequence[PhaseRecord]) -> Holdout:
        """The first phase's largest source gives the task `holdout`. A study's other runs share its main run's."""
        for phase in phases:
            for source in sorted(phase.data, key=lambda source: -phase.data[source]):
                if phase.holdout and source not in self.holdout.task_of and self.can_read([source]):
                    self.holdout.add(source, self._read(source, phase, None), phase.holdout, self._warn)
        return self.holdout

    def examples(self, source: str, phase: PhaseRecord) -> Examples:
        if not phase.holdout:
            return self._read(source, phase, phase.max_rows)
        whole = self._read(source, phase, None)
        kept = self.hold_out([replace(phase, data={source: 1})]).kept(whole)
        if not kept:
            raise UserError(f"train.holdout leaves no row of {source}: each asks what a held-out row asks.")
        self._say(f"Held out {len(whole) - len(kept):,} of the {len(whole):,} rows of {source}.")
        return kept.select(random_subset(phase.max_rows, phase.seed or 0)(len(kept)))

    def _read(self, source: str, phase: PhaseRecord, max_rows: int | None) -> Examples:
        key = repr((source, phase.method, max_rows, max_rows and phase.seed, bool(phase.reward), phase.columns))
        if key not in self._loaded:
            self._loaded[key] = load_examples(
                source,
                phase.method,
                self._data_dir,
                random_subset(max_rows, phase.seed or 0),
                own_reward=bool(phase.reward),
                columns=phase.columns,
                in_mixture=sum(map(is_own_data, phase.data)) > 1,
                warn=self._warn,
            )
        return self._loaded[key]

    def _load(self, plan: TrainingPlan, started: PhaseRecord | None) -> PhaseData:
        reward = UserFunction.find(plan.reward, "train.reward") if plan.reward else None
        examples = {source: self.examples(source, plan) for source in plan.data}
        if plan.columns and plan.data and not any(map(is_own_data, plan.data)):
            self._warn(f"train.columns has no effect on {', '.join(plan.data)}, whose columns are known.")
        # A phase that has begun keeps its rows, whatever tasks a later command names.
        dropped = started.dropped_rows if started else self._overlapping(plan, examples)
        kept = without_rows(examples, dropped)
        for source in (source for source, rows in kept.items() if not rows):
            raise UserError(f"train.drop_overlap leaves no row of {source}: each matches a test problem.")
        held_out = [name for source in plan.data if (name := self.holdout.task_of.get(source))]
        prompts = self._replay_prompts(plan.replay_prompts) if plan.replay_prompts else None
        return PhaseData(plan, dict(kept), reward, dropped, held_out, prompts, self.holdout.by)

    def _overlapping(self, plan: TrainingPlan, examples: dict[str, Examples]) -> list[str]:
        if not plan.drop_overlap:
            return []
        tasks = self._tasks()
        if tasks is None:
            raise UserError("train.drop_overlap needs the test problems. Name them: 'tasks=[gsm8k,held_out.jsonl]'.")
        dropped = []
        for source, rows in examples.items():
            numbers = overlapping_rows(rows, tasks)
            self._say(f"Left out {len(numbers):,} of the {len(rows):,} rows of {source}, which match a test problem.")
            dropped.append(" ".join(map(str, numbers)))
        return dropped


def _ignore(message: str) -> None:
    pass


class TrainedRows:
    """The rows that phases trained on, read again from their records. Those of `study` shared their held-out rows."""

    def __init__(self, study: Sequence[PhaseRecord], data_dir: str | None) -> None:
        self._study, self._data = study, StudyData(data_dir, quiet=True)
        self._data.holdout.continue_from(study)

    @classmethod
    def of_run(cls, run: RunFolder, data_dir: str | None) -> dict[str, "TrainedRows"]:
        """By phase. Inherited ones had their own study's held-out rows, and a variant has its main run's."""
        training, main = run.state.training, RunFolder(run.path.parent.parent)
        is_inside = run.path.parent == main.runs and not training.origin
        own = cls([*(main.state_file.read()[1].training.trained if is_inside else ()), *training.trained], data_dir)
        inherited = cls(training.origin.phases if training.origin else [], data_dir)
        return {phase.name: own if phase in training.trained else inherited for phase in training.all_phases}

    def read(self, phase: PhaseRecord) -> Sources:
        if phase.holdout:
            self._data.hold_out(self._study[: self._study.index(phase) + 1])
        examples = without_rows({name: self._data.examples(name, phase) for name in phase.data}, phase.dropped_rows)
        if fingerprint_of_data(phase.data, examples) != phase.data_fingerprint:
            names = ", ".join(Path(source).name for source in phase.data)
            raise UserError(f"{names} no longer has the rows that it trained on.")
        return examples.values()
