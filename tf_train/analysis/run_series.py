"""All of a run's series, the families in which they are tested, and each checkpoint's checks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from tf_train.analysis.change import FAIL, INCONCLUSIVE, PASS, Change, compare, with_sides
from tf_train.analysis.grid import Grid
from tf_train.analysis.series import ACCURACY, ALWAYS_CHECKED, LIKELIHOOD, Series
from tf_train.analysis.uncertainty import wilson_interval
from tf_train.config.schema import ABILITIES, ABILITY_TASKS
from tf_train.terminal import step_list

Timeline = Mapping[int, tuple[str, str]]  # the phase and the kind of each step
_HARDLY_ANY = 0.05


@dataclass(frozen=True, eq=False)
class Checks:
    """One checkpoint against the base model."""

    step: int
    changes: list[Change]
    is_whole: bool = True  # false where some tasks have been put off

    def with_status(self, status: str) -> list[Change]:
        return [each for each in self.changes if each.status == status]

    @property
    def status(self) -> str:
        if self.with_status(FAIL):
            return FAIL
        return INCONCLUSIVE if self.with_status(INCONCLUSIVE) or not (self.changes and self.is_whole) else PASS


@dataclass(frozen=True)
class PhaseSpan:
    """A phase, by the step that it started from and its last."""

    name: str
    start: int
    end: int
    blend: bool
    label: str  # its name in the results, which another phase may have too


class RunSeries:
    """Whoever asks for a change asks here, so the same two steps of a series always get the same answer."""

    def __init__(
        self,
        series: Iterable[Series],
        margin: float,
        timeline: Timeline | None = None,
        knows_overlap: bool = False,
        lacking: Mapping[str, str] | None = None,
        measures_agreement: bool = False,
        put_off: Sequence[str] = (),
        awaited: Sequence[int] = (),
    ) -> None:
        self._awaited = awaited  # the steps of a `check` that has stopped early
        self.put_off = put_off  # tasks that were asked for, and that `check` stopped before
        self.lacking = dict(lacking or {})  # by ability, a clause on why it is not checked
        self.measures_agreement = measures_agreement  # on the task holdout, with a fine-tune's own answers
        self.knows_overlap = knows_overlap  # of the tasks with the training data
        self.series, self.margin = {(each.task, each.measure): each for each in series}, margin
        steps = {step for each in self.series.values() for step in each.steps}
        unlabelled = {step: ("train", "trained") if step else ("base", "base") for step in steps}
        self.timeline = dict(sorted({**unlabelled, **(timeline or {})}.items()))
        self._changes: dict[tuple[Series, int, int, int], Change] = {}
        self._by_sides: dict[tuple[Change, int], Change] = {}

    @classmethod
    def of_grids(cls, grids: Sequence[Grid], margin: float) -> "RunSeries":
        return cls(map(Series.of_accuracy, grids), margin, grids[0].timeline)

    def of(self, *measures: str) -> list[Series]:
        return [each for each in self.series.values() if each.measure in measures]

    def main(self, *measures: str) -> list[Series]:
        """Without the members of a group, for which the group stands."""
        return [each for each in self.of(*measures) if not each.group]

    def deciding(self, task: str) -> Series | None:
        """Its accuracy, since a model may solve it in other words than the reference's. Otherwise its likelihood."""
        accuracy, likelihood = (self.series.get((task, measure)) for measure in (ACCURACY, LIKELIHOOD))
        if accuracy and likelihood:  # two lucky answers in thirty do not make accuracy a measure
            is_hardly_ever_right = wilson_interval(max(accuracy.means.values()), accuracy.count)[0] <= _HARDLY_ANY
            return likelihood if is_hardly_ever_right else accuracy
        return accuracy or likelihood

    @cached_property
    def checked(self) -> list[Series]:
        """A low accuracy is checked beside the likelihood that decides its task, if it has the margin to lose."""
        return self.main(*ALWAYS_CHECKED) + [
            each
            for each in self.main(ACCURACY, LIKELIHOOD)
            if each is self.deciding(each.task) or (each.measure == ACCURACY and each.means.get(0, 0) > self.margin)
        ]

    @cached_property
    def _families(self) -> dict[Series, list[Series]]:
        """The checks are one. Each other measure is its own, so that 57 subjects do not blunt every other test."""
        families = defaultdict(list)
        for each in self.series.values():
            families[None if each in self.checked else (each.measure, each.group)].append(each)
        return {each: family for family in families.values() for each in family}

    def change(self, series: Series, start: int, end: int, looks: int = 1) -> Change:
        if (series, start, end, looks) not in self._changes:
            family = compare([(each, start, end) for each in self._families[series]], self.margin, looks)
            self._changes |= {(each.series, start, end, looks): each for each in family}
        return self._changes[series, start, end, looks]

    def checks(self, step: int, looks: int = 1) -> Checks:
        return Checks(step, [self.check(each, step, looks) for each in self.checked], not self.put_off)

    def check(self, series: Series, step: int, looks: int = 1) -> Change:
        """Its change from the base model, or that of the side which decides it."""
        whole = self.change(series, 0, step, looks)
        if (whole, looks) not in self._by_sides:
            self._by_sides[whole, looks] = with_sides(whole, looks)
        return self._by_sides[whole, looks]

    def is_scored_on_every_check(self, step: int) -> bool:
        return not self.put_off and all(step in each.place for each in self.checked)

    @cached_property
    def unreached(self) -> list[str]:
        """What a `check` that stopped early has left. Any of it could change the advice, so there is none."""
        tasks = dict.fromkeys(ABILITIES if name in ABILITY_TASKS else name for name in self.put_off)
        steps = [n for n in self._awaited if not self.is_scored_on_every_check(n) and self.checks(n).status != FAIL]
        return [*tasks, *([f"step {step_list(steps)}"] if steps else [])]

    @cached_property
    def blend_steps(self) -> set[int]:
        return {step for step, (_, kind) in self.timeline.items() if kind == "blend"}

    def line(self, series: Series) -> list[int]:
        """Its base model and its trained checkpoints. A blend is beside the line."""
        return [step for step in series.steps if step not in self.blend_steps]

    def whole_run(self, series: Series) -> Change:
        """From its first step to the last that was trained."""
        line = self.line(series) or series.steps
        return self.change(series, line[0], line[-1])

    @cached_property
    def phases(self) -> list[PhaseSpan]:
        """With no base model, the first starts from a step that is not there."""
        found, seen, start = [], Counter[str](), 0
        for (name, blend), group in groupby(self.timeline, lambda s: (self.timeline[s][0], s in self.blend_steps)):
            if end := list(group)[-1]:
                seen[name] += 1
                found.append(PhaseSpan(name if seen[name] == 1 else f"{name} ({seen[name]})", start, end, blend, name))
            start = start if blend else end
        return found

    def spans(self, series: Series) -> list[PhaseSpan]:
        """A task that lacks the step which a later phase started from has no change that is that phase's alone."""
        found, previous = [], -1
        for phase in self.phases:
            own, previous = [step for step in series.steps if previous < step <= phase.end], phase.end
            start = phase.start if phase.start in series.place else own[0] if own and not phase.start else None
            if own and start is not None and own[-1] > start:
                found.append(replace(phase, start=start, end=own[-1]))
        return found
