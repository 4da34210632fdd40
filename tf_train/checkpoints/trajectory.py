"""`Trajectory`: the checkpoints of one lineage, each validated and fingerprinted. A bad one hides no other."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tf_train.checkpoints.checkpoint import Checkpoint, blend_fault
from tf_train.checkpoints.hub import FailedDownload
from tf_train.checkpoints.layouts import Layout
from tf_train.checkpoints.lineage import check_descent, check_same_kind, manifest_of, other_base
from tf_train.checkpoints.locations import Location, is_path
from tf_train.checkpoints.model_under_test import ModelUnderTest
from tf_train.checkpoints.tokenizer_files import own_format
from tf_train.checkpoints.transformers_faults import check_readable
from tf_train.checkpoints.weights import fingerprint_of, stamp
from tf_train.config.arguments import argument
from tf_train.data.hub_errors import HubUnavailable
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.prompting.renderer import declared_stop_tokens
from tf_train.terminal import step_list, warn

_READERS = 8


class Trajectory:
    def __init__(self, model: ModelUnderTest, allow_pickle: bool = False, dtype: str | None = None) -> None:
        """`dtype` is that in which the weights will be loaded, if that may not be their own."""
        self._model, self._base, self._allow_pickle, self._dtype = model, model.base, allow_pickle, dtype
        self.checkpoints = {0: model.base.as_step_zero()} if model.base else {}
        self.locations: dict[int, Location] = {}  # of those that have been read
        self.bad: dict[int, str] = {}
        self._said: set[str] = set()

    def read(self, locations: Mapping[int, Location]) -> list[Checkpoint]:
        """Take these in, and return those that are new or have other weights than before."""
        steps, changed = [step for step in locations if step or not self._base], []
        with ThreadPoolExecutor(_READERS) as threads:
            readings = list(threads.map(lambda step: self._checkpoint_or_fault(step, locations[step]), steps))
        for step, checkpoint in zip(steps, readings, strict=True):
            if isinstance(checkpoint, str):
                self.bad[step] = checkpoint
                continue
            for doubt in checkpoint.doubts or ():
                self._warn(checkpoint.name, doubt)
            if isinstance(checkpoint.source, FailedDownload):
                self._warn(checkpoint.name, "cannot be reached on the hub, and is taken as the run recorded it")
            if self.bad.pop(step, None) or checkpoint != self.checkpoints.get(step):
                changed.append(checkpoint)
            self.checkpoints[step], self.locations[step] = checkpoint, locations[step]
        return changed

    def _checkpoint_or_fault(self, step: int, location: Location) -> Checkpoint | str:
        try:
            return self.examine(step, location)
        except (UserError, OSError) as error:
            return str(error)

    def examine(self, step: int, location: Location) -> Checkpoint:
        try:
            return self._examine(step, location.layout(self._allow_pickle))
        except HubUnavailable as error:
            if not (pin := location.pin):
                raise
            name, source = str(location), FailedDownload(str(error))
            return Checkpoint(step, pin.phase, pin.kind, name, self._model.prompting, pin.weights, pin.rank, source)

    def _examine(self, step: int, layout: Layout) -> Checkpoint:
        base = self._base
        check_descent(layout, base)
        if not layout.config and not base:
            raise UserError(f"{layout.name} has no config.json. Set model= to the model that training started from.")
        if layout.config and not layout.rank:
            check_readable(layout.folder, layout.name)
        check_same_kind(layout, self._model.prompting)
        if fault := blend_fault(layout.folder, self._dtype):
            raise UserError(fault)
        named = self._overridden_base(layout)
        manifest = {"phase": "train", "kind": "trained"} if step else {"phase": "base", "kind": "base"}
        manifest |= (ours := manifest_of(layout))
        stop_tokens = () if ours else declared_stop_tokens(layout.folder)  # tf-train teaches only the base's
        before, weights = stamp(layout.files), fingerprint_of(layout.config, layout.digests())
        return Checkpoint(
            step=step,
            phase=manifest["phase"],
            kind=manifest["kind"],
            name=layout.name,
            folder=base.folder if base and not layout.config else layout.folder,
            weights=fingerprint(weights, base.fingerprint) if base and layout.rank else weights,
            rank=layout.rank,
            source=layout.source(base.folder if base else None),
            files=layout.files,
            stamp=before,
            commit=layout.commit,
            doubts=(f"names {named} as its base, and is applied to {base.name}",) if base and named else (),
            overridden_base=named,
            own_format=own_format(layout.tokenizer, self._model.prompting, stop_tokens),
        )

    def _overridden_base(self, layout: Layout) -> str | None:
        model = self._model
        if not model.base or not (named := other_base(layout, model.base)):
            return None
        # A path that leads nowhere is usually the training machine's own name for the same model.
        may_exist = Path(named).expanduser().is_dir() or not is_path(named)
        if may_exist and not model.base_is_named and named not in model.overridden_bases:
            raise UserError(
                f"{layout.name} names {named} as its base, and this run's is {model.base.name}. Score it in another "
                f"out=, over its own base. Or add {argument('model', model.base.name)} to apply it to that one "
                "all the same."
            )
        return named

    def _warn(self, name: str, remark: str) -> None:
        if remark not in self._said:  # it usually holds for every checkpoint
            self._said.add(remark)
            warn(f"{name} {remark}.")


def select_steps(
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
