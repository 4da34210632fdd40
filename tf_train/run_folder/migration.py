"""All that knows what earlier releases wrote, and how it reads in the present format.

Each function is applied in memory, as a file is read, so a read-only folder opens too. A change to the format adds its
step here, and a folder that the last release wrote to `tests/stored`.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tf_train.errors import UserError

FORMAT_VERSION = 3
# What a protocol that names no version was scored with.
_UNNAMED_VERSIONS = {"transformers": "5.10", "vllm": "0.24"}


def check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path}: its format version is {version}, and this release reads up to {FORMAT_VERSION}. Upgrade tf-train."
        )


def migrate_state(document: dict[str, Any], folder: Path) -> None:
    """The content of config.yaml. A part that is damaged is left for the parser to name."""
    with suppress(AttributeError, KeyError, TypeError):
        for phase in (*document.get("trained", ()), *(document.get("origin") or {}).get("phases", ())):
            if phase.get("holdout"):
                phase.setdefault("holdout_by", "prompt")
        for count in document.get("overlap", ()):
            if count.get("task"):  # version 1 did not say which problems match, or how many
                count.setdefault("problems", count["rows"])
        if (imported := document.get("imported")) and "files" not in imported:
            imported["files"] = _imported_files(imported["contents"], folder / "outcomes")


def _imported_files(contents: Mapping[str, Collection[str]], outcomes: Path) -> dict[str, list[str]]:
    """Version 2 listed no files, and gave each step of a task to one source."""
    import pyarrow.parquet as pq

    sources = {part: source for source, parts in contents.items() for part in parts}
    files: dict[str, list[str]] = {}
    for path in sorted(outcomes.glob("step_*.parquet")):
        with suppress(OSError, ValueError, LookupError):  # the store names a damaged file
            (first,) = pq.read_table(path, columns=["step", "task"]).slice(0, 1).to_pylist()
            source = sources[f"{first['step']} {first['task']}"]
            files.setdefault(source, []).append(path.name)
    return files


def was_scored_with_another_template(doubt: str) -> bool:
    """Version 3 scored every checkpoint with the base model's template and tokens, and left one of these doubts."""
    return doubt.startswith(("has another chat template", "has a chat template and", "has tokens that"))


def stored_column(name: str, present: Collection[str]) -> str | None:
    """The column of a file of outcomes that holds `name`. Version 1 kept the answer only as it was written."""
    if name in present:
        return name
    return "answer" if name == "written_answer" else None


def migrated_protocol(record: Mapping[str, Any]) -> dict[str, Any]:
    engine = record.get("engine")
    return {"engine_version": _UNNAMED_VERSIONS.get(engine), **record} if engine else dict(record)


def protocol_identity(record: Mapping[str, Any]) -> dict[str, Any]:
    """What its fingerprint covers. Responses from before protocols named a version keep theirs."""
    is_unnamed = record["engine_version"] in (None, _UNNAMED_VERSIONS.get(record["engine"]))
    return {key: value for key, value in record.items() if key != "engine_version" or not is_unnamed}


def migrated_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A blend that lists no dtypes was rounded to the nearest value, which is harmless only in float32."""
    if (manifest.get("kind"), manifest.get("weights")) != ("blend", "full"):
        return dict(manifest)
    return {"serves": ["float32"] if manifest["dtype"] == "float32" else [], **manifest}
