"""All that the pool knows of a sandbox is in its labels, so no actor has anything to lose."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..models import Sandbox

#: Marks a sandbox as the pool's. Its value is empty until a move gives the sandbox another id on its daemon.
KEY = "torpor.pool.id"
MOVE = "torpor.pool.move"


class Move(NamedTuple):
    """A copy with this label is not used. The source's copy says whether the move happens."""

    id: str
    source: str
    target: str
    #: `asked`, or on the source `decided`, after which there is no way back.
    stage: str = "asked"

    @classmethod
    def of(cls, copy: Sandbox) -> Move | None:
        return cls(*copy.metadata[MOVE].split()) if MOVE in copy.metadata else None


def key_of(copy: Sandbox) -> str | None:
    """Give its id in the pool, which is the id that it was born with."""
    return copy.metadata[KEY] or copy.id if KEY in copy.metadata else None


def marked(copy: Sandbox, move: Move | None) -> dict[str, str]:
    return {**public(copy).metadata, KEY: key_of(copy) or copy.id, **({MOVE: " ".join(move)} if move else {})}


def public(copy: Sandbox) -> Sandbox:
    """Give it as the pool's users see it."""
    labels = {name: value for name, value in copy.metadata.items() if name not in (KEY, MOVE)}
    return replace(copy, id=key_of(copy) or copy.id, metadata=labels)
