"""A judge behind an OpenAI-compatible address."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from tf_train.config.schema import Judge
from tf_train.errors import RunError, first_line
from tf_train.grading.judge import Pair, Verdict, question
from tf_train.grading.rules.extraction import after_thought

PAUSES = (1.0, 4.0)  # seconds before each further try
_AT_ONCE = 32
_BUSY = (408, 409, 429)
_TOO_LONG = re.compile(r"context[ _](?:length|window)|too long|maximum model length", re.IGNORECASE)
_REPLY = re.compile(r"\W*(yes|no)\b(?! (?:or|and|idea|way|answer)\b|/)", re.IGNORECASE)


class _NoVerdict(Exception):
    pass


def ask_server(judge: Judge, pairs: Sequence[Pair]) -> Iterator[list[tuple[Pair, Verdict]]]:
    """Verdicts, a batch at a time. At the end, RunError if some pairs got none."""
    key, address = os.environ.get(judge.key_variable, "").strip(), str(judge.url).rstrip("/")
    address = address.removesuffix("/chat/completions") + "/chat/completions"
    headers, causes, left = {"Authorization": f"Bearer {key}"} if key else {}, [], len(pairs)
    with httpx.Client(headers=headers, timeout=120) as client, ThreadPoolExecutor(_AT_ONCE) as threads:
        for start in range(0, len(pairs), 4 * _AT_ONCE):
            batch, given = pairs[start : start + 4 * _AT_ONCE], []
            for pair, asked in [(p, threads.submit(_ask, client, address, str(judge.model), p)) for p in batch]:
                try:
                    given.append((pair, asked.result()))
                except _NoVerdict as error:
                    causes.append(str(error))
            left -= len(given)
            yield given
            if not given:
                break
    if left:
        cause = (causes[0].replace(key, "[the key]") if key else causes[0])[:200]
        raise RunError(f"the judge at {judge.url} gave no verdict on {left:,} answers ({cause}). Repeat the command.")


def _ask(client: httpx.Client, address: str, model: str, pair: Pair) -> Verdict:
    request = {"model": model, "messages": [{"role": "user", "content": question(pair)}], "temperature": 0}
    for pause in (*PAUSES, None):
        try:
            reply = client.post(address, json=request | {"max_tokens": 1024})
        except httpx.HTTPError as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
        else:
            if reply.is_success:
                return _read(reply)
            if reply.status_code in (400, 413) and _TOO_LONG.search(reply.text):
                return None
            cause = f"HTTP {reply.status_code}: {reply.text}"
            if not (reply.is_server_error or reply.status_code in _BUSY):
                break
        time.sleep(pause or 0)
    raise _NoVerdict(cause)


def _read(reply: httpx.Response) -> bool:
    try:
        text = reply.json()["choices"][0]["message"]["content"]
        word = _REPLY.match(after_thought(text) or "")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _NoVerdict(f"its reply is no chat completion: {reply.text}") from None
    if not word:
        raise _NoVerdict(f"it said neither yes nor no: {text}")
    return word[1].lower() == "yes"
