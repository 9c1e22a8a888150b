"""Helpers that make the requests of the declarations."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from .. import _replies as replies
from .._exchange import Call, Contents, Request, T, after, encode, parse
from ..models import (
    Sandbox,
)

Body = Mapping[str, object]
Env = Mapping[str, str]
#: A sandbox, or its id.
Ref = str | Sandbox


def id_of(sandbox: Ref) -> str:
    return sandbox.id if isinstance(sandbox, Sandbox) else sandbox


def with_head(head: Body, rest: Contents | str) -> Contents:
    """Return a body that is a line of JSON and then `rest`."""
    return after((encode(head) or b"") + b"\n", rest.encode() if isinstance(rest, str) else rest)


def route_of(id: Ref, /, *rest: str, **query: str | int | None) -> str:
    if not id:
        raise ValueError("the sandbox's id is empty")
    return path_of("sandboxes", id_of(id), *rest, **query)


def path_of(*parts: str, **query: str | int | None) -> str:
    given = {
        name: os.fsencode(value) if isinstance(value, str) else json.dumps(value)
        for name, value in query.items()
        if value is not None
    }
    # Dots are escaped so that no HTTP library takes the name ".." for the parent path.
    path = "/v1/" + "/".join(quote(part, safe="").replace(".", "%2E") for part in parts)
    return f"{path}?{urlencode(given)}" if given else path


def beyond(timeout: float | None) -> float | None:
    return max(timeout, 0) if timeout else None


def json_call(
    read: Callable[[Any], T], method: str, path: str, body: Body | None = None, wait: float | None = 0
) -> Call[T]:
    through = (lambda request: read(request(method, path, body))) if wait == 0 else None
    return Call(
        [Request(method, path, encode(body), wait)], lambda text: read(parse(text) if text else None), through
    )


def one(model: type[T], method: str, path: str, body: Body | None = None, wait: float | None = 0) -> Call[T]:
    return json_call(replies.one(model), method, path, body, wait)


def many(model: type[T], method: str, path: str, body: Body | None = None) -> Call[list[T]]:
    return json_call(replies.each(replies.one(model)), method, path, body)


def done(method: str, path: str, body: Body | None = None) -> Call[None]:
    return json_call(ignore, method, path, body)


def ignore(_: object) -> None:
    pass
