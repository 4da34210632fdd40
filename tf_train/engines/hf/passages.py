"""The likelihood and the rank of each token of a long text. Logits are made a block of tokens at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from tf_train.engines.hf.batching import Work, in_batches, right_padded
from tf_train.engines.hf.prefix_tree import TOKENS_A_PASS, PrefixTree, SharedStart, new_tokens
from tf_train.prompting.requests import Passage, PassageScore, shared_prefix_length

_LOGITS_AT_ONCE = {"cpu": 256, "cuda": 1024}
_REDUCED_AT_ONCE = {"cpu": 8, "cuda": 1024}  # on a CPU, so few stay in its cache through all the passes


def score(model: Any, passages: Sequence[Passage], start: SharedStart | None) -> Work[list[PassageScore]]:
    """Short passages share their start, such as a system prompt. Long ones go through the model's own attention.

    So do all of a model that cannot be packed, which has no `start`.
    """
    budget, longest = TOKENS_A_PASS[model.device.type], max(len(each.read) for each in passages)
    numbers, contexts = range(len(passages)), sorted(each.context for each in passages)
    shared = shared_prefix_length(contexts[0], contexts[-1]) if passages[1:] else 0
    if start and longest - shared <= 2 * budget:
        return in_batches(
            passages,
            lambda ordered: new_tokens([each.read for each in ordered]),
            sorted(numbers, key=lambda n: passages[n].read),
            budget,
            lambda batch: _score_batch(model, batch, partial(_run_as_tree, start)),
        )
    return in_batches(
        passages,
        lambda ordered: [len(each.read) for each in ordered],
        sorted(numbers, key=lambda n: -len(passages[n].read)),
        budget,
        lambda batch: _score_batch(model, batch, _run_padded),
    )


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

    @contextmanager
    def _changing_its_input(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        hook = self._layer.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]),))
        try:
            yield
        finally:
            hook.remove()


def _run_as_tree(start: SharedStart, model: Any, output: _OutputLayer, batch: list[Passage]) -> torch.Tensor:
    """The hidden state before each token that is scored."""
    tree = PrefixTree(each.read for each in batch)
    wanted = [node for each in batch for node in tree.paths[each.read][-len(each.tokens) :]]
    return output.hidden_states(lambda: tree.run(model, wanted, start))[0]


def _run_padded(model: Any, output: _OutputLayer, batch: list[Passage]) -> torch.Tensor:
    padded = right_padded([each.read for each in batch], model.device)
    states = output.hidden_states(lambda: model(input_ids=padded, use_cache=False).logits)
    return torch.cat([row[len(each.context) - 1 : len(each.read)] for row, each in zip(states, batch, strict=True)])


@torch.inference_mode()
def _score_batch(
    model: Any, batch: list[Passage], run: Callable[[Any, _OutputLayer, list[Passage]], torch.Tensor]
) -> Work[list[PassageScore]]:
    yield
    output, device = _OutputLayer(model), model.device.type
    states = run(model, output, batch)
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
