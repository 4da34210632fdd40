"""Prompts in the checkpoints' tokenizer, put to a base model that lacks some of its tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tf_train.checkpoints.weights import stamp
from tf_train.engines.interface import EngineJob, EngineSpec


def load_tokenizer(folder: Path) -> Any:
    return _load_unchanged(folder, stamp(folder.iterdir()))


@lru_cache(maxsize=2)  # an engine and its probe both need it, and a callback starts them at every save
def _load_unchanged(folder: Path, _stamp: str) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


class EngineTokenizer:
    def __init__(self, spec: EngineSpec) -> None:
        self.tokenizer = load_tokenizer(spec.tokenizer or spec.base)
        self._base = spec.base
        self._spellings: dict[int, list[int]] = {}
        if spec.tokenizer:
            own = load_tokenizer(spec.base)
            known = own.get_vocab()
            added = {number: text for text, number in self.tokenizer.get_vocab().items() if text not in known}
            self._spellings = {number: own.encode(text, add_special_tokens=False) for number, text in added.items()}

    def spell_out_added_tokens(self, job: EngineJob) -> EngineJob:
        """The base has no embedding for an added token, so it reads that token's text."""
        if not self._spellings or job.checkpoint.folder != self._base:
            return job
        if job.decoding:
            return replace(job, requests=[replace(each, tokens=self._spelled(each.tokens)) for each in job.requests])
        pairs = [type(each)(self._spelled(each.context), self._spelled(each.tokens)) for each in job.requests]
        return replace(job, requests=pairs)

    def _spelled(self, tokens: Sequence[int]) -> list[int]:
        return [piece for token in tokens for piece in self._spellings.get(token, [token])]
