"""A rollout's reward, given to the same text that evaluation would store and grade."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tf_train.grading.grader import grade
from tf_train.grading.user_function import UserFunction
from tf_train.prompting.responses import ResponseFormat
from tf_train.training.algorithms import LENGTH_PENALTY
from tf_train.training.plan import TrainingPlan

_OUR_PARTS = ("total", "length_penalty")


@dataclass(frozen=True)
class RolloutReward:
    tokenizer: Any
    stop_tokens: Collection[int]
    function: UserFunction | None = None  # instead of the rules

    async def parts(self, row: Mapping[str, Any], generated: Sequence[int]) -> dict[str, float]:
        """The `score`, and any other numbers that a user's function gives. `row` is one of `GrpoDataset`'s."""
        prompt, reference = row["raw_prompt"], row["reward_model"]["ground_truth"]
        form = msgspec.convert(prompt["response_format"], ResponseFormat)
        response = form.read(self.tokenizer, generated, self.stop_tokens)
        asked = self.tokenizer.decode(list(prompt["tokens"]), skip_special_tokens=True)
        if self.function:
            columns = msgspec.json.decode(row["reward_model"]["columns"] or "{}")
            return await self.function.reward(response, reference, asked, **columns)
        return {"score": float((await asyncio.to_thread(grade, response, reference, asked)).correct)}


def with_length_penalty(parts: dict[str, float], tokens: int, plan: TrainingPlan) -> dict[str, float]:
    """Adds the `total` that is trained on. The penalty grows evenly over the last tokens that a response may have."""
    keys, parts = plan.verl_keys, {f"own_{n}" if n in _OUR_PARTS else n: value for n, value in parts.items()}
    if not keys[f"{LENGTH_PENALTY}.enable"]:
        return parts | {"total": parts["score"]}
    buffer = keys[f"{LENGTH_PENALTY}.len"]
    penalty = -keys[f"{LENGTH_PENALTY}.penalty_factor"] * max(0, tokens - (plan.max_tokens - buffer)) / buffer
    return parts | {"length_penalty": penalty, "total": parts["score"] + penalty}
