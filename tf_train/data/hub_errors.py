"""Wait for a busy hub, and say why a request failed. The hub's client retries downloads, but few other requests."""

import time
from collections.abc import Callable
from importlib import import_module
from itertools import count
from typing import Any, TypeVar

from tf_train.errors import UserError, first_line
from tf_train.runtime import stop_request
from tf_train.terminal import say

Answer = TypeVar("Answer")

_TRIES = 5
_MOST_SECONDS = 330  # the hub counts requests in windows of five minutes
_ANNOUNCED_SECONDS = 10


class HubUnavailable(UserError):
    """The hub did not answer, or no longer has what was asked for."""


def no_network() -> tuple[type[Exception], ...]:
    from huggingface_hub import __version__
    from huggingface_hub.errors import OfflineModeIsEnabled

    return OfflineModeIsEnabled, import_module("httpx" if __version__.startswith("1.") else "httpx2").TransportError


def ask_hub(name: str, request: Callable[[], Answer]) -> Answer:
    """About the model `name`."""
    try:
        return waiting_if_busy(name, request)
    except (UserError, stop_request.Stopped):
        raise
    except Exception as error:  # the hub client raises its own errors, httpx's and the system's
        raise HubUnavailable(
            f"{name} is not a folder, and cannot be fetched from the hub: {first_line(error).rstrip('.')}. "
            "Check the name and the network, log in if the model is gated, or start a folder's name with ./ instead."
        ) from None


def waiting_if_busy(name: str, request: Callable[[], Answer]) -> Answer:
    deadline = time.monotonic() + _MOST_SECONDS
    for attempt in count(1):
        try:
            return request()
        except Exception as error:
            if (reply := _busy_reply(error)) is None:
                raise
        seconds = _asked_wait(reply) or 2 ** (attempt - 1)
        if attempt == _TRIES or time.monotonic() + seconds > deadline:
            break
        if seconds >= _ANNOUNCED_SECONDS:
            say(f"The hub is busy (HTTP {reply.status_code}). Asking for {name} again in {seconds} s.")
        for _ in range(seconds):
            stop_request.honour()
            time.sleep(1)
    later = f"in {_asked_wait(reply):,} s" if _asked_wait(reply) else "later"
    if reply.status_code == 429:
        cause, way_out = "has had too many requests from here", f"{later}, or log in for a higher limit: hf auth login"
    else:
        cause, way_out = "is failing", later
    raise HubUnavailable(
        f"{name} cannot be fetched now: the hub {cause} (HTTP {reply.status_code}). Repeat the command {way_out}."
    )


def _busy_reply(error: BaseException | None) -> Any:
    """Where a download fails, the client blames its cache and datasets blames the name. The reply lies behind."""
    while error:
        reply = getattr(error, "response", None)
        if reply is not None and (reply.status_code == 429 or reply.status_code >= 500):
            return reply
        error = error.__cause__ or error.__context__
    return None


def _asked_wait(reply: Any) -> int | None:
    from huggingface_hub.utils import parse_ratelimit_headers

    if (seconds := reply.headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    limit = parse_ratelimit_headers(reply.headers)
    return limit.reset_in_seconds + 1 if limit and not limit.remaining else None
