"""A base model's results, kept outside any run, for every run that asks the same weights under the same protocol.

Files are written whole and never changed, so commands need no lock. A run copies what it takes. Whatever goes wrong
here only means that a result is computed again.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import groupby
from pathlib import Path

from tf_train.config.schema import Eval
from tf_train.digest import fingerprint
from tf_train.engines.resources import WorkerResources
from tf_train.errors import UserError
from tf_train.results.schema import StoreLayout
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.runtime.preflight import gpu_names
from tf_train.terminal import warn

FOLDER_VARIABLE = "TF_TRAIN_CACHE"


class BaseCache:
    def __init__(self, folder: Path, identity: str, most_bytes: float) -> None:
        self.folder, self._identity, self._most_bytes = folder, identity, most_bytes

    @classmethod
    def open(cls, weights: str, template: object, resources: WorkerResources, settings: Eval) -> "BaseCache | None":
        """Other kernels round in another way, which beside a checkpoint's results would look like a change."""
        if not settings.cache_gb:
            return None
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tf-train")
        folder = Path(os.environ.get(FOLDER_VARIABLE) or usual, "base_results")
        try:
            folder = folder.expanduser()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid != os.getuid():
                raise PermissionError("it is another user's")
            folder.chmod(0o700)
        except (OSError, RuntimeError) as error:  # the second, for a user with no home
            warn(f"the base model's results are not cached in {folder}: {error}. Set {FOLDER_VARIABLE} to a folder.")
            return None
        names = sorted({"torch", "transformers", resources.engine})
        versions: list[object] = [node.versions for node in resources.machine.facts[:1]] or [
            each.version for name in names for each in metadata.distributions(name=name)
        ]
        kernels = versions, resources.gpus and [resources.gpus, gpu_names(resources.machine)], settings.vllm
        return cls(folder, fingerprint(weights, template, kernels), settings.cache_gb * 1e9)

    def rows(
        self,
        layout: StoreLayout,
        protocols: Iterable[str],
        columns: Sequence[str],
        is_wanted: Callable[[Outcome], bool],
    ) -> Iterator[list[Outcome]]:
        for entry in filter(Path.exists, map(self._entry, protocols)):
            try:
                os.utime(entry)  # those that were used last stay longest
                yield from OutcomeStore(RunFolder(entry), layout).current(columns, is_wanted)
            except (UserError, OSError):  # it is damaged, or another command is making room
                shutil.rmtree(entry, ignore_errors=True)

    def add(self, layout: StoreLayout, rows: Sequence[Outcome]) -> None:
        for protocol, own in groupby(rows, lambda row: row["protocol"]):
            with suppress(OSError):
                OutcomeStore(RunFolder(self._entry(protocol)), layout).append(list(own))
                os.utime(self._entry(protocol))

    def make_room(self) -> None:
        """Down to `eval.cache_gb`, from the entry that was used longest ago."""
        total = 0
        with suppress(OSError):
            for entry in sorted(self.folder.glob("[0-9a-f]" * 16), key=lambda each: -each.stat().st_mtime_ns):
                if total + (size := sum(each.stat().st_size for each in entry.rglob("*"))) > self._most_bytes:
                    shutil.rmtree(entry, ignore_errors=True)
                else:
                    total += size

    def _entry(self, protocol: str) -> Path:
        return self.folder / fingerprint(self._identity, protocol)
