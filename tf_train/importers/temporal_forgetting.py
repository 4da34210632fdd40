"""The result folders of Li et al. 2025 (arXiv:2505.20196): samples, the judge's verdicts and rewards."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.checkpoints.locations import step_in
from tf_train.config.per_task import our_name
from tf_train.config.stages import ImportConfig
from tf_train.errors import UserError
from tf_train.importers import cells
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.steps import given_step, number_models
from tf_train.importers.tool_files import in_layout_of, records
from tf_train.results.schema import IMPORTED

LAYOUT = "the result folders of Li et al. 2025"

_VERDICTS = re.compile(
    r"(?:llm_answer_check_result|llm_answer_result_check|result_check|model_final_answer)_(.+)\.json"
)
_REWARD_MODELS = ("72B", "7B")


def _verdict_files(source: Path) -> dict[tuple[Path, str], Path]:
    """By folder and task. Where there are two, the judge's own file wins."""
    paths = sorted(source.rglob("*.json"), key=lambda path: not path.name.startswith("model_final"))
    return {(path.parent, match[1]): path for path in paths if (match := _VERDICTS.fullmatch(path.name))}


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(_verdict_files(path))


def read(sources: Mapping[Path, int | None], config: ImportConfig) -> ImportedResults:
    notes: list[str] = []
    files = {key: (path, step) for source, step in sources.items() for key, path in _verdict_files(source).items()}
    named = {str(folder): _step(folder, given, config.model) for (folder, _), (_, given) in sorted(files.items())}
    steps, tables = number_models(named, notes), {}
    for (folder, task), (path, _) in sorted(files.items()):
        folders = [other for other, its in files if its == task]
        size = max(_REWARD_MODELS, key=lambda each: sum(_rewards(other, each, task).exists() for other in folders))
        key = our_name(task), steps[str(folder)]
        if key in tables:
            raise UserError(f"{folder} is step {key[1]}, and so is another folder. Import one training run at a time.")
        with in_layout_of("the study", f"{path}, or a file beside it,"):
            table = _outcomes(path, task, _rewards(folder, size, task), config.reward.aggregate)
        tables[key] = table.assign(task=key[0], step=key[1])
    return ImportedResults(pd.concat(tables.values(), ignore_index=True), notes=notes)


def _step(folder: Path, given: int | None, base: str | None) -> int | None:
    step = given_step(given, str(folder), base)
    return step_in(folder.resolve().name) if step is None else step


def _rewards(folder: Path, size: str, task: str) -> Path:
    return folder / f"QwenReward{size}_{task}_prm_scored.json"


def _outcomes(path: Path, task: str, rewards: Path, aggregate: str) -> pd.DataFrame:
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for problem in records(path):
        for response in problem.get("responses", [problem]):
            key, verdict = (str(problem["index"]), int(response["resp_idx"])), response["llm_check_result"]
            if verdict not in (0, 1, None):
                raise UserError(f"{path}, problem {key[0]}: llm_check_result is {verdict!r}, and must be 1, 0 or null.")
            row = {
                "problem_id": key[0],
                "sample": key[1],
                "question": problem["problem"],
                "correct": float(verdict == 1),
            }
            row |= {"reference": cells.text(problem["answer"]), "judge": IMPORTED}
            row |= {"judge_correct": None if verdict is None else float(verdict)}
            answer = response.get("resp_answer")
            row["answer"] = None if answer is None else cells.text(answer)
            if rows.setdefault(key, row) != row:
                raise UserError(f"{path}: response {key[1]} of problem {key[0]} is there twice, and the two disagree.")
    logs = [log for log in path.parent.glob(f"samples_{task}_*.jsonl") if log.name[len(task) + 9 :][:1].isdigit()]
    for sample in records(logs[0]) if len(logs) == 1 else ():  # of several, it is not known which was judged
        for number, text in enumerate(sample["resps"][0]):
            rows.get((str(sample["doc_id"]), number), {})["response"] = text
    for problem in records(rewards) if rewards.exists() else ():
        for response in problem["responses"]:
            row = rows.get((str(problem["doc_id"]), int(response["resp_idx"])), {})
            row["reward"] = response["prm_score" if aggregate == "mean" else "orm_score"]
            row["reward_source"] = f"{rewards.name.partition('_')[0]}:{aggregate}"
            row |= {
                "step_rewards": response.get("all_step_scores"),
                "response": row.get("response") or response.get("response"),
            }
    return pd.DataFrame(rows.values())
