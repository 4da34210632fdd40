"""A rollout's reward, given to the same text that evaluation would store and grade."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tf_train.grading.grader import grade
from tf_train.grading.user_function import UserFunction
from tf_train.prompting.responses import ResponseFormat


@dataclass(frozen=True)
class RolloutReward:
    tokenizer: Any
    stop_tokens: Collection[int]
    function: UserFunction | None = None  # instead of the rules

    async def score(self, row: Mapping[str, Any], generated: Sequence[int]) -> float:
        """`row` is one of `GrpoDataset`'s."""
        prompt, reference = row["raw_prompt"], row["reward_model"]["ground_truth"]
        form = msgspec.convert(prompt["response_format"], ResponseFormat)
        response = form.read(self.tokenizer, generated, self.stop_tokens)
        asked = self.tokenizer.decode(list(prompt["tokens"]), skip_special_tokens=True)
        if self.function:
            return await self.function.score(response, reference, asked)
        return float((await asyncio.to_thread(grade, response, reference, asked)).correct)
