"""config.yaml: parsed once for each content, changed under a lock, and named when it is damaged."""

from collections.abc import Mapping
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tf_train import atomic
from tf_train.config.arguments import shell_word
from tf_train.errors import UserError, first_line
from tf_train.run_folder.migration import FORMAT_VERSION, check_format, migrate_state
from tf_train.run_folder.state import RunState
from tf_train.runtime.lease import Lease

_PACKAGES = ("lm-eval", "math-verify", "peft", "ray", "tf-train", "torch", "transformers", "verl", "vllm")
# Every store of `results.schema` lies in a folder that one of these matches.
STORE_PATTERNS = ("outcomes", "likelihoods", "drift/*")
STORE_FOLDERS = tuple(pattern.partition("/")[0] for pattern in STORE_PATTERNS)
_OUR_FOLDERS = (*STORE_FOLDERS, "checkpoints", "scores.parquet")
_LAST_KEYS = ("versions", "format_version")


class DamagedState(UserError):
    """The run's outcomes can still be read."""


class StateFile:
    """config.yaml: parsed once for each content, changed under a lock, and named when it is damaged."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "config.yaml"
        self.backup = folder / ".config.backup.yaml"

    def read(self) -> tuple[dict[str, Any], RunState]:
        """The whole document, which callers must not change, and the state in it. Both are empty with no file."""
        if not self.path.exists():
            return {}, RunState()
        try:
            return _parse(self.path.read_bytes(), self.path)
        except (yaml.YAMLError, msgspec.ValidationError) as error:
            raise self.damaged(first_line(error)) from None

    def update(self, values: Mapping[str, Any]) -> None:
        """Nothing is written if the file already says the same."""
        values = msgspec.to_builtins(values)
        if self.path.exists() and self.read()[0] | values == self.read()[0]:
            return
        with Lease(self.path.parent, "record").on_this_host():
            document = {key: value for key, value in (self.read()[0] | values).items() if key not in _LAST_KEYS}
            # The format version comes last, so that a file which was cut short has none.
            document |= {"versions": _versions(), "format_version": FORMAT_VERSION}
            text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
            atomic.write_text(self.path, text)
            atomic.write_text(self.backup, text)

    def damaged(self, cause: str) -> UserError:
        if not self.backup.exists() and not any((self.path.parent / name).exists() for name in _OUR_FOLDERS):
            return UserError(f"{self.path} is not tf-train's ({cause.rstrip('.')}). Choose another out=.")
        return DamagedState(f"{self.path} is damaged ({cause.rstrip('.')}). {self.way_out()}")

    def missing_message(self) -> str:
        return f"{self.path} is missing. {self.way_out()}"

    def way_out(self) -> str:
        if self.backup.exists():
            return f"Restore it: cp {shell_word(self.backup)} {shell_word(self.path)}"
        return (
            "Restore it from a copy, or move it away: `tf-train report` needs only the outcomes, and `tf-train eval` "
            "with the run's model=, tasks=, seed= and eval keys writes it anew."
        )


@cache
def _versions() -> dict[str, str]:
    return {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}


@lru_cache(maxsize=64)
def _parse(content: bytes, path: Path) -> tuple[dict[str, Any], RunState]:
    document = yaml.safe_load(content)
    if not isinstance(document, dict) or document.get("format_version") is None:
        raise yaml.YAMLError("it has no format_version, as when it was cut short")
    check_format(document["format_version"], path)
    if not content.endswith(b"\n"):
        raise yaml.YAMLError("its last line is cut short")
    migrate_state(document, path.parent)
    return document, RunState.parse(document)
