"""What a model predicts on a few fixed texts, and how far two models' predictions are apart."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from tf_train.prompting.renderer import Renderer

_EXCHANGES = [
    ("What is 17 + 25?", "17 + 25 = 42, so the answer is 42."),
    ("My order has not arrived. What can I do?", "I am sorry to hear that. Please send the order number to the shop."),
    ("Write a Python function that doubles a number.", "def double(x):\n    return 2 * x"),
]
_PASSAGE = "The river rises in the hills north of the town, and reaches the sea after 120 kilometres."


def probe_tokens(renderer: Renderer, vocabulary: int) -> list[list[int]]:
    """Without tokens from `vocabulary` on, which the base model could not read."""
    texts = [_PASSAGE]
    for question, answer in _EXCHANGES:
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        has_template = renderer.tokenizer.chat_template
        texts.append(renderer.chat_text(turns, open_turn=False) if has_template else f"{question}\n{answer}")
    return [[each for each in renderer.encode(text) if each < vocabulary][: renderer.context_length] for text in texts]


@dataclass(frozen=True)
class Predictions:
    roots: torch.Tensor  # of each next token's probability, by position

    @classmethod
    def of(cls, model: Any, probes: list[list[int]]) -> "Predictions":
        with torch.no_grad():
            logits = [model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0] for tokens in probes]
        return cls(torch.cat([each.double().softmax(-1).sqrt().float() for each in logits]))

    @property
    def are_numbers(self) -> bool:
        return bool(self.roots.isfinite().all())

    def distance(self, other: "Predictions") -> float:
        """Hellinger's, from 0 to 1, as a root mean square. Unlike a KL, it doubles when a small update does."""
        width = max(self.roots.shape[1], other.roots.shape[1])
        ours, theirs = (pad(each.roots, (0, width - each.roots.shape[1])) for each in (self, other))
        return math.sqrt((ours - theirs).square().sum(1).mean().item() / 2)
