"""A reward model behind the engines' interface. A request is its input, and the reply is a score for each step."""

from collections import deque
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, Qwen2Model, Qwen2PreTrainedModel

from tf_train.engines.hf.batching import Work, longest_first, right_padded
from tf_train.engines.hf.loading import load_model
from tf_train.engines.interface import EngineJob, EngineSpec
from tf_train.grading.rewards import is_qwen_reward_model
from tf_train.prompting.requests import RewardInput

_TOKENS = {"cpu": 2048, "cuda": 32_768}


class Qwen2WithScoreHead(Qwen2PreTrainedModel):
    """Qwen's reward models name code of their own, which we never run. This is the network that they hold."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width, labels = config.hidden_size, 2 if "Process" in config.architectures[0] else 1
        self.model = Qwen2Model(config)
        self.score = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, labels))
        self.post_init()

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.score(self.model(input_ids, use_cache=False).last_hidden_state)


class RewardEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._queue: deque[tuple[int, Work[list[list[float]]]]] = deque()  # each job's key, and its work
        self._model: Any = None

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def has_room(self) -> bool:
        return not self._queue

    def submit(self, job: EngineJob) -> None:
        if self._model is None:
            spec = self._spec
            kind = Qwen2WithScoreHead if is_qwen_reward_model(spec.base) else AutoModelForSequenceClassification
            self._model = load_model(spec.base, spec.dtype, spec.gpus, kind=kind)
        # Without a padding token, a classifier cannot find the end of a row.
        alone = not isinstance(self._model, Qwen2WithScoreHead) and self._model.config.pad_token_id is None
        budget = 0 if alone else _TOKENS[self._model.device.type]
        self._queue.append((job.key, longest_first(job.requests, lambda each: len(each.tokens), budget, self._score)))

    def step(self) -> dict[int, list[Any]]:
        key, work = self._queue[0]
        try:
            next(work)
        except StopIteration as finished:
            self._queue.popleft()
            return {key: finished.value}
        return {}

    @torch.inference_mode()
    def _score(self, batch: list[RewardInput]) -> Work[list[list[float]]]:
        yield
        model, device = self._model, self._model.device
        tokens = right_padded([each.tokens for each in batch], device, model.config.pad_token_id or 0)
        if isinstance(model, Qwen2WithScoreHead):
            rows = zip(model(tokens), batch, strict=True)
            return [_as_scores(row[each.marks or [len(each.tokens) - 1]]) for row, each in rows]
        inputs = {"attention_mask": right_padded([[1] * len(each.tokens) for each in batch], device)}
        if batch[0].segments:
            inputs["token_type_ids"] = right_padded([each.segments for each in batch], device)
        return [[score] for score in _as_scores(model(input_ids=tokens, **inputs).logits)]


def _as_scores(logits: torch.Tensor) -> list[float]:
    """One output is the score itself. Of two, it is the probability of class 1."""
    return (logits.float().softmax(-1) if logits.shape[-1] > 1 else logits.float())[:, -1].tolist()
