"""All that the pool knows of a sandbox is in its labels, so no actor has anything to lose."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from .._handles import plain
from ..models import Sandbox

#: Marks a sandbox as the pool's. It is empty until a move, and then has its pool id and its local id.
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


def key_of(copy: Sandbox) -> str:
    """Give its id in the pool, which is the id that it was born with. A fork has its own."""
    key, _, local = copy.metadata.get(KEY, "").partition(" ")
    return key if key and (local == copy.id or MOVE in copy.metadata) else copy.id


def marked(copy: Sandbox, move: Move | None) -> dict[str, str]:
    labels = {**public(copy).metadata, KEY: f"{key_of(copy)} {copy.id}"}
    return {**labels, MOVE: " ".join(move)} if move else labels


def public(copy: Sandbox) -> Sandbox:
    """Give it as the pool's users see it."""
    labels = {name: value for name, value in copy.metadata.items() if name not in (KEY, MOVE)}
    return replace(plain(copy), id=key_of(copy), metadata=labels)
