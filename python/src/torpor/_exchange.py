"""Requests and replies, apart from how they travel, so that both clients are made of the same."""

from __future__ import annotations

import inspect
import itertools
import json
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, Generic, TypeVar

from .errors import Error, TransportError, refusal

DEFAULT_SOCKET = "/run/torpor/torpor.sock"
#: Longer than the daemon's own default limits together, so that its clearer error comes first.
DEFAULT_TIMEOUT = 600.0

T = TypeVar("T")
_Method = TypeVar("_Method", bound=Callable[..., Any])
#: Pieces that come asynchronously are for the asynchronous client alone.
Contents = bytes | Iterable[bytes] | AsyncIterable[bytes]


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    body: Contents | None = None
    #: Seconds to wait beyond the client's own timeout. None is for ever.
    wait: float | None = 0
    #: Whether the reply must be read while the body is still being sent.
    is_duplex: bool = False


@dataclass(frozen=True)
class Call(Generic[T]):
    """`read` is given the last reply."""

    requests: list[Request]
    read: Callable[[bytes], T]
    #: The same call by way of a client's `request`, which a subclass may wrap, if it can be made so.
    through: Callable[[Callable[[str, str, Mapping[str, object] | None], Any]], T] | None = None


@dataclass(frozen=True)
class Stream(Generic[T]):
    """`read` is given each piece of the reply as it comes."""

    request: Request
    read: Callable[[bytes], Iterable[T]]


def encode(body: Mapping[str, object] | None) -> bytes | None:
    given = {name: value for name, value in (body or {}).items() if value is not None}
    return json.dumps(given, default=dict, ensure_ascii=False).encode() if given else None


async def in_turn(*parts: Contents) -> AsyncIterator[bytes]:
    for part in parts:
        if isinstance(part, AsyncIterable):
            async for piece in part:
                yield piece
        else:
            for piece in [part] if isinstance(part, bytes) else part:
                yield piece


def after(head: bytes, rest: Contents) -> Contents:
    if isinstance(rest, bytes):
        return head + rest
    return in_turn(head, rest) if isinstance(rest, AsyncIterable) else itertools.chain([head], rest)


def parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError as cause:
        raise _stranger(text) from cause


def by_line(read: Callable[[Any], T | None]) -> Callable[[bytes], Iterable[T]]:
    held = b""

    def feed(piece: bytes) -> Iterable[T]:
        nonlocal held
        *lines, held = (held + piece).split(b"\n")
        return (item for line in lines if (item := read(parse(line))) is not None)

    return feed


def failure(status: int, text: bytes) -> Error:
    try:
        error = parse(text)["error"]
        return refusal(status, error["code"], error["message"], error.get("errno"))
    except (LookupError, TypeError):
        return _stranger(text)


def unreachable(socket: str, cause: object, *, is_denied: bool) -> TransportError:
    remedy = (
        "join the socket's group"
        if is_denied
        else "start `torpor serve`, or name its socket in TORPOR_SOCKET"
    )
    return TransportError(f"cannot reach the daemon at {socket}: {cause}; {remedy}")


def described_as(method: _Method, call: Callable[..., object]) -> _Method:
    """Gives a method the name, the text and the parameters of the function that it wraps."""
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.Signature([own, *inspect.signature(call).parameters.values()])
    vars(update_wrapper(method, call))["__signature__"] = signature
    return method


def _stranger(text: bytes) -> TransportError:
    return TransportError(f"the socket did not reply as torpor does: {text[:80]!r}")
