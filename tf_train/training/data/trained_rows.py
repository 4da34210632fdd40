"""The rows that a phase trained on, read again from what its record says."""

from collections.abc import Sequence
from pathlib import Path

from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import PhaseRecord
from tf_train.terminal import warn
from tf_train.training.data.example import Examples
from tf_train.training.data.examples import is_own_data, load_examples, random_subset
from tf_train.training.data.holdout import Holdout
from tf_train.training.data.overlap import Sources
from tf_train.training.data.phase_data import fingerprint_of_data, without_rows


class TrainedRows:
    """`study` has the phases that shared their held-out rows, in the order of training."""

    def __init__(self, study: Sequence[PhaseRecord], data_dir: str | None) -> None:
        self._study, self._data_dir = study, data_dir
        self._holdout, self._loaded = Holdout(), dict[str, Examples]()
        self._holdout.continue_from(study)

    @classmethod
    def of_run(cls, run: RunFolder, data_dir: str | None) -> dict[str, "TrainedRows"]:
        """By phase. Inherited ones had their own study's held-out rows, and a variant has its main run's."""
        training, main = run.state.training, RunFolder(run.path.parent.parent)
        is_inside = run.path.parent == main.runs and not training.origin
        own = cls([*(main.state_file.read()[1].training.trained if is_inside else ()), *training.trained], data_dir)
        inherited = cls(training.origin.phases if training.origin else [], data_dir)
        return {phase.name: own if phase in training.trained else inherited for phase in training.all_phases}

    def read(self, phase: PhaseRecord) -> Sources:
        examples = without_rows({source: self._rows(source, phase) for source in phase.data}, phase.dropped_rows)
        if fingerprint_of_data(phase.data, examples) != phase.data_fingerprint:
            names = ", ".join(Path(source).name for source in phase.data)
            raise UserError(f"{names} no longer has the rows that it trained on.")
        return examples.values()

    def _rows(self, source: str, phase: PhaseRecord) -> Examples:
        if not phase.holdout:
            return self._load(source, phase, phase.max_rows)
        for each in self._study[: self._study.index(phase) + 1]:
            for name in sorted(each.data, key=lambda name: -each.data[name]):
                if each.holdout and name not in self._holdout.task_of:
                    self._holdout.add(name, self._load(name, each, None), each.holdout, lambda _: None)
        kept = self._holdout.kept(self._load(source, phase, None))
        return kept.select(random_subset(phase.max_rows, phase.seed or 0)(len(kept)))

    def _load(self, source: str, phase: PhaseRecord, max_rows: int | None) -> Examples:
        key = repr((source, phase.method, max_rows, phase.seed, bool(phase.reward), phase.columns))
        if key not in self._loaded:
            self._loaded[key] = load_examples(
                source,
                phase.method,
                self._data_dir,
                random_subset(max_rows, phase.seed or 0),
                own_reward=bool(phase.reward),
                columns=phase.columns,
                in_mixture=sum(map(is_own_data, phase.data)) > 1,
                warn=lambda _: None,  # training has said it
            )
        return self._loaded[key]


def inherited_examples(phases: Sequence[PhaseRecord], data_dir: str | None) -> dict[str, Sources]:
    """The rows of the phases that a branch takes over, where they can be read."""
    inherited, rows = {}, TrainedRows(phases, data_dir)
    for phase in (phase for phase in phases if phase.data):
        try:
            inherited[phase.name] = rows.read(phase)
        except UserError as error:
            warn(f"overlap with the inherited phase {phase.name} is not checked: {error}")
    return inherited
