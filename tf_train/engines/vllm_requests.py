"""A job as requests to vLLM, and vLLM's outputs as the job's replies. Importing this does not import vLLM."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from typing import Any

from tf_train.prompting.requests import Continuation, Decoding, Generation, Passage, PassageScore, Prompt

MOST_LAST_TOKENS = 128  # that one request may ask about: vLLM's MAX_LOGPROB_TOKEN_IDS
_ROOT = -1

Replies = dict[int, Any]  # by the request's place in its job


@dataclass(frozen=True)
class VllmRequest:
    tokens: list[int]
    settings: dict[str, Any]  # of SamplingParams
    read: Callable[[Any], Sequence["VllmRequest"]]  # takes vLLM's output, and returns what remains to be asked


def generation_requests(
    prompts: Sequence[Prompt], decoding: Decoding, tokenizer: Any, replies: Replies
) -> list[VllmRequest]:
    def read(number: int, output: Any) -> list[VllmRequest]:
        (response,) = output.outputs
        tokens, flat, count = list(response.token_ids), response.logprobs, prompts[number].likeliest
        # At each place the generated token comes first, and then the likeliest ones, of which it may be one.
        if [flat.token_ids[start] for start in flat.start_indices] != tokens:
            raise RuntimeError("vLLM's log-probabilities are not those of the tokens that it generated")
        log_probs, ends = [flat.logprobs[start] for start in flat.start_indices], flat.end_indices if count else ()
        likeliest = (zip(flat.token_ids[e - count : e], flat.logprobs[e - count : e], strict=True) for e in ends)
        written = Generation.of(tokens, log_probs, response.finish_reason == "length", tokenizer, decoding)
        replies[number] = replace(written, likeliest=tuple(map(dict, likeliest)))
        return []

    def settings(prompt: Prompt) -> dict[str, Any]:
        return {
            "max_tokens": decoding.max_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p or 1e-9,
            "top_k": decoding.top_k,
            "seed": prompt.seed,
            "ignore_eos": True,
            "stop_token_ids": list(decoding.stop_tokens),
            "stop": list(decoding.stop_texts),
            "detokenize": bool(decoding.stop_texts),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logprobs": prompt.likeliest,
        }

    # One request a sample: with n > 1, vLLM would take seed + i, which neighbouring seeds share.
    return [VllmRequest(list(each.tokens), settings(each), partial(read, n)) for n, each in enumerate(prompts)]


def scoring_requests(
    continuations: Sequence[Continuation], block_size: int | None, replies: Replies
) -> list[VllmRequest]:
    """`block_size` is that of vLLM's prefix cache, if it has one. It affects only the speed."""
    by_context: dict[tuple[int, ...], dict[int, Continuation]] = {}
    for number, each in enumerate(continuations):
        by_context.setdefault(tuple(each.context), {})[number] = each
    trees = (_ContinuationTree(context, group, replies) for context, group in by_context.items())
    return [request for tree in trees for request in tree.first_requests(block_size)]


class _ContinuationTree:
    """The continuations of one context, such as a question's choices. A node is a token that needs a score.

    A request reads the context and a branch, and scores the branch and some tokens that may follow it. vLLM takes
    what it can from its prefix cache, in whole blocks, and gives no scores for those tokens. Mostly they are context,
    or were scored by the request that cached them. Any others are asked for in a second round, which only a vLLM
    without `prompt_logprob_start` needs.
    """

    def __init__(self, context: Sequence[int], continuations: Mapping[int, Continuation], replies: Replies) -> None:
        self._context, self._replies = context, replies
        self._needs_ranks = isinstance(next(iter(continuations.values())), Passage)
        self._paths: dict[int, list[int]] = {}
        nodes: dict[tuple[int, int], int] = {}
        for number, each in continuations.items():
            node = _ROOT
            self._paths[number] = [node := nodes.setdefault((node, token), len(nodes)) for token in each.tokens]
        self._parents = [parent for parent, _ in nodes]
        self._tokens = [token for _, token in nodes]
        self._scores: dict[int, Any] = {}
        self._unanswered = 0
        self._is_second_round = False

    def first_requests(self, block_size: int | None) -> list[VllmRequest]:
        wanted = self._ends(range(len(self._tokens)))
        if block_size:
            # Where branches part at the end of a block, the first would cache the place that predicts them all.
            children, first = Counter(self._parents), -len(self._context) % block_size
            after_blocks = (node for path in self._paths.values() for node in path[first::block_size])
            wanted |= {node for node in after_blocks if children[self._parents[node]] > 1}
        return self._requests(wanted)

    def _ends(self, nodes: Collection[int]) -> set[int]:
        return set(nodes) - {self._parents[node] for node in nodes}

    def _requests(self, wanted: set[int]) -> list[VllmRequest]:
        """Tokens that follow the same branch, such as letters, need one request between them."""
        siblings: dict[int, list[int]] = {}
        for node in sorted(wanted):
            siblings.setdefault(self._parents[node], []).append(node)
        size, asked = 1 if self._needs_ranks else MOST_LAST_TOKENS, set(self._scores)
        requests = [
            self._request(self._branch_to(parent), nodes[start : start + size], asked)
            for parent, nodes in sorted(siblings.items())  # so a branch is cached before those that extend it
            for start in range(0, len(nodes), size)
        ]
        self._unanswered = len(requests)
        return requests

    def _branch_to(self, node: int) -> list[int]:
        branch = []
        while node != _ROOT:
            branch.append(node)
            node = self._parents[node]
        return branch[::-1]

    def _request(self, branch: list[int], last_nodes: list[int], asked: set[int]) -> VllmRequest:
        """Scores the branch from its first node that is not in `asked`, and adds to that."""
        scored = list(dropwhile(asked.__contains__, branch))
        asked.update(scored, last_nodes)
        tokens = [*self._context, *(self._tokens[node] for node in branch)]
        last_tokens = [self._tokens[node] for node in last_nodes]
        settings: dict[str, Any] = {"max_tokens": 1, "temperature": 0.0, "detokenize": False}
        if scored:
            settings |= {
                "prompt_logprobs": 0,
                "prompt_logprob_start": len(tokens) - len(scored) - 1,
                "skip_reading_prefix_cache": self._is_second_round,
            }
        if self._needs_ranks:
            # Only a generated token gets its rank, which vLLM takes before it removes the other choices.
            settings |= {"allowed_token_ids": last_tokens, "logprobs": 0}
        else:
            settings |= {"logprob_token_ids": last_tokens}
        return VllmRequest(tokens, settings, partial(self._read, scored, last_nodes))

    def _read(self, scored: list[int], last_nodes: list[int], output: Any) -> list[VllmRequest]:
        # A token is scored by the one before it, so the first token after the cached ones has no score either.
        computed = scored[max(0, output.num_cached_tokens + 1 + len(scored) - len(output.prompt_token_ids)) :]
        # From the end: for cached tokens, one of vLLM's model runners has no rows, and the other uninitialised ones.
        for row, node in enumerate(computed, start=-len(computed)):
            self._scores.setdefault(node, output.prompt_logprobs[row][self._tokens[node]])
        following = output.outputs[0].logprobs[0]
        for node in last_nodes:
            self._scores.setdefault(node, following[self._tokens[node]])
        self._unanswered -= 1
        return [] if self._unanswered else self._end_round()

    def _end_round(self) -> list[VllmRequest]:
        if unscored := [node for node in range(len(self._tokens)) if node not in self._scores]:
            if self._is_second_round:
                raise RuntimeError("vLLM read its prefix cache for a request that forbade it")
            self._is_second_round = True
            return self._requests(self._ends(unscored))
        for number, path in self._paths.items():
            log_probs = [self._scores[node].logprob for node in path]
            if self._needs_ranks:
                self._replies[number] = PassageScore.of(log_probs, [self._scores[node].rank for node in path])
            else:
                self._replies[number] = sum(log_probs)
        return []
