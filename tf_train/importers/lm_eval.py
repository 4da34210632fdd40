"""lm-eval's output: a results file for each call, and beside it perhaps a file of samples for each task."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.checkpoints.locations import step_in
from tf_train.config.per_task import settings_for
from tf_train.config.stages import ImportConfig
from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.grading.lm_eval_metrics import PREFERRED, right_or_wrong
from tf_train.importers.imported_results import ImportedResults, is_named, number_models
from tf_train.importers.json_files import json_objects
from tf_train.importers.lm_eval_filters import Steps
from tf_train.importers.lm_eval_samples import read_samples, samples_file
from tf_train.importers.lm_eval_shards import Log, Logs, add_up_shards, pool_sharded_groups
from tf_train.importers.steps import check_one_run, step_and_run
from tf_train.importers.task_results import ROUNDING, as_whole_scores, same_problems

LAYOUT = "lm-eval's results"

_MODEL_ARGUMENTS = ("pretrained", "model", "peft", "lora_local_path", "delta", "revision", "subfolder")
_TASK_SETTINGS = ("num_fewshot", "generation_kwargs", "doc_to_text", "description", "dataset_name", "repeats")
_CALL_SETTINGS = ("system_instruction_sha", "fewshot_as_multiturn")
_LARGEST_RESULTS_FILE = 256 << 20


@dataclass(frozen=True)
class Call:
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

    @property
    def subtasks(self) -> dict[str, list[str]]:
        return self.content.get("group_subtasks") or {}

    def filters(self, task: str) -> dict[str, Steps]:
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


def find_calls(source: Path) -> list[Call]:
    files = json_objects(
        source, lambda path: "result" in path.name or step_in(path.stem) is not None, _LARGEST_RESULTS_FILE
    )
    calls = [Call(path, content) for path, content in files if _is_results_file(content)]
    return sorted(calls, key=lambda call: (re.findall(r"\d{4}-\d\d-\d\dT[\d.-]+", call.path.name), str(call.path)))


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
    return bool(find_calls(path))


def read(sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
    notes: list[str] = []
    calls = [
        (call, *_identity(call, source, step, config.model))
        for source, step in sources.items()
        for call in find_calls(source)
    ]
    steps = number_models({name: step for _, name, step in calls}, notes)
    if len({call.template for call, *_ in calls if call.template}) > 1:
        notes.append("these checkpoints were scored with different chat templates, which alone can change a score.")
    if None in sources.values():
        _check_one_run([call for call, name, _ in calls if steps[name]])
    logs, unusable = _logs([(call, steps[name]) for call, name, _ in calls], config)
    with_members = {name for call, *_ in calls for name, own in call.subtasks.items() if own}
    doubts: list[str] = []
    scores, outcomes, first = [], [], dict[str, Log]()
    for (task, step), log in add_up_shards(logs, with_members, notes).items():
        log.check_alike(first.setdefault(task, log))
        scores.append(log.score)
        if log.doubt:
            doubts.append(log.doubt)
        elif log.samples is not None:
            outcomes.append(log.samples.assign(task=task, step=step, protocol=log.score["protocol"]))
    notes += as_whole_scores(doubts)
    groups = _groups([call for call, *_ in calls], set(first))
    between = with_members - groups.keys()
    scores = pool_sharded_groups([score for score in scores if score["task"] not in between], groups, logs)
    if unusable := unusable - first.keys():
        notes.append(
            f"{len(unusable)} tasks or groups have no share of right answers, and are left out (first: "
            f"{min(unusable)})."
        )
    joined = same_problems(outcomes, "doc_hash").drop(columns="doc_hash", errors="ignore")
    return ImportedResults(joined, pd.DataFrame(scores), notes, groups)


def _logs(calls: Sequence[tuple[Call, int]], config: ImportConfig) -> tuple[Logs, set[str]]:
    """Also the tasks that have no share of right answers."""
    logs: Logs = {}
    first, unusable = dict[tuple[str, int], Call](), set[str]()
    for call, step in calls:
        for task in call.content["results"]:
            if (older := first.setdefault((task, step), call)).model_parts != call.model_parts:
                raise UserError(f"{older.path} and {call.path} are of two models, and both are step {step}.")
            own = settings_for(config.eval, task)
            if not (key := next(_usable_keys(call, task, own.metric, own.filter), None)):
                unusable.add(task)
                continue
            score, path = _score(call, task, key) | {"step": step}, samples_file(call.path, task)
            log = Log(call.path, call.settings(task) | {"metric": key.removesuffix(",none")}, score)
            if path:
                samples = read_samples(path, key, call.filters(task))
                log = replace(log, samples=samples, doubt=_doubt(path, samples, score))
            logs.setdefault((task, step), []).append(log)
    return logs, unusable


def _check_one_run(calls: Sequence[Call]) -> None:
    tasks: dict[str, set[str]] = {}
    for call in calls:
        if found := step_and_run("/".join(call.model_parts).replace("__", "/").split("/")):
            tasks.setdefault(found[1], set()).update(call.content["results"])
    check_one_run(tasks)


def _doubt(path: Path, samples: pd.DataFrame, score: Mapping[str, Any]) -> str | None:
    """Why its samples cannot stand for its score, if so."""
    if len(samples) != (score["problems"] or len(samples)):
        if 0 < len(samples) < score["problems"]:
            return None  # the report sets such a part beside the task's score
        return f"{path.name} has {len(samples):,} right or wrong answers, and {score['problems']:,} were scored."
    if len(samples) and abs(samples["correct"].mean() - score["accuracy"]) > ROUNDING:
        return (
            f"{path.name} gives {samples['correct'].mean():.1%}, where its results file says {score['accuracy']:.1%}."
        )
    return None


def _groups(calls: Sequence[Call], scored: set[str]) -> dict[str, list[str]]:
    """The outermost groups that have a score of their own, each with all the tasks below it."""
    below = {name: own for call in calls for name, own in call.subtasks.items() if own}

    def within(name: str, path: tuple[str, ...]) -> Iterator[str]:
        for member in set(below.get(name, ())) - set(path):
            yield from (member, *within(member, (*path, member)))

    members = {name: set(within(name, (name,))) for name in below.keys() & scored}
    inner = set().union(*members.values())
    return {name: sorted((own - below.keys()) & scored) for name, own in members.items() if name not in inner}


def _identity(call: Call, source: Path, step: int | None, base: str | None) -> tuple[str, int | None]:
    """A step in the path wins over one in the model's arguments."""
    step = 0 if step is None and is_named(" ".join(call.model_parts), base) else step
    inside = call.path.with_suffix("").relative_to(source).parts if source.is_dir() else [call.path.stem]
    parts = [part for each in call.model_parts for part in re.split(r"/|__", each)]
    outside = [(source if source.is_dir() else source.parent).resolve().name]
    names = [*reversed(inside), *reversed(parts), *outside * (len(inside) <= 2)]
    step = next((found for name in names if (found := step_in(name)) is not None), None) if step is None else step
    return (" ".join(call.model_parts) if step is None else f"step {step}"), step


def _usable_keys(call: Call, task: str, metric: str | None, filter_name: str | None) -> Iterator[str]:
    """Such as "acc_norm,none", or before lm-eval 0.4, "acc_norm"."""
    values = {k: v for k, v in call.content["results"][task].items() if type(v) in (int, float) and 0 <= v <= 1}
    offered = [key.partition(",")[0] for key in values if "stderr" not in key]
    plausible = [name for name in right_or_wrong(offered) if name in PREFERRED or re.search("acc|match|pass", name)]
    for name in [metric] if metric else plausible:
        yield from (k for k in values if k.partition(",")[0] == name and filter_name in (None, k.partition(",")[2]))


def _score(call: Call, task: str, key: str) -> dict[str, Any]:
    results, (metric, comma, filter_name) = call.content["results"][task], key.partition(",")
    error = results.get(f"{metric}_stderr{comma}{filter_name}")
    return {
        "task": task,
        "accuracy": float(results[key]),
        "stderr": float(error) if type(error) in (int, float) else None,
        "problems": ((call.content.get("n-samples") or {}).get(task) or {}).get("effective"),
        "metric": key,
        "protocol": f"lm-eval:{fingerprint(call.settings(task))}",
    }
