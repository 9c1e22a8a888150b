"""Descriptions of requests and replies that do no I/O, which both clients share."""

from __future__ import annotations

import itertools
import json
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .errors import Error, TransportError, refusal

T = TypeVar("T")
#: Bytes to send, whole or in pieces. Only `AsyncClient` accepts an asynchronous iterable.
Contents = bytes | Iterable[bytes] | AsyncIterable[bytes]


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    body: Contents | None = None
    #: Seconds to wait beyond the client's own timeout. None means no limit.
    wait: float | None = 0
    #: Whether the reply must be read while the body is still being sent.
    is_duplex: bool = False


@dataclass(frozen=True)
class Call(Generic[T]):
    """Requests to send in order. `read` turns the last one's reply into the result."""

    requests: list[Request]
    read: Callable[[bytes], T]
    #: Makes the same call through `Client.request`, so that a subclass which wraps that method sees it.
    #: None unless the call is plain JSON with the default timeout.
    through: Callable[[Callable[[str, str, Mapping[str, object] | None], Any]], T] | None = None
    #: Takes the reply's pieces in place of `read`, if it may be too large for memory.
    sink: Callable[[bytes], object] | None = None


@dataclass(frozen=True)
class Stream(Generic[T]):
    """A request whose reply is streamed. `read` turns each piece of the reply into any number of items."""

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


def unreachable(socket: str, cause: OSError) -> TransportError:
    remedy = (
        "join the socket's group"
        if isinstance(cause, PermissionError)
        else "start `torpor serve`, or name its socket in TORPOR_SOCKET"
    )
    return TransportError(f"cannot reach the daemon at {socket}: {cause}; {remedy}")


def timed_out(socket: str) -> TransportError:
    return TransportError(f"timed out waiting for the daemon at {socket}")


def lost(socket: str, cause: Exception) -> TransportError:
    return TransportError(f"lost the daemon at {socket}: {cause}")


def _stranger(text: bytes) -> TransportError:
    return TransportError(f"the socket did not reply as torpor does: {text[:80]!r}")
