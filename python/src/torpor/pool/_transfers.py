"""Carrying archives from one host's daemon to another's, in pieces that the receiver asks for."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import cast

from ..aio import AsyncClient
from ..errors import BadRequestError, NotFoundError, TransportError
from ._cluster import Cluster

_PIECE = 4 << 20


class Transfers:
    def __init__(self, name: str, client: AsyncClient, cluster: Cluster) -> None:
        self.name, self._client, self._cluster = name, client, cluster
        self._exports: dict[str, AsyncIterator[bytes]] = {}

    async def _send(self, target: str, export: Callable[[bool], AsyncIterator[bytes]]) -> None:
        """`export` is told whether to leave out the template, which is tried first."""
        with contextlib.suppress(NotFoundError, BadRequestError):
            return await self._offer(target, export(True))
        await self._offer(target, export(False))

    async def _offer(self, target: str, archive: AsyncIterator[bytes]) -> None:
        ticket = uuid.uuid4().hex
        self._exports[ticket] = archive
        try:
            await self._cluster.call_async(target, "receive", self.name, ticket)
        finally:
            del self._exports[ticket]
            # One that is being read ends by itself, as its last reference goes.
            with contextlib.suppress(RuntimeError):
                await cast(AsyncGenerator[bytes, None], archive).aclose()

    async def read(self, ticket: str) -> bytes:
        """Give the next piece of an archive, and nothing at its end."""
        if ticket not in self._exports:
            raise TransportError(f"{self.name} has given the transfer up")
        held = bytearray()
        async for piece in self._exports[ticket]:
            held += piece
            if len(held) >= _PIECE:
                break
        return bytes(held)

    async def receive(self, source: str, ticket: str) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            while piece := await self._cluster.call_async(source, "read", ticket):
                yield piece

        await self._client.import_archive(pieces(), keep_keys=True, keep_mounts=True)

    async def send_template(self, name: str, target: str) -> None:
        await self._send(target, lambda thin: self._client.export_template(name, thin=thin))
