"""A reward model behind the engines' interface. A request is its input, and the reply is a score for each step."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, Qwen2Model, Qwen2PreTrainedModel

from tf_train.engines.hf.batching import Work, in_batches, right_padded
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


@dataclass
class _QueuedJob:
    key: int
    work: Work[list[list[float]]]


class RewardEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self._spec, self._queue = spec, deque[_QueuedJob]()
        self._model: Any = None

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def has_room(self) -> bool:
        return not self._queue

    def submit(self, job: EngineJob) -> None:
        self._model = self._model or _load(self._spec.base, self._spec.dtype, self._spec.gpus)
        requests, model = job.requests, self._model
        # Without a padding token, a classifier cannot find the end of a row.
        alone = not isinstance(model, Qwen2WithScoreHead) and model.config.pad_token_id is None
        order = sorted(range(len(requests)), key=lambda n: -len(requests[n].tokens))
        budget = 0 if alone else _TOKENS[model.device.type]
        work = in_batches(requests, lambda all_: [len(each.tokens) for each in all_], order, budget, self._score)
        self._queue.append(_QueuedJob(job.key, work))

    def step(self) -> dict[int, list[Any]]:
        try:
            next(self._queue[0].work)
        except StopIteration as finished:
            return {self._queue.popleft().key: finished.value}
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


def _load(folder: Path, dtype: str, gpus: int) -> Any:
    kind = Qwen2WithScoreHead if is_qwen_reward_model(folder) else AutoModelForSequenceClassification
    return load_model(folder, dtype, gpus, kind=kind)
