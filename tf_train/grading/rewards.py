"""How a response is put to a reward model, and how its scores become one reward."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from tf_train.data.json_file import read_json
from tf_train.errors import UserError
from tf_train.grading.rules.extraction import has_box
from tf_train.prompting.renderer import Renderer
from tf_train.prompting.requests import RewardInput
from tf_train.prompting.responses import after_thought

OWN_LOG_PROB = "log_prob"
_STEP_TAG = "<extra_0>"
# What Qwen's reward models were trained under, from their model cards.
_QWEN_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."


class RewardEncoder:
    def __init__(self, folder: Path, name: str, max_tokens: int | None) -> None:
        config = read_json(folder / "config.json")
        architecture, self._qwen = str((config.get("architectures") or [""])[0]), is_qwen_reward_model(folder)
        if not self._qwen and not architecture.endswith("ForSequenceClassification"):
            raise UserError(f"reward.model={name} is a {architecture}, and no sequence classifier or PRM of Qwen's.")
        if len(config.get("id2label") or ()) > 2:
            raise UserError(f"reward.model={name} has {len(config['id2label'])} classes. A reward needs one or two.")
        self.by_steps, self._renderer = "Process" in architecture, Renderer(folder)
        stated = self._renderer.tokenizer.model_max_length if not self._renderer.tokenizer.chat_template else 1 << 30
        self.max_tokens = max_tokens or min(self._renderer.context_length, stated)
        self._tag = self._renderer.encode_more(_STEP_TAG)
        if self.by_steps and len(self._tag) != 1:
            raise UserError(f"reward.model={name}: its tokenizer lacks the step tag {_STEP_TAG}.")

    def is_worthless(self, response: str) -> bool:
        """As in Li et al. 2025, a PRM gives 0 to a response with no boxed answer."""
        return self.by_steps and not has_box(after_thought(response) or "")

    def reward_input(self, problem: str, response: str) -> RewardInput | None:
        """None if it is too long. A reasoning model's thought is left out, where it ends."""
        renderer, said = self._renderer, after_thought(response)
        problem, said = map(renderer.escape_special_tokens, (problem, response if said is None else said))
        if self.by_steps:
            steps = re.split(r"\n\s*\n", said.replace(_STEP_TAG, "< extra_0>"))
            said = "".join(step.strip() + _STEP_TAG for step in steps if step.strip())
        if renderer.tokenizer.chat_template:
            turns = [("user", problem), ("assistant", said)]
            if self._qwen:
                turns.insert(0, ("system", _QWEN_SYSTEM))
            text = renderer.chat_text([{"role": role, "content": each} for role, each in turns], open_turn=False)
            tokens = renderer.encode(text) if self._qwen else renderer.encode_more(text)
            reward_input = self._with_step_marks(tokens) if self.by_steps else RewardInput(tokens)
        elif self.by_steps:
            reward_input = self._with_step_marks(renderer.encode(f"{problem}\n\n{said}"))
        else:
            pair = renderer.tokenizer(problem, said, verbose=False)
            reward_input = RewardInput(pair["input_ids"], segments=pair.get("token_type_ids", []))
        return reward_input if len(reward_input.tokens) <= self.max_tokens else None

    def _with_step_marks(self, tokens: list[int]) -> RewardInput:
        return RewardInput(tokens, [n for n, token in enumerate(tokens) if [token] == self._tag])


def aggregate(scores: Sequence[float], how: str) -> float:
    if not scores:
        return 0.0
    return fmean(scores) if how == "mean" else scores[-1]


def is_qwen_reward_model(folder: Path) -> bool:
    architectures = read_json(folder / "config.json").get("architectures") or [""]
    return architectures[0] in ("Qwen2ForProcessRewardModel", "Qwen2ForRewardModel")
