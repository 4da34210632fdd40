"""How much of each task a run has stored at each step, for `status` and `check`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tf_train.results.schema import BASE_SAMPLES, IDENTITY, OUTCOMES, STORES
from tf_train.results.store import OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.run_folder.state import EvaluatedTask


@dataclass(frozen=True)
class StoredCounts:
    """One task's results in one store, under its present protocol."""

    name: str
    task: EvaluatedTask
    store: str
    wanted: int  # at each step
    by_step: dict[int, int]

    def incomplete(self, steps: Iterable[int]) -> list[int]:
        return sorted(step for step in steps if self.by_step.get(step, 0) < self.wanted)


def stored_counts(run: RunFolder) -> Iterator[StoredCounts]:
    layouts = (layout for layout in STORES if layout is not BASE_SAMPLES)
    stores = {layout.folder: OutcomeStore(run, layout).load([*IDENTITY, "protocol"]) for layout in layouts}
    for name, task in run.state.evaluation.evaluated.items():
        if task.not_checked:
            continue
        for store, protocol in (task.stores or {OUTCOMES.folder: task.protocol}).items():
            if (rows := stores.get(store)) is not None:
                counts = rows[(rows["task"] == name) & (rows["protocol"] == protocol)].groupby("step").size()
                wanted = task.asked * (task.samples if store == OUTCOMES.folder else 1)
                yield StoredCounts(name, task, store, wanted, counts.to_dict())
