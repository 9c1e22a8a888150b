"""Turning the daemon's JSON into models."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from ._exchange import T
from .errors import TransportError, refusal
from .models import Chunk, Exit, Output, Process, Sandbox, Template


def one(kind: type[T]) -> Callable[[Any], T]:
    """Return a reader for one model. It ignores unknown fields, since replies may gain some."""
    model: Any = kind
    return lambda reply: kind(
        **{field.name: reply[field.name] for field in fields(model) if field.name in reply}
    )


def each(read: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    return lambda replies: [read(reply) for reply in replies]


class SandboxList(list[Sandbox]):
    """Marks a list, even an empty one, as one whose items a client gives methods to."""


def sandboxes(replies: Any) -> list[Sandbox]:
    return SandboxList(map(one(Sandbox), replies))


def process(reply: Any) -> Process:
    return one(Process)({**reply, "exit": reply["exit"] and one(Exit)(reply["exit"])})


def _tagged(line: Any) -> tuple[Any, Any]:
    ((kind, body),) = line.items()
    if kind == "error":
        raise refusal(200, body["code"], body["message"], body.get("errno"))
    return kind, body


def built(lines: list[Any]) -> Template:
    """The error of a build that has failed ends with the last output of its steps."""
    last = lines[-1] if lines else {}
    if "template" in last:
        return one(Template)(last["template"])
    if "error" not in last:
        raise TransportError("lost the daemon before the build had finished")
    output = "".join(line.get("output", "") for line in lines)[-2000:]
    raise refusal(200, last["error"]["code"], f"{last['error']['message']}\n{output}".rstrip(), None)


def chunk(line: Any) -> Chunk | Exit | None:
    kind, body = _tagged(line)
    if kind == "exit":
        return one(Exit)(body)
    return Chunk(kind, base64.b64decode(body)) if kind in ("stdout", "stderr") else None


def forwarded(line: Any) -> bytes | None:
    kind, body = _tagged(line)
    return base64.b64decode(body) if kind == "data" else None


def output(line: Any) -> Output | None:
    kind, body = _tagged(line)
    if kind == "dropped":
        return Output("stdout", b"", body["next_offset"], body["bytes"])
    return (
        Output(kind, base64.b64decode(body["base64"]), body["next_offset"])
        if kind in ("stdout", "stderr")
        else None
    )
