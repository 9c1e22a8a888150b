"""The same calls, for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec

from . import _calls
from ._exchange import (
    DEFAULT_SOCKET,
    DEFAULT_TIMEOUT,
    Call,
    Request,
    Stream,
    T,
    described_as,
    failure,
    unreachable,
)
from .errors import TransportError
from .models import Sandbox

_P = ParamSpec("_P")


def _call(make: Callable[_P, Call[T]]) -> Callable[Concatenate[AsyncClient, _P], Coroutine[Any, Any, T]]:
    async def method(self: AsyncClient, /, *arguments: _P.args, **options: _P.kwargs) -> T:
        call = make(*arguments, **options)
        for request in call.requests:
            pieces = [piece async for piece in self._exchange(request)]
        return call.read(b"".join(pieces))

    return described_as(method, make)


def _stream(make: Callable[_P, Stream[T]]) -> Callable[Concatenate[AsyncClient, _P], AsyncIterator[T]]:
    async def method(self: AsyncClient, /, *arguments: _P.args, **options: _P.kwargs) -> AsyncIterator[T]:
        stream = make(*arguments, **options)
        async for piece in self._exchange(stream.request):
            for item in stream.read(piece):
                yield item

    return described_as(method, make)


async def _in_turn(pieces: Iterable[bytes]) -> AsyncIterable[bytes]:
    for piece in pieces:
        yield piece


class AsyncClient:
    """As `Client`, with each call awaited. Cancelling a call hangs up, which kills its command."""

    def __init__(
        self, socket: str | os.PathLike[str] | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.socket = os.fspath(socket or os.environ.get("TORPOR_SOCKET") or DEFAULT_SOCKET)
        self.timeout = timeout

    health = _call(_calls.health)
    usage = _call(_calls.usage)
    events = _stream(_calls.events)
    request = _call(_calls.request)
    create = _call(_calls.create)
    list = _call(_calls.list)
    inspect = _call(_calls.inspect)
    pause = _call(_calls.pause)
    resume = _call(_calls.resume)
    reboot = _call(_calls.reboot)
    kill = _call(_calls.kill)
    set_idle = _call(_calls.set_idle)
    snapshot = _call(_calls.snapshot)
    rollback = _call(_calls.rollback)
    fork = _call(_calls.fork)
    snapshot_sizes = _call(_calls.snapshot_sizes)
    metrics = _call(_calls.metrics)
    logs = _call(_calls.logs)
    exec = _call(_calls.exec)
    sessions = _call(_calls.sessions)
    end_session = _call(_calls.end_session)
    start = _call(_calls.start)
    processes = _call(_calls.processes)
    process = _call(_calls.process)
    output = _stream(_calls.output)
    send = _call(_calls.send)
    signal = _call(_calls.signal)
    resize = _call(_calls.resize)
    wait = _call(_calls.wait)
    remove = _call(_calls.remove)
    read_file = _call(_calls.read_file)
    write_file = _call(_calls.write_file)
    stat = _call(_calls.stat)
    list_dir = _call(_calls.list_dir)
    make_dir = _call(_calls.make_dir)
    symlink = _call(_calls.symlink)
    rename = _call(_calls.rename)
    remove_file = _call(_calls.remove_file)
    templates = _call(_calls.templates)
    template = _call(_calls.template)
    build_template = _call(_calls.build_template)
    remove_template = _call(_calls.remove_template)
    export = _stream(_calls.export)
    export_template = _stream(_calls.export_template)
    import_archive = _call(_calls.import_archive)

    @contextlib.asynccontextmanager
    async def sandbox(self, template: str | None = None, **options: object) -> AsyncIterator[Sandbox]:
        """Create a sandbox, and kill it as the block ends, even if that is by cancellation."""
        made = await self.create(template, **options)
        try:
            yield made
        finally:
            await asyncio.shield(self.kill(made.id))

    async def _exchange(self, request: Request) -> AsyncIterator[bytes]:
        # The rest of the package needs nothing but Python.
        import httpx

        body = request.body
        if isinstance(body, Iterable) and not isinstance(body, bytes):
            body = _in_turn(body)
        timeout = None if request.wait is None else self.timeout + request.wait
        transport = httpx.AsyncHTTPTransport(uds=self.socket, verify=False, trust_env=False)
        try:
            async with (
                httpx.AsyncClient(transport=transport, timeout=timeout, trust_env=False) as http,
                http.stream(request.method, "http://torpor" + request.path, content=body) as reply,
            ):
                if not reply.is_success:
                    raise failure(reply.status_code, await reply.aread())
                async for piece in reply.aiter_raw():
                    yield piece
        except httpx.ConnectError as cause:
            is_denied = os.path.exists(self.socket) and not os.access(self.socket, os.W_OK)
            raise unreachable(self.socket, cause, is_denied=is_denied) from cause
        except httpx.TimeoutException as cause:
            raise TransportError(f"timed out waiting for the daemon at {self.socket}") from cause
        except httpx.TransportError as cause:
            raise TransportError(f"lost the daemon at {self.socket}: {cause}") from cause
