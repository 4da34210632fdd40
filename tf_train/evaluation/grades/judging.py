"""Send the answers that the rules rejected to the judge, each distinct one once, and store its verdicts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_train.checkpoints.base_model import find_model
from tf_train.config.stages import GradingConfig
from tf_train.engines.registry import engine_kind
from tf_train.engines.resources import WorkerResources
from tf_train.evaluation.workers.dispatch import ScoringJob
from tf_train.grading.grader import RULES
from tf_train.grading.judge import JudgeVerdict, Pair, Verdicts, judge_name, question, verdicts_file
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import Continuation
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.known_faults import mended_identity
from tf_train.terminal import progress, say, warn

_COLUMNS = ["written_answer", "reference", "rule_correct", "grader", "judge"]
_YES, _NO = ("Yes", "yes"), ("No", "no")


def judge_run(config: GradingConfig, resources: WorkerResources | None, run: RunFolder) -> None:
    """With no `resources`, the judge is at `judge.url`."""
    store, judge = OutcomeStore(run), config.judge
    rejected = [row for each in store.distinct(_COLUMNS) if _is_rejected(row := dict(zip(_COLUMNS, each, strict=True)))]
    if not rejected:
        return
    model = find_model(str(judge.model), "judge.model") if resources else None
    served_as = mended_identity(model.fingerprint, model.folder) if model else str(judge.url)
    name = judge_name(model.name if model else str(judge.model), served_as)
    verdicts = Verdicts(run.verdicts, name)
    new = sorted({_pair(row) for row in rejected if row["judge"] != name} - verdicts.keys())
    try:
        if new:
            say(f"Judging {len(new):,} distinct answers that the rules rejected, with {judge.model}.")
            with progress("judge", len(new)) as update:
                before = len(verdicts)

                def keep(given: Sequence[tuple[Pair, JudgeVerdict]]) -> None:
                    verdicts.add(given)
                    update(len(verdicts) - before, "")

                if model and resources:
                    _ask_locally(ScoringJob("the judge", model, resources, run, config.eval.stall_minutes), new, keep)
                else:
                    from tf_train.grading.remote_judge import ask_server

                    for given in ask_server(judge, new):
                        keep(given)
    finally:
        _store_verdicts(store, name, verdicts)
    if unread := sum(verdicts[pair] is None for pair in new):
        warn(f"{unread:,} distinct answers are too long for the judge. The rules' verdict on them stands.")


def restore_cached_verdicts(model: str, run: RunFolder) -> None:
    """Where the judge cannot run, responses that were graded anew still get back the verdicts that it gave."""
    store = OutcomeStore(run)
    names = [name for (name,) in store.distinct(["judge"], with_superseded=True) if name]
    files = {name: verdicts_file(run.verdicts, name) for name in names if name.rpartition(":")[0] == model}
    if cached := [name for name, path in files.items() if path.exists()]:
        newest = max(cached, key=lambda name: files[name].stat().st_mtime_ns)
        _store_verdicts(store, newest, Verdicts(run.verdicts, newest))


def _store_verdicts(store: OutcomeStore, name: str, verdicts: Verdicts) -> None:
    store.revise(
        _COLUMNS,
        lambda row: _is_rejected(row) and row["judge"] != name and (row["judge"] or _pair(row) in verdicts),
        lambda rows: [_judged(r, name if _pair(r) in verdicts else None, verdicts.get(_pair(r))) for r in rows],
        valuable="judge",
    )


def remove_verdicts(run: RunFolder) -> None:
    OutcomeStore(run).revise(
        ["judge"], lambda row: row["judge"], lambda rows: [_judged(row, None, None) for row in rows], valuable="judge"
    )


def _is_rejected(row: Outcome) -> bool:
    by_rules = (row["grader"] or "").startswith(RULES)
    return bool(by_rules and row["rule_correct"] is False and row["written_answer"] and row["reference"])


def _pair(row: Outcome) -> Pair:
    return row["written_answer"], row["reference"]


def _judged(row: Outcome, judge: str | None, verdict: JudgeVerdict) -> Outcome:
    correct = bool(verdict or row["rule_correct"])
    failure = None if correct else row["failure"] or ("cut_off" if row["cut_off"] else "wrong")
    return row | {"judge": judge, "judge_correct": verdict, "correct": correct, "failure": failure}


def _ask_locally(
    scoring_job: ScoringJob, pairs: Sequence[Pair], keep: Callable[[Sequence[tuple[Pair, JudgeVerdict]]], None]
) -> None:
    renderer = Renderer(scoring_job.model.folder).styled(None, {}, thinking=False)
    chat = renderer.uses_chat(None, multiple_choice=False)

    def requests(pair: Pair) -> list[Continuation]:
        text = question((renderer.escape_special_tokens(pair[0]), renderer.escape_special_tokens(pair[1])))
        if not chat:
            text += "\nAnswer:"
        return [Continuation(*renderer.continuation(text, word, chat)) for word in (*_YES, *_NO)]

    def read(items: Sequence[Any], replies: list[float]) -> None:
        scores = np.logaddexp.reduce(np.reshape(replies, (len(items), 2, -1)), axis=-1)
        keep([(pair, bool(yes > no)) for pair, (yes, no) in zip(items, scores, strict=True)])

    lengths = {pair: max(len(each.read) for each in requests(pair)) for pair in pairs}
    keep([(pair, None) for pair in pairs if lengths[pair] > renderer.context_length])
    readable = [pair for pair in pairs if lengths[pair] <= renderer.context_length]
    if engine_kind(scoring_job.resources.engine).reserves_memory:
        scoring_job.longest = max((lengths[pair] for pair in readable), default=0) + 1
    with scoring_job.workers() as ask:
        ask(readable, requests, read)
