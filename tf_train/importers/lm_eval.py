"""lm-eval's output: a results file for each call, and beside it perhaps a file of samples for each task."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.checkpoints.locations import step_in
from tf_train.config.per_task import settings_for
from tf_train.config.stages import ImportConfig
from tf_train.grading.lm_eval_metrics import PREFERRED, right_or_wrong
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.lm_eval_samples import FilterSteps, read_samples, samples_file
from tf_train.importers.steps import ScoredModel, given_step, step_and_run
from tf_train.importers.task_results import TaskResult, as_imported, by_task_and_step
from tf_train.importers.tool_files import json_objects

LAYOUT = "lm-eval's results"

_MODEL_ARGUMENTS = ("pretrained", "model", "peft", "lora_local_path", "delta", "revision", "subfolder")
_TASK_SETTINGS = ("num_fewshot", "generation_kwargs", "doc_to_text", "description", "dataset_name", "repeats")
_CALL_SETTINGS = ("system_instruction_sha", "fewshot_as_multiturn")
_LARGEST_RESULTS_FILE = 256 << 20


@dataclass(frozen=True)
class ResultsFile:
    path: Path
    content: dict[str, Any]

    @property
    def config(self) -> dict[str, Any]:
        return self.content.get("config") or {}

    @property
    def model_parts(self) -> list[str]:
        given = self.config.get("model_args") or ""
        named = given if isinstance(given, dict) else dict(re.findall(r"(?:^|,)\s*(\w+)=([^,]*)", str(given)))
        parts = [str(named[key]) for key in _MODEL_ARGUMENTS if named.get(key) not in (None, "", "main")]
        return parts or [str(self.content.get("model_name") or self.path.parent.name)]

    @property
    def template(self) -> str | None:
        return self.content.get("chat_template_sha")

    def filters(self, task: str) -> dict[str, FilterSteps]:
        """In their order."""
        listed = ((self.content.get("configs") or {}).get(task) or {}).get("filter_list") or []
        named = (key.partition(",")[2] for key in self.content["results"][task] if "," in key)
        return {each["name"]: each.get("filter") or () for each in listed} or dict.fromkeys(named, ())

    def settings(self, task: str) -> dict[str, Any]:
        """All that it records of how the task was asked."""
        own = (self.content.get("configs") or {}).get(task) or {"num_fewshot": self.config.get("num_fewshot")}
        found = {key: own.get(key) for key in _TASK_SETTINGS} | {key: self.content.get(key) for key in _CALL_SETTINGS}
        found |= {"gen_kwargs": self.config.get("gen_kwargs"), "chat_template": bool(self.template)}
        return {
            key: re.sub(r" at 0x[0-9a-f]+", "", json.dumps(each, sort_keys=True)) for key, each in found.items() if each
        }


def _results_files(source: Path) -> list[ResultsFile]:
    """Oldest first."""
    found = json_objects(
        source, lambda path: "result" in path.name or step_in(path.stem) is not None, _LARGEST_RESULTS_FILE
    )
    files = [ResultsFile(path, content) for path, content in found if _is_results_file(content)]
    return sorted(files, key=lambda file: (re.findall(r"\d{4}-\d\d-\d\dT[\d.-]+", file.path.name), str(file.path)))


def _is_results_file(content: dict[str, Any]) -> bool:
    """Other tools write "results" too. lm-eval's have its `versions`, or its own names for metrics."""
    results = content.get("results")
    if "config_general" in content or not isinstance(results, dict):
        return False
    if not all(isinstance(values, dict) for values in results.values()):
        return False
    keys = {key for values in results.values() for key in values}
    return "versions" in content or any("," in key or key in PREFERRED for key in keys)


def recognises(path: Path) -> bool:
    return bool(_results_files(path))


def read(sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
    results, unusable, templates, subtasks = [], set(), set(), dict[str, list[str]]()
    for source, step in sources.items():
        for file in _results_files(source):
            model = _model(file, source, step, config.model)
            templates.add(file.template)
            subtasks |= {name: own for name, own in (file.content.get("group_subtasks") or {}).items() if own}
            for task, values in file.content["results"].items():
                own = settings_for(config.eval, task)
                if key := next(_usable_keys(values, own.metric, own.filter), None):
                    results.append(_result(file, model, task, key))
                else:
                    unusable.add(task)
    notes: list[str] = []
    results, scored = _with_unique_ids(results), {result.task for result in results}
    merged, groups = by_task_and_step(results, notes, subtasks), _outermost_groups(subtasks, scored)
    merged = {key: result for key, result in merged.items() if result.task in groups or result.task not in subtasks}
    _pool_sharded_groups(merged, groups, set(results))
    if len(templates - {None, ""}) > 1:
        notes.append("these checkpoints were scored with different chat templates, which alone can change a score.")
    imported = as_imported(merged, "lm-eval", notes)
    if unusable := unusable - scored:
        notes.append(
            f"{len(unusable)} tasks or groups have no share of right answers, and are left out (first: "
            f"{min(unusable)})."
        )
    return replace(imported, groups=groups)


def _model(file: ResultsFile, source: Path, step: int | None, base: str | None) -> ScoredModel:
    """A step in the path wins over one in the model's arguments."""
    name, parts = " ".join(file.model_parts), re.split("/|__", "/".join(file.model_parts))
    if (step := given_step(step, name, base)) is not None:
        return ScoredModel(name, step)
    inside = file.path.with_suffix("").relative_to(source).parts if source.is_dir() else [file.path.stem]
    outside = [(source if source.is_dir() else source.parent).resolve().name] if len(inside) <= 2 else []
    anywhere, in_name = step_and_run([*outside, *parts, *inside]), step_and_run(parts)
    return ScoredModel(name, anywhere[0] if anywhere else None, in_name[1] if in_name else None)


def _usable_keys(values: Mapping[str, Any], metric: str | None, filter_name: str | None) -> Iterator[str]:
    """Such as "acc_norm,none", or before lm-eval 0.4, "acc_norm"."""
    shares = [key for key, value in values.items() if type(value) in (int, float) and 0 <= value <= 1]
    offered = [key.partition(",")[0] for key in shares if "stderr" not in key]
    plausible = [name for name in right_or_wrong(offered) if name in PREFERRED or re.search("acc|match|pass", name)]
    for name in [metric] if metric else plausible:
        yield from (k for k in shares if k.partition(",")[0] == name and filter_name in (None, k.partition(",")[2]))


def _result(file: ResultsFile, model: ScoredModel, task: str, key: str) -> TaskResult:
    values, (metric, comma, filter_name) = file.content["results"][task], key.partition(",")
    stderr = values.get(f"{metric}_stderr{comma}{filter_name}")
    stderr = float(stderr) if type(stderr) in (int, float) else None
    problems = ((file.content.get("n-samples") or {}).get(task) or {}).get("effective")
    path = samples_file(file.path, task, file.content["results"])
    outcomes, doubt = read_samples(path, key, file.filters(task)) if path else pd.DataFrame(), None
    if path and problems and not 0 < len(outcomes) <= problems:
        doubt = f"{path.name} has {len(outcomes):,} right or wrong answers, and {problems:,} were scored."
    accuracy, settings = float(values[key]), file.settings(task)
    # With --samples, some versions give the whole task's size as the number scored.
    return TaskResult(
        file.path, model, task, key, accuracy, stderr, problems, settings, outcomes, doubt, may_overcount=True
    )


def _outermost_groups(subtasks: Mapping[str, list[str]], scored: set[str]) -> dict[str, list[str]]:
    """Of those that have a score of their own, each with all the tasks below it."""

    def within(name: str, path: tuple[str, ...]) -> Iterator[str]:
        for member in set(subtasks.get(name, ())) - set(path):
            yield from (member, *within(member, (*path, member)))

    members = {name: set(within(name, (name,))) for name in subtasks.keys() & scored}
    inner = set().union(*members.values())
    return {name: sorted((own - subtasks.keys()) & scored) for name, own in members.items() if name not in inner}


def _pool_sharded_groups(
    merged: dict[tuple[str, int], TaskResult], groups: Mapping[str, list[str]], as_logged: set[TaskResult]
) -> None:
    """lm-eval's score of a group is that of one shard, so it is pooled anew where its tasks were added up."""
    for (group, step), result in merged.items():
        members = [merged[task, step] for task in groups.get(group, ()) if (task, step) in merged]
        sizes = [each.problems or 0 for each in members]
        if not as_logged.issuperset(members) and all(sizes):
            right = sum(each.accuracy * size for each, size in zip(members, sizes, strict=True))
            merged[group, step] = replace(result, accuracy=right / sum(sizes), stderr=None)


def _with_unique_ids(results: Sequence[TaskResult]) -> list[TaskResult]:
    """Shards that were cut from the data set's file each number their problems from 0, so hashes become the ids."""
    hashed = [each for each in results if len(each.outcomes) and each.outcomes["doc_hash"].notna().all()]
    shards: dict[tuple[str, ScoredModel], list[TaskResult]] = {}
    for result in hashed:
        shards.setdefault((result.task, result.model), []).append(result)
    tasks = {one.task for own in shards.values() for one, other in combinations(own, 2) if _reuse_ids(one, other)}
    renumbered = {result: _with_hashes_as_ids(result) for result in hashed if result.task in tasks}
    return [renumbered.get(result, result) for result in results]


def _reuse_ids(one: TaskResult, other: TaskResult) -> bool:
    if not (one.is_whole and other.is_whole) or (one.settings, one.metric) != (other.settings, other.metric):
        return False
    pairs = one.outcomes.merge(other.outcomes, on="problem_id")
    differ = (pairs["doc_hash_x"] != pairs["doc_hash_y"]) & (pairs["question_x"] != pairs["question_y"])
    return bool(differ.mean() > 0.5)  # with fewer, the data was corrected


def _with_hashes_as_ids(result: TaskResult) -> TaskResult:
    hashes = result.outcomes["doc_hash"].str[:16]
    copies = hashes.groupby(hashes).cumcount()
    ids = hashes.mask(copies > 0, hashes + "#" + (copies + 1).astype(str))
    return replace(result, outcomes=result.outcomes.assign(problem_id=ids))
