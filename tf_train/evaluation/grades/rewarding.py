"""Give each stored response a reward, for Best-of-N."""

from collections.abc import Sequence
from typing import Any

from tf_train.checkpoints.base_model import find_model
from tf_train.config.stages import GradingConfig
from tf_train.engines.resources import WorkerResources
from tf_train.errors import UserError
from tf_train.evaluation.workers.dispatch import ScoringJob
from tf_train.grading.rewards import OWN_LOG_PROB, RewardEncoder, aggregate
from tf_train.results.store import Outcome, OutcomeStore
from tf_train.run_folder.folder import RunFolder
from tf_train.tasks.competitions import statement_in
from tf_train.tasks.known_faults import mended_identity
from tf_train.terminal import progress, say, warn

_COLUMNS = ["reward_source", "reward", "mean_log_prob", "grader"]


def reward_by_log_prob(run: RunFolder) -> None:
    store = OutcomeStore(run)
    if not store.count(["mean_log_prob"], lambda row: row["mean_log_prob"] is not None):
        warn(f"reward.model={OWN_LOG_PROB} has no effect: no response in {run.path} has a log-probability.")
    own = {"reward_source": OWN_LOG_PROB, "step_rewards": None}
    store.revise(
        _COLUMNS,
        lambda row: row["mean_log_prob"] is not None and row["reward_source"] != OWN_LOG_PROB,
        lambda rows: [row | own | {"reward": row["mean_log_prob"]} for row in rows],
        valuable="reward",
    )


def reward_by_model(config: GradingConfig, resources: WorkerResources, run: RunFolder) -> None:
    store, settings = OutcomeStore(run), config.reward
    generated = store.generated_tasks()
    if not generated:
        warn(f"reward.model has no effect: {run.path} holds no generated responses.")
        return
    model = find_model(str(settings.model), "reward.model")
    encoder = RewardEncoder(model.folder, str(settings.model), settings.max_tokens)
    scorer = f"{model.name}:{mended_identity(model.fingerprint, model.folder)}:{encoder.max_tokens}"
    source = f"{scorer}:{settings.aggregate}" if encoder.by_steps else scorer
    columns, done, too_long = ["task", "reward_source"], 0, 0

    def is_due(row: Outcome) -> bool:
        return row["task"] in generated and row["reward_source"] != source

    def rewarded(rows: list[Outcome]) -> list[Outcome]:
        nonlocal done, too_long
        scores: dict[tuple[str, str], list[float] | None] = {}
        for row in rows:
            if encoder.by_steps and (row["reward_source"] or "").startswith(f"{scorer}:"):  # only `aggregate` is new
                scores[_text(row)] = row["step_rewards"]
            elif row["response"] is None or encoder.is_worthless(row["response"]):
                scores[_text(row)] = None if row["response"] is None else []
        reward_inputs = {
            text: encoder.reward_input(*text) for text in dict.fromkeys(map(_text, rows)) if text not in scores
        }

        def keep(texts: Sequence[Any], replies: list[Any]) -> None:
            scores.update(zip(texts, replies, strict=True))
            update(done + min(len(scores), len(rows) - 1), "")

        # A batch is padded to its longest row, and never spans two shards.
        lengths = {text: len(reward_input.tokens) for text, reward_input in reward_inputs.items() if reward_input}
        ask(sorted(lengths, key=lengths.__getitem__, reverse=True), lambda text: [reward_inputs[text]], keep)
        too_long += sum(reward_inputs.get(_text(row), True) is None for row in rows)
        update(done := done + len(rows), "")
        return [_with_reward(row, scores.get(_text(row)), source, settings.aggregate, encoder.by_steps) for row in rows]

    if total := store.count(columns, is_due):
        say(f"Scoring {total:,} responses with {settings.model}.")
        scoring_job = ScoringJob("the reward model", model, resources, run, config.eval.stall_minutes)
        with scoring_job.workers() as ask, progress("reward", total) as update:
            store.revise(columns, is_due, rewarded, valuable="reward")
    if too_long:
        warn(f"{too_long:,} responses are past the reward model's {encoder.max_tokens:,} tokens, and get no reward.")


def _text(row: Outcome) -> tuple[str, str]:
    if row["question"] is None and row["response"] is not None:
        raise UserError(
            f"a reward model needs each problem's text, and {row['task']} has none. Name its file in tasks=."
        )
    return statement_in(row["question"] or ""), row["response"] or ""


def _with_reward(row: Outcome, scores: list[float] | None, source: str, how: str, by_steps: bool) -> Outcome:
    reward = None if scores is None else aggregate(scores, how)
    return row | {"reward": reward, "reward_source": source, "step_rewards": scores if by_steps else None}
