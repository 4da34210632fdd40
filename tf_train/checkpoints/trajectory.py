"""`Trajectory`: the checkpoints of one lineage, each validated and fingerprinted. A bad one hides no other."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tf_train.checkpoints.base_model import BaseModel
from tf_train.checkpoints.checkpoint import Checkpoint
from tf_train.checkpoints.layouts import read_layout
from tf_train.checkpoints.lineage import check_descent, check_same_kind, doubts, manifest_of
from tf_train.checkpoints.locations import Location
from tf_train.checkpoints.weights import fingerprint_of, stamp
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.terminal import step_list, warn

_READERS = 8


class Trajectory:
    def __init__(self, base: BaseModel | None, reference: Path, allow_pickle: bool = False) -> None:
        """`reference` has the config and tokenizer that all checkpoints must agree with."""
        self._base, self._reference, self._allow_pickle = base, reference, allow_pickle
        self.checkpoints = {0: base.as_step_zero()} if base else {}
        self.bad: dict[int, str] = {}
        self._said: set[str] = set()

    def read(self, locations: Mapping[int, Location]) -> list[Checkpoint]:
        """Take these in, and return those that are new or have other weights than before."""
        if self._base and 0 in locations:
            self._warn(str(locations[0]), "is left out, because model= is step 0")
        steps, changed = [step for step in locations if step or not self._base], []
        with ThreadPoolExecutor(_READERS) as threads:
            readings = [threads.submit(self._read, step, locations[step]) for step in steps]
            try:
                for step, reading in zip(steps, readings, strict=True):
                    try:
                        checkpoint, remarks = reading.result()
                    except (UserError, OSError) as error:
                        self.bad[step] = str(error)
                        continue
                    for remark in remarks:
                        self._warn(checkpoint.name, remark)
                    if self.bad.pop(step, None) or checkpoint != self.checkpoints.get(step):
                        changed.append(checkpoint)
                    self.checkpoints[step] = checkpoint
            finally:
                threads.shutdown(cancel_futures=True)
        return changed

    def _read(self, step: int, location: Location) -> tuple[Checkpoint, list[str]]:
        layout, base = read_layout(location.place, self._allow_pickle), self._base
        check_descent(layout, base)
        check_same_kind(layout, self._reference)
        manifest = {"phase": "train", "kind": "trained"} if step else {"phase": "base", "kind": "base"}
        manifest |= manifest_of(layout)
        before, weights = stamp(layout.files), fingerprint_of(layout.config, layout.digests())
        checkpoint = Checkpoint(
            step=step,
            phase=manifest["phase"],
            kind=manifest["kind"],
            name=layout.name,
            folder=layout.folder,
            weights=fingerprint(weights, base.fingerprint) if base and layout.rank else weights,
            rank=layout.rank,
            source=layout.source(base.folder if base else None),
            files=layout.files,
            stamp=before,
        )
        return checkpoint, list(doubts(layout, self._reference, base))

    def _warn(self, name: str, remark: str) -> None:
        if remark not in self._said:  # it usually holds for every checkpoint
            self._said.add(remark)
            warn(f"{name} {remark}.")


def pick(
    locations: Mapping[int, Location], steps: Sequence[int], every: int | None, growing: bool = False
) -> dict[int, Location]:
    """Those that `eval.steps` and `eval.every` ask for. Step 0 always stays."""
    wanted = {0, *steps, *(step for step in locations if every and step % every == 0)}
    if every and not growing:
        wanted.add(max(locations, default=0))
    return {step: each for step, each in locations.items() if step in wanted or not (steps or every)}


def check_steps(steps: Sequence[int], known: Collection[int]) -> None:
    if absent := sorted(set(steps) - {0, *known}):
        raise UserError(f"eval.steps: there is no step {absent[0]}. The steps are {step_list(sorted({0, *known}))}.")


def coarse_to_fine(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The two ends, the middle, the quarters and so on, so that any start of the order spans the whole curve."""
    ordered = sorted(checkpoints, key=lambda each: each.step)
    if len(ordered) < 3:
        return ordered
    places, gaps = [0, len(ordered) - 1], deque([(0, len(ordered) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            places.append(middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]
    return [ordered[place] for place in places]
