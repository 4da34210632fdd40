"""The likelihood and the rank of each token of a long text. Logits are made a block of tokens at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from tf_train.engines.hf.batching import Work, longest_first, right_padded
from tf_train.engines.hf.prefix_tree import TOKENS_PER_PASS, CachedPrefix, PrefixTree, in_tree_order
from tf_train.prompting.requests import Passage, PassageScore, shared_prefix_length

_LOGITS_AT_ONCE = {"cpu": 256, "cuda": 1024}
_REDUCED_AT_ONCE = {"cpu": 8, "cuda": 1024}  # on a CPU, so few stay in its cache through all the passes


def score(model: Any, passages: Sequence[Passage], start: CachedPrefix | None) -> Work[list[PassageScore]]:
    """Short passages share their start, such as a system prompt. Long ones go through the model's own attention.

    So do all passages if `start` is None, as it is for a model that cannot be packed.
    """
    budget, longest = TOKENS_PER_PASS[model.device.type], max(len(each.read) for each in passages)
    contexts = sorted(each.context for each in passages)
    shared = shared_prefix_length(contexts[0], contexts[-1]) if passages[1:] else 0
    if start and longest - shared <= 2 * budget:
        return in_tree_order(passages, budget, partial(_score_batch, model, start))
    return longest_first(passages, lambda each: len(each.read), budget, partial(_score_batch, model, None))


class _OutputLayer:
    """Takes the hidden states that a pass would turn into logits, and turns them into logits later, in blocks."""

    def __init__(self, model: Any) -> None:
        self._model, self._layer = model, model.get_output_embeddings()
        self._is_last_step = False

    def hidden_states(self, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        taken: list[torch.Tensor] = []

        def take(states: torch.Tensor) -> torch.Tensor:
            taken.append(states)
            return states[:1, :1]

        with self._changing_its_input(take):
            logits = run()
        # Gemma caps its logits after this layer, and Granite and Cohere scale them.
        self._is_last_step = torch.equal(logits.flatten(), self._layer(taken[0][:1, :1]).flatten().to(logits))
        return taken[0]

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        if self._is_last_step:
            return self._layer(states[None])[0]
        with self._changing_its_input(lambda _: states[None]):
            any_token = torch.zeros((1, 1), dtype=torch.long, device=self._model.device)
            return self._model(input_ids=any_token, use_cache=False).logits[0]

    def _changing_its_input(self, change: Callable[[torch.Tensor], torch.Tensor]) -> RemovableHandle:
        return self._layer.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]),))


def _hidden_states(model: Any, start: CachedPrefix | None, output: _OutputLayer, batch: list[Passage]) -> torch.Tensor:
    """The one before each token that is scored."""
    if start:
        tree = PrefixTree(each.read for each in batch)
        return output.hidden_states(lambda: tree.run(model, tree.predicting(batch), start))[0]
    padded = right_padded([each.read for each in batch], model.device)
    states = output.hidden_states(lambda: model(input_ids=padded, use_cache=False).logits)
    return torch.cat([row[len(each.context) - 1 : len(each.read)] for row, each in zip(states, batch, strict=True)])


@torch.inference_mode()
def _score_batch(model: Any, start: CachedPrefix | None, batch: list[Passage]) -> Work[list[PassageScore]]:
    yield
    output, device = _OutputLayer(model), model.device.type
    states = _hidden_states(model, start, output, batch)
    tokens = torch.tensor([token for each in batch for token in each.tokens])
    log_probs, ranks = [], []
    for block, own in zip(states.split(_LOGITS_AT_ONCE[device]), tokens.split(_LOGITS_AT_ONCE[device]), strict=True):
        yield
        logits, size = output.logits(block), _REDUCED_AT_ONCE[device]
        for rows, wanted in zip(logits.split(size), own.to(logits.device).split(size), strict=True):
            chosen = rows.gather(1, wanted[:, None])
            log_probs.append(chosen[:, 0].float() - rows.float().logsumexp(-1))
            ranks.append((rows >= chosen).sum(-1, dtype=torch.int32))  # ties count against it, as in vLLM
    sizes = [len(each.tokens) for each in batch]
    by_passage = zip(torch.cat(log_probs).cpu().split(sizes), torch.cat(ranks).cpu().split(sizes), strict=True)
    return [PassageScore.of(own.tolist(), ranked.tolist()) for own, ranked in by_passage]
