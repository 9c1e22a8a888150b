"""The asyncio client."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Any, cast

from ._calls import Calls
from ._exchange import Call, Request, Stream, T
from ._handles import AsyncSandboxHandle, bind
from ._methods import Awaited, implement


def _call(declared: Callable[..., Call[T]]) -> Callable[..., Coroutine[Any, Any, T]]:
    async def method(self: AsyncClient, /, *arguments: object, **options: object) -> T:
        call = declared(self, *arguments, **options)
        for request in call.requests:
            async with self._exchange(request) as reply:
                pieces: list[bytes] = []
                async for piece in reply:
                    (call.sink or pieces.append)(piece)
        # What went to a sink may take long to read.
        result = await asyncio.to_thread(call.read, b"") if call.sink else call.read(b"".join(pieces))
        return cast(T, bind(result, self))

    return method


def _stream(declared: Callable[..., Stream[T]]) -> Callable[..., AsyncIterator[T]]:
    async def method(self: AsyncClient, /, *arguments: object, **options: object) -> AsyncIterator[T]:
        stream = declared(self, *arguments, **options)
        async with self._exchange(stream.request) as reply:
            async for piece in reply:
                for item in stream.read(piece):
                    yield item

    return method


@implement(_call, _stream)
class AsyncClient(Calls, Awaited):
    """An asyncio client for the torpor daemon, with the same arguments and methods as `Client`.

    Await each call, and use `async for` on those that yield. Cancelling an `exec` kills its command.
    """

    @contextlib.asynccontextmanager
    async def sandbox(
        self, template: str | None = None, **options: object
    ) -> AsyncIterator[AsyncSandboxHandle]:
        """Create a sandbox for an `async with` block, and kill it when the block ends or is cancelled."""
        async with await self.create(template, **options) as made:
            yield made

    def _exchange(self, request: Request) -> contextlib.aclosing[AsyncGenerator[bytes, None]]:
        # Imported here so that only this client needs h11.
        from ._aio_http import exchange

        return contextlib.aclosing(exchange(self.socket, request, self._timeout_for(request)))
