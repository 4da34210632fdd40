"""What a phase would train on, for a dry run: its rows, its epochs and its first example. Nothing is downloaded."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from tf_train.config.stages import TrainingConfig
from tf_train.data.sources import DATA_SETS
from tf_train.prompting.renderer import Renderer
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.problem import Task
from tf_train.terminal import number_of, say, warn
from tf_train.training.data.encoding import Encoded
from tf_train.training.data.examples import check_source, is_on_disk
from tf_train.training.data.overlap import count_overlaps, overlap_warning
from tf_train.training.data.phase_data import PhaseData, find_reward
from tf_train.training.data.replay import MOST_RESPONSES
from tf_train.training.data.schedule import Schedule
from tf_train.training.data.study_data import StudyData
from tf_train.training.identity import continued_records
from tf_train.training.origin import Origin
from tf_train.training.plan import TrainingPlan, plan_phases

_ROWS_TOKENISED = 4096
_EXAMPLE_CHARACTERS = 440


class RunPreview:
    """Reads the data that is on disk, and refuses what the real command would refuse of it."""

    def __init__(self, config: TrainingConfig, origin: Origin | None, run: RunFolder, study_data: StudyData) -> None:
        self.origin, self._data_dir, self._study_data = origin, config.data_dir, study_data
        self._data: dict[str, PhaseData] = {}
        trained = [plan for plan in plan_phases(config, origin) if isinstance(plan, TrainingPlan)]
        for source in (source for plan in trained for source in plan.data):
            check_source(source)
        if all(map(self._is_on_disk, trained)):
            self.plans, self._data = study_data.plan(config, origin, run)
            if run.state.training.trained:
                continued_records([self._data.get(plan.name, plan).record() for plan in self.plans], origin, run)
            return
        self.plans = plan_phases(config, origin, self._rows_for_epochs)
        for plan in self.plans:
            if isinstance(plan, TrainingPlan):
                self._rows(plan)
                if self._is_on_disk(plan):
                    examples = {source: study_data.examples(source, plan) for source in plan.data}
                    self._data[plan.name] = PhaseData(plan, dict(examples), find_reward(plan))

    def rows_and_epochs(self, plan: TrainingPlan) -> str:
        return _rows_and_epochs(plan, self._rows(plan))

    def first_example(self, plan: TrainingPlan, renderer: Renderer) -> tuple[str | None, str | None]:
        """A line that shows it, and the notice on where responses end, if there is one."""
        if plan.name not in self._data or not plan.data:
            return None, None
        drawn = min(_ROWS_TOKENISED, plan.steps * plan.batch_size)
        if drawn < min(plan.steps * plan.batch_size, self._data[plan.name].rows):
            say(f"Phase {plan.name}: a dry run tokenises only the first {drawn:,} rows that are drawn.")
        sample = replace(plan, steps=1, batch_size=drawn, replay=0.0)
        schedule = Schedule.of(replace(self._data[plan.name], plan=sample), renderer)
        return _show(schedule.first_row(), renderer, plan.method), schedule.end_of_turn_notice()

    def overlap_warnings(self, tasks: Sequence[Task]) -> list[str]:
        phases = {name: data.examples.values() for name, data in self._data.items()}
        return [overlap_warning(count) for count in count_overlaps(phases, {}, tasks) if count.rows]

    def _is_on_disk(self, plan: TrainingPlan) -> bool:
        return all(is_on_disk(source, self._data_dir) for source in plan.data)

    def _rows(self, plan: TrainingPlan) -> dict[str, int]:
        """0 for a source whose size is on the hub."""
        if plan.name in self._data:
            return {source: len(rows) for source, rows in self._data[plan.name].examples.items()}
        rows = {}
        for source in plan.data:
            if is_on_disk(source, self._data_dir):
                rows[source] = len(self._study_data.examples(source, plan))
            else:
                published = DATA_SETS[source].train_rows if source in DATA_SETS else 0
                rows[source] = min(published, plan.max_rows or published)
        return rows

    def _rows_for_epochs(self, plan: TrainingPlan) -> int:
        rows = self._rows(plan).values()
        if all(rows):
            return sum(rows)
        warn(f"the steps of phase {plan.name} follow from data on the hub. This plan takes {plan.steps} instead.")
        return 0


def _rows_and_epochs(plan: TrainingPlan, rows: dict[str, int]) -> str:
    parts, task_rows = [], plan.steps * plan.batch_size - plan.replayed_rows
    for source, count in rows.items():
        drawn, name = task_rows * plan.data[source], f" of {source}" if len(rows) > 1 else ""
        if count:
            parts.append(f"{number_of(count, 'row')}{name}, {drawn / count:.3g} epochs")
        else:
            parts.append(f"{drawn:,.0f} rows drawn from {source}, whose size is on the hub")
    if plan.replay:
        responses = number_of(min(plan.replayed_rows, MOST_RESPONSES), "response")
        parts.append(f"{responses} of the base model, to {plan.replay_prompts or 'prompts of its own'}")
    return "; ".join(parts)


def _show(row: Encoded, renderer: Renderer, method: str) -> str:
    marked = groupby(zip(row.tokens, row.learn, strict=True), key=lambda pair: pair[1])
    runs = [(learned, [token for token, _ in run]) for learned, run in marked]
    if len(runs) > 6:  # a long conversation: its start and its end
        runs = [*runs[:2], (False, []), *runs[-2:]]
    texts = [(learned, renderer.tokenizer.decode(tokens) or " [more turns] ") for learned, tokens in runs]
    # A part that is short leaves its room to the others.
    widths = range(_EXAMPLE_CHARACTERS, 0, -1)
    width = next(each for each in widths if sum(min(each, len(text)) for _, text in texts) <= _EXAMPLE_CHARACTERS)
    shown = "".join(f"«{_clip(text, width)}»" if learned else _clip(text, width) for learned, text in texts)
    if method == "sft":
        return f"First row ({len(row.tokens):,} tokens, {sum(row.learn):,} «learned»): {shown}"
    reward = f"rewarded for the answer {_clip(row.reference, 60)}" if row.reference else "scored by train.reward"
    return f"First prompt ({len(row.tokens):,} tokens): {shown}«the rollout, {reward}»"


def _clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]} [...] {text[-(width // 2) :]}"
