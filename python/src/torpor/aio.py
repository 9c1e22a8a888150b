"""The same calls, for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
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
)
from .models import Sandbox

_P = ParamSpec("_P")


def _call(make: Callable[_P, Call[T]]) -> Callable[Concatenate[AsyncClient, _P], Coroutine[Any, Any, T]]:
    async def method(self: AsyncClient, /, *arguments: _P.args, **options: _P.kwargs) -> T:
        call = make(*arguments, **options)
        for request in call.requests:
            async with self._exchange(request) as reply:
                pieces = [piece async for piece in reply]
        return call.read(b"".join(pieces))

    return described_as(method, make)


def _stream(make: Callable[_P, Stream[T]]) -> Callable[Concatenate[AsyncClient, _P], AsyncIterator[T]]:
    async def method(self: AsyncClient, /, *arguments: _P.args, **options: _P.kwargs) -> AsyncIterator[T]:
        stream = make(*arguments, **options)
        async with self._exchange(stream.request) as reply:
            async for piece in reply:
                for item in stream.read(piece):
                    yield item

    return described_as(method, make)


class AsyncClient:
    """As `Client`, with each call awaited. Cancelling a call hangs up, which kills its command."""

    def __init__(
        self, socket: str | os.PathLike[str] | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.socket = os.fspath(socket or os.environ.get("TORPOR_SOCKET") or DEFAULT_SOCKET)
        self.timeout = timeout

    health = _call(_calls.health)
    usage = _call(_calls.usage)
    vmms = _call(_calls.vmms)
    prometheus = _call(_calls.prometheus)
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
    set_kill = _call(_calls.set_kill)
    set_labels = _call(_calls.set_labels)
    snapshot = _call(_calls.snapshot)
    rollback = _call(_calls.rollback)
    fork = _call(_calls.fork)
    snapshot_sizes = _call(_calls.snapshot_sizes)
    metrics = _call(_calls.metrics)
    logs = _call(_calls.logs)
    exec = _call(_calls.exec)
    exec_stream = _stream(_calls.exec_stream)
    forward = _stream(_calls.forward)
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
    link = _call(_calls.link)
    mknod = _call(_calls.mknod)
    set_attributes = _call(_calls.set_attributes)
    rename = _call(_calls.rename)
    remove_file = _call(_calls.remove_file)
    templates = _call(_calls.templates)
    template = _call(_calls.template)
    template_sizes = _call(_calls.template_sizes)
    cube_sizes = _call(_calls.cube_sizes)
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

    def _exchange(self, request: Request) -> contextlib.aclosing[AsyncGenerator[bytes, None]]:
        # The rest of the package needs nothing but Python.
        from ._aio_http import exchange

        timeout = None if request.wait is None else self.timeout + request.wait
        return contextlib.aclosing(exchange(self.socket, request, timeout))
