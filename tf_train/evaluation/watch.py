"""Notice checkpoints while a trainer writes them, and know when it has finished."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tf_train.checkpoints.checkpoint import MANIFEST, Checkpoint
from tf_train.checkpoints.locations import Location, locate, source_run, trainer_state
from tf_train.checkpoints.trajectory import Trajectory, select_steps
from tf_train.checkpoints.weights import stamp
from tf_train.config.stages import SweepConfig
from tf_train.errors import UserError
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.lease import Lease
from tf_train.terminal import say

POLL_SECONDS = 1.0
_POLL_SECONDS_ON_THE_HUB = 60.0
# Other trainers mark no folder as whole, and a file can have its full size before it has its content.
SETTLE_SECONDS = 5.0


@dataclass(frozen=True)
class Watching:
    on_scored: Callable[[RunFolder], None]  # after each checkpoint
    ends_itself: bool = True


class Watch:
    def __init__(self, config: SweepConfig, out: RunFolder, trajectory: Trajectory, watching: Watching) -> None:
        self._config, self._out, self._trajectory, self._watching = config, out, trajectory, watching
        self._thread = ThreadPoolExecutor(1)  # fingerprinting a new checkpoint takes a while
        self._look: Future[list[Checkpoint]] | None = None
        self._seen: dict[Location, tuple[str, float]] = {}  # each one's stamp, and since when it has had it
        self._read: dict[Location, str] = {}
        self._next_look = self._last_news = time.monotonic()
        self._finished = False

    @property
    def over(self) -> bool:
        return self._finished and not self._look

    def announce(self) -> None:
        self._watching.on_scored(self._out)

    def news(self) -> list[Checkpoint]:
        """Checkpoints that are new or have changed. It never waits."""
        if self._look and self._look.done():
            look, self._look = self._look, None
            return look.result()
        if not self._look and not self._finished and time.monotonic() >= self._next_look:
            self._look = self._thread.submit(self._look_once)
        return []

    def _look_once(self) -> list[Checkpoint]:
        settings, run = self._config.eval, source_run(self._config.checkpoints, self._out)
        now, planned_end = time.monotonic(), _planned_end(run)
        if run and Lease(run.path, "train").holder():
            self._last_news = now
        try:
            everything = locate(self._config.checkpoints, self._out, may_be_empty=True)
        except UserError:  # the hub did not answer, or a folder is being renamed
            if not self._seen:
                raise
            everything = {}
        if settled := self._settled(everything, now):
            self._last_news = max(self._last_news, *(self._seen[each][1] for each in settled.values()))
        last = max(everything, default=0)
        ended = len(settled) == len(everything) > 0 and (last >= planned_end if run else _is_last(everything[last]))
        changing = any(now - self._seen[each][1] < SETTLE_SECONDS for each in everything.values())
        idle = not changing and now - self._last_news > 60 * settings.watch_minutes
        self._finished = self._watching.ends_itself and (ended or idle)
        if self._finished:
            say("Training has finished." if ended else f"No new checkpoint for {settings.watch_minutes:g} minutes.")
            settled = everything  # what is still incomplete is now named
        picked = select_steps(settled, settings.steps, settings.every, growing=not self._finished)
        fresh = {step: each for step, each in picked.items() if self._read.get(each) != self._seen[each][0]}
        self._read |= {each: self._seen[each][0] for each in fresh.values()}
        on_hub = any(not isinstance(each.place, Path) for each in everything.values())
        self._next_look = time.monotonic() + (_POLL_SECONDS_ON_THE_HUB if on_hub else POLL_SECONDS)
        changed = self._trajectory.read(fresh)
        for step in self._trajectory.bad.keys() - everything.keys() if everything else ():
            del self._trajectory.bad[step]  # the trainer has withdrawn it
        return changed

    def _settled(self, locations: Mapping[int, Location], now: float) -> dict[int, Location]:
        settled = {}
        for step, location in locations.items():
            place, files = location.place, []
            with suppress(OSError):
                files = [path for path in place.rglob("*") if path.is_file()] if isinstance(place, Path) else []
            current = stamp(files)
            if self._seen.get(location, ("", 0))[0] != current:
                self._seen[location] = current, now
            quiet = now - self._seen[location][1] >= SETTLE_SECONDS
            if (
                not isinstance(place, Path)
                or (place / MANIFEST).exists()
                or (quiet and _verl_has_finished(place, step))
            ):
                settled[step] = location
        return settled


def _planned_end(run: RunFolder | None) -> float:
    phases = run.state.training.trained if run else None
    return phases[-1].end if phases else float("inf")


def _is_last(location: Location) -> bool:
    """Trainer and TRL say how many steps they will take. VERL does not."""
    state = trainer_state(location.place) if isinstance(location.place, Path) else {}
    return state.get("global_step", 0) >= (state.get("max_steps") or float("inf"))


def _verl_has_finished(folder: Path, step: int) -> bool:
    try:
        return int((folder.parent / "latest_checkpointed_iteration.txt").read_text()) >= step
    except FileNotFoundError:
        return True
    except ValueError:  # it is not written atomically
        return False
