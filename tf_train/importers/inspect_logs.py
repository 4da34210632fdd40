"""Inspect's logs: a .json file, or a .eval file, which is a zip of the same with a member for each sample."""

import copy
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from tf_train.config.per_task import settings_for
from tf_train.config.stages import ImportConfig
from tf_train.data.size_limit import check_size
from tf_train.digest import fingerprint
from tf_train.errors import UserError, first_line
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.steps import ScoredModel, given_step
from tf_train.importers.task_results import TaskResult, combine, is_share
from tf_train.importers.tool_files import files_in, in_layout_of, json_objects

LAYOUT = "Inspect's .eval and .json logs"

_ZSTANDARD = 93  # as a zip file's method. Python reads it from 3.14 on
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_DECODING = ("temperature", "top_p", "top_k", "max_tokens", "stop_seqs", "system_message", "reasoning_effort")
Log = tuple[Path, dict[str, Any], Iterable[dict[str, Any]]]  # with its header and its samples


def recognises(path: Path) -> bool:
    return bool(files_in(path, "*.eval")) or any(_json_logs(path))


def read(sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
    dated, unfinished, unusable = [], [], []
    for source, step in sources.items():
        for path, header, samples in _logs(source):
            with in_layout_of("Inspect", path):
                about = header["eval"]
                task = about["task"].rpartition("/")[2]
                if header.get("status") != "success":
                    unfinished.append(path)
                elif score := _score(header, settings_for(config.eval, task).metric):
                    name = _model_name(about)
                    model = ScoredModel.found_in(
                        source, path.parent, path.stem, name, given_step(step, name, config.model)
                    )
                    created = pd.to_datetime(about["created"], utc=True)
                    dated.append((created, _result(path, model, task, header, score, samples)))
                else:
                    unusable.append(path)
    notes = []
    if unfinished:
        notes.append(f"{len(unfinished)} logs are of evaluations that did not finish (first: {unfinished[0]}).")
    if unusable:
        notes.append(
            f"{len(unusable)} logs have no scorer with an accuracy, or not the one that eval.metric names (first: "
            f"{unusable[0]})."
        )
    notes = [f"{note} They are left out." for note in notes]
    return combine([result for _, result in sorted(dated, key=lambda each: each[0])], "inspect", notes)


def _logs(source: Path) -> Iterator[Log]:
    yield from _json_logs(source)
    for path in files_in(source, "*.eval"):
        # Until an evaluation has ended, there is only the header from its start.
        headers = [*_members(path, r"header\.json")] or [*_members(path, r"_journal/start\.json")]
        if not headers:
            raise UserError(f"{path} is a zip file, but no log of Inspect's: it has no header.json.")
        yield path, headers[0], _members(path, r"samples/.*\.json")


def _json_logs(source: Path) -> Iterator[Log]:
    for path, content in json_objects(source, _starts_as_a_log):
        if isinstance(about := content.get("eval"), dict) and {"task", "model", "created"} <= about.keys():
            yield path, content, content.get("samples") or []


def _starts_as_a_log(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    return b'"eval"' in start and b'"run_id"' in start


def _members(path: Path, pattern: str) -> Iterator[dict[str, Any]]:
    """Of two with one name, as after a sample was tried again, the later counts."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
            for name in sorted(set(archive.namelist())):
                if re.fullmatch(pattern, name):
                    yield json.loads(_unpacked(archive, archive.getinfo(name)))
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, NotImplementedError, ValueError) as error:
        raise UserError(f"{path} is no readable log of Inspect's: {first_line(error)}. Was it cut short?") from None


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.compress_type != _ZSTANDARD:
        with archive.open(member) as file:
            return file.read(member.file_size)  # which unpacks no more than the archive has declared
    packed = copy.copy(member)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
    del packed.CRC  # which is that of the unpacked bytes
    content = pa.CompressedInputStream(pa.BufferReader(archive.read(packed)), "zstd").read(member.file_size)
    if zlib.crc32(content) != member.CRC:
        raise zipfile.BadZipFile(f"bad checksum of {member.filename}")
    return content


def _model_name(about: dict[str, Any]) -> str:
    """Local weights are named in the model's arguments."""
    arguments = about.get("model_args") or {}
    own = [str(arguments[key]) for key in ("model_path", "revision") if arguments.get(key) not in (None, "main")]
    return "/".join([about["model"], *own])


def _score(header: dict[str, Any], asked: str | None) -> dict[str, Any] | None:
    """The first scorer that has an accuracy. Of its ways to reduce epochs, the mean is the share of right samples."""
    scores = (header.get("results") or {}).get("scores") or []
    usable = [each for each in scores if asked in (None, each["name"]) and is_share(_value(each, "accuracy"))]
    if asked and not usable:
        usable = [each for each in scores if asked == each["name"] and is_share(_value(each, "mean"))]
    means = [each for each in usable if each["name"] == usable[0]["name"] and each.get("reducer") in (None, "mean")]
    return next(iter(means or usable), None)


def _value(score: dict[str, Any], metric: str) -> Any:
    return (score["metrics"].get(metric) or {}).get("value")


def _result(
    path: Path, model: ScoredModel, task: str, header: dict[str, Any], score: dict[str, Any], samples: Iterable[Any]
) -> TaskResult:
    about, plan = header["eval"], header.get("plan") or {}
    decoding = (about.get("model_generate_config") or {}) | (plan.get("config") or {})
    settings = {name: decoding.get(name) for name in _DECODING}
    settings |= {"task_args": about.get("task_args"), "task_version": about.get("task_version")}
    settings["solver"] = [step["solver"] for step in plan.get("steps") or []]
    rows, seen = [], Counter[str]()
    for sample in sorted((_outcome(each, score, about["dataset"]) for each in samples), key=lambda row: row["sample"]):
        rows.append(sample | {"sample": seen[sample["problem_id"]]})
        seen[sample["problem_id"]] += 1
    total = header["results"].get("total_samples") or len(rows)
    problems = len(seen) if len(rows) >= total else total // (about["config"].get("epochs") or 1)
    accuracy = next(value for name in ("accuracy", "mean") if is_share(value := _value(score, name)))
    stderr = _value(score, "stderr") if is_share(_value(score, "stderr")) else None
    metric = score["name"] if score.get("reducer") in (None, "mean") else f"{score['name']}/{score['reducer']}"
    return TaskResult(path, model, task, metric, float(accuracy), stderr, problems, settings, pd.DataFrame(rows))


def _outcome(sample: dict[str, Any], score: dict[str, Any], dataset: dict[str, Any]) -> dict[str, Any]:
    own = (sample.get("scores") or {}).get(score.get("scorer") or score["name"]) or {}
    question, target = _text(sample["input"]), sample.get("target")
    targets = target if isinstance(target, list) else [target]
    reply = next(iter((sample.get("output") or {}).get("choices") or []), None)
    # Inspect numbers the samples that have no id of their own after it has shuffled them.
    by_place = dataset.get("shuffled") and isinstance(sample["id"], int)
    return {
        "problem_id": fingerprint(question, sorted(sample.get("choices") or [])) if by_place else str(sample["id"]),
        "sample": sample["epoch"],
        "correct": _grade(own.get("value"), score["name"]),
        "question": question,
        "choices": sample.get("choices") or None,
        "reference": (str(targets[0] or "").strip() or None) if len(targets) == 1 else None,
        "response": _text(reply["message"]["content"]) if reply else None,
        "answer": (own.get("answer") or "").strip() or None,
        "cut_off": float(reply.get("stop_reason") in ("max_tokens", "model_length")) if reply else None,
    }


def _grade(value: Any, name: str) -> float | None:
    """As Inspect's metrics read a score. A sample that ended in an error has none."""
    value = value.get(name) if isinstance(value, dict) else value
    if isinstance(value, str):
        value = _GRADES.get(value, _WORDS.get(value.lower(), value))
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _text(content: Any) -> str:
    """Of a string, a list of messages, or a message's list of parts."""
    if isinstance(content, str):
        return content
    parts = (_text(each["content"]) if "role" in each else each.get("text") for each in content)
    return "\n\n".join(part for part in parts if part)
