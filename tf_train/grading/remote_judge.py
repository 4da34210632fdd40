"""A judge behind an OpenAI-compatible address."""

import math
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from tf_train.config.schema import Judge
from tf_train.errors import RunError, first_line
from tf_train.grading.judge import JudgeVerdict, Pair, question
from tf_train.prompting.responses import THOUGHT_CLOSES, after_thought
from tf_train.runtime import stop_request
from tf_train.terminal import say, warn

PAUSES = (1.0, 4.0)  # seconds before each further try of a request that failed
LONGEST_WAIT = 600.0  # seconds. A server that asks for more is not asked again
MOST_WAITS = 5  # in a row for a busy server, with no answer to any request between them
REPLY_TOKENS = (1024, 4096, 16_384)  # a reply that is cut off before its verdict is asked for again with the next
_AT_ONCE = 32
_TOO_LONG = re.compile(r"context[ _](?:length|window)|too long|maximum model length", re.IGNORECASE)
_TOO_MANY_TOKENS = re.compile(r"too (?:large|big|high)|at most|exceed|less than", re.IGNORECASE)
_REPLY = re.compile(r"\W*(yes|no)\b(?! (?:or|and|idea|way|answer)\b|/)", re.IGNORECASE)
_WHOLE_SENTENCE = re.compile(r"\W*(yes|no)[*_ ]*(?:[.\n]|$)", re.IGNORECASE)


class _NoVerdict(Exception):
    pass


class _Transient(_NoVerdict):
    """The same request may succeed later."""


class _CutOff(_NoVerdict):
    """The judge was still thinking."""


def ask_server(judge: Judge, pairs: Sequence[Pair]) -> Iterator[list[tuple[Pair, JudgeVerdict]]]:
    """Verdicts, a batch at a time. At the end, RunError if some pairs got none."""
    key, causes, left = os.environ.get(judge.key_variable, "").strip(), [], len(pairs)
    # The server closes first, which ends the threads' waits.
    with ThreadPoolExecutor(_AT_ONCE) as threads, closing(_Server(judge, key)) as server:
        for start in range(0, len(pairs), 4 * _AT_ONCE):
            batch, given = pairs[start : start + 4 * _AT_ONCE], []
            for pair, asked in [(pair, threads.submit(server.verdict, pair)) for pair in batch]:
                try:
                    given.append((pair, asked.result()))
                except _NoVerdict as error:
                    causes.append(str(error))
            left -= len(given)
            yield given
            stop_request.honour()
            if not given:
                break
    if left:
        cause = (causes[0].replace(key, "[the key]") if key else causes[0])[:200]
        raise RunError(f"the judge at {judge.url} gave no verdict on {left:,} answers ({cause}). Repeat the command.")


class _Backoff:
    """A rate limit is on all requests together, so every thread waits when one is told to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._until, self._waits, self._last_counted = 0.0, 0, 0.0
        self.given_up: str | None = None  # why nothing more is asked

    def wait(self, at_least: float = 0.0) -> None:
        until = time.monotonic() + at_least
        while not (self.given_up or stop_request.received.is_set()):
            if (left := max(until, self._until) - time.monotonic()) <= 0:
                return
            time.sleep(min(left, 0.1))
        raise _NoVerdict(self.given_up or "asked to stop")

    def answered(self) -> None:
        with self._lock:
            self._waits = 0

    def busy(self, sent: float, told: float | None, cause: str) -> None:
        with self._lock:
            is_new = sent >= self._last_counted  # and not one more of the requests that were under way together
            if is_new:
                self._waits, self._last_counted = self._waits + 1, time.monotonic()
            # Where the server does not say, the waits double until they have spanned a limit by the minute.
            seconds = PAUSES[0] * 2**self._waits if told is None else told
            if seconds > LONGEST_WAIT:
                self.given_up = f"it asks for a wait of {seconds:,.0f} s, past the limit of {LONGEST_WAIT:.0f}; {cause}"
            elif self._waits > MOST_WAITS:
                self.given_up = f"still busy after {MOST_WAITS} waits; {cause}"
            elif is_new and seconds >= 5:
                say(f"The judge is busy. Waiting {seconds:.0f} s.")
            self._until = max(self._until, time.monotonic() + seconds)


class _Server:
    """Shared by all threads, with what has been learned of the server's ways."""

    def __init__(self, judge: Judge, key: str) -> None:
        self._address = str(judge.url).rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._client = httpx.Client(headers={"Authorization": f"Bearer {key}"} if key else {})
        self._model, self._backoff = str(judge.model), _Backoff()
        self._length_key, self._greedy, self._adapting = "max_tokens", True, threading.Lock()
        self._first_request, self._tried = threading.Lock(), False

    def close(self) -> None:
        self._backoff.given_up = "interrupted"
        self._client.close()

    def verdict(self, pair: Pair) -> JudgeVerdict:
        pauses, lengths = list(PAUSES), list(REPLY_TOKENS)
        while True:
            try:
                return self._ask(pair, lengths[0])
            except _CutOff:
                if len(lengths) == 1:
                    raise
                del lengths[0]
            except _Transient:
                if not pauses:
                    raise
                self._backoff.wait(pauses.pop(0))

    def _ask(self, pair: Pair, tokens: int) -> JudgeVerdict:
        reply = self._post(pair, tokens)
        if reply.is_success:
            return _read(reply, tokens)
        # None is stored for good, so it is only for an answer that does not fit beside the shortest reply.
        if reply.status_code in (400, 413) and _TOO_LONG.search(reply.text) and tokens == REPLY_TOKENS[0]:
            return None
        raise (_Transient if _is_transient(reply) else _NoVerdict)(_described(reply))

    def _post(self, pair: Pair, tokens: int) -> httpx.Response:
        """The first request goes alone, so that the others are in a form that the server takes."""
        with self._first_request:
            if not self._tried:
                self._tried = True
                return self._send(pair, tokens)
        return self._send(pair, tokens)

    def _send(self, pair: Pair, tokens: int) -> httpx.Response:
        """Again and again, while the server is busy or refuses an option that can be left out."""
        while True:
            self._backoff.wait()
            request = {"model": self._model, "messages": [{"role": "user", "content": question(pair)}]}
            options = {self._length_key: tokens} | ({"temperature": 0} if self._greedy else {})
            sent, seconds = time.monotonic(), 120 if tokens == REPLY_TOKENS[0] else 900
            try:
                reply = self._client.post(self._address, json=request | options, timeout=seconds)
            except httpx.HTTPError as error:
                raise _Transient(f"{type(error).__name__}: {first_line(error)}") from None
            if reply.is_success:
                self._backoff.answered()
                return reply
            if reply.status_code == 429 or (_is_transient(reply) and _retry_after(reply) is not None):
                self._backoff.busy(sent, _retry_after(reply), _described(reply))
            elif not self._adapt(options, reply):
                return reply

    def _adapt(self, options: dict[str, Any], refusal: httpx.Response) -> bool:
        """Whether it names an option that reasoning models refuse. If so, no later request has that."""
        text = refusal.text.lower()
        if refusal.status_code not in (400, 422) or _TOO_LONG.search(text):
            return False
        names_length = "max_tokens" in text or "max_completion_tokens" in text
        if "max_tokens" in options and names_length and not _TOO_MANY_TOKENS.search(text):
            self._length_key = "max_completion_tokens"
            return True
        if "temperature" in options and "temperature" in text:
            with self._adapting:
                if self._greedy:
                    warn("the judge refuses temperature 0, so its verdicts are drawn at its own temperature.")
                self._greedy = False
            return True
        return False


def _is_transient(reply: httpx.Response) -> bool:
    return reply.is_server_error or reply.status_code in (408, 409)


def _retry_after(reply: httpx.Response) -> float | None:
    """In seconds. A date is measured by the server's own clock, where the reply shows that."""
    value = reply.headers.get("Retry-After", "")
    try:
        seconds = float(value)
    except ValueError:
        if not (then := _http_date(value)):
            return None
        seconds = (then - (_http_date(reply.headers.get("Date", "")) or datetime.now(UTC))).total_seconds()
    return None if math.isnan(seconds) else max(seconds, 0.0)


def _http_date(text: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(text)
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _described(reply: httpx.Response) -> str:
    return f"HTTP {reply.status_code}: {reply.text}"


def _read(reply: httpx.Response, tokens: int) -> bool:
    try:
        choice = reply.json()["choices"][0]
        text, cut_off = choice["message"].get("content") or "", choice.get("finish_reason") == "length"
        said = after_thought(text)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _Transient(f"its reply is no chat completion: {reply.text}") from None
    # A thought that the server's template opened has no mark, and "No, wait" in it is no verdict.
    may_be_thought = cut_off and THOUGHT_CLOSES not in text
    if word := (_WHOLE_SENTENCE if may_be_thought else _REPLY).match(said or ""):
        return word[1].lower() == "yes"
    if cut_off or said is None:
        raise _CutOff(f"it gave no verdict in {tokens:,} tokens")
    if not said.strip():
        raise _Transient("its reply is empty")
    raise _NoVerdict(f"it said neither yes nor no: {text}")
