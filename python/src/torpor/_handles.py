"""Sandboxes that have methods. Each method is its client's, without the `id` argument."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import ExitStack
from dataclasses import fields
from functools import partial, update_wrapper
from typing import Any, Concatenate, Generic, TypeVar, overload

from ._calls import Calls
from ._calls.requests import Ref
from ._exchange import T
from ._methods import Awaited, Blocking, P, call, stream
from ._replies import SandboxList
from .models import Sandbox

_Handle = TypeVar("_Handle", bound="_Methods")
_Later = Coroutine[Any, Any, T]


class _bound:
    declared: Callable[..., object]

    def _get(self, handle: _Methods | None) -> Any:
        if handle is None:
            return self.declared
        return update_wrapper(
            partial(getattr(handle._client, self.declared.__name__), handle.id),
            self.declared,
            ["__name__", "__doc__"],
            [],
        )


class _call(_bound, Generic[P, T]):
    def __init__(self, method: call[Concatenate[Ref, P], T]) -> None:
        self.declared = method.declared

    @overload
    def __get__(self: _call[P, Sandbox], handle: Blocking, owner: type) -> Callable[P, SandboxHandle]: ...
    @overload
    def __get__(
        self: _call[P, Sandbox], handle: Awaited, owner: type
    ) -> Callable[P, _Later[AsyncSandboxHandle]]: ...
    @overload
    def __get__(
        self: _call[P, list[Sandbox]], handle: Blocking, owner: type
    ) -> Callable[P, Sandboxes[SandboxHandle]]: ...
    @overload
    def __get__(
        self: _call[P, list[Sandbox]], handle: Awaited, owner: type
    ) -> Callable[P, _Later[Sandboxes[AsyncSandboxHandle]]]: ...
    @overload
    def __get__(self, handle: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, handle: Awaited, owner: type) -> Callable[P, _Later[T]]: ...
    def __get__(self, handle: Any, owner: type) -> Any:
        return self._get(handle)


class _stream(_bound, Generic[P, T]):
    def __init__(self, method: stream[Concatenate[Ref, P], T]) -> None:
        self.declared = method.declared

    @overload
    def __get__(self, handle: Blocking, owner: type) -> Callable[P, Iterator[T]]: ...
    @overload
    def __get__(self, handle: Awaited, owner: type) -> Callable[P, AsyncIterator[T]]: ...
    def __get__(self, handle: Any, owner: type) -> Any:
        return self._get(handle)


class _Methods(Sandbox):
    _client: Calls

    inspect = _call(Calls.inspect)
    pause = _call(Calls.pause)
    resume = _call(Calls.resume)
    reboot = _call(Calls.reboot)
    kill = _call(Calls.kill)
    set_idle = _call(Calls.set_idle)
    set_kill = _call(Calls.set_kill)
    pin = _call(Calls.pin)
    set_labels = _call(Calls.set_labels)
    snapshot = _call(Calls.snapshot)
    rollback = _call(Calls.rollback)
    diff = _call(Calls.diff)
    set_gateway = _call(Calls.set_gateway)
    calls = _call(Calls.calls)
    metrics = _call(Calls.metrics)
    logs = _call(Calls.logs)
    exec = _call(Calls.exec)
    sessions = _call(Calls.sessions)
    end_session = _call(Calls.end_session)
    start = _call(Calls.start)
    processes = _call(Calls.processes)
    process = _call(Calls.process)
    send = _call(Calls.send)
    signal = _call(Calls.signal)
    resize = _call(Calls.resize)
    wait = _call(Calls.wait)
    remove = _call(Calls.remove)
    read_file = _call(Calls.read_file)
    write_file = _call(Calls.write_file)
    copy_in = _call(Calls.copy_in)
    copy_out = _call(Calls.copy_out)
    stat = _call(Calls.stat)
    list_dir = _call(Calls.list_dir)
    make_dir = _call(Calls.make_dir)
    symlink = _call(Calls.symlink)
    link = _call(Calls.link)
    mknod = _call(Calls.mknod)
    set_attributes = _call(Calls.set_attributes)
    rename = _call(Calls.rename)
    remove_file = _call(Calls.remove_file)
    fork = _call(Calls.fork)
    exec_stream = _stream(Calls.exec_stream)
    forward = _stream(Calls.forward)
    output = _stream(Calls.output)
    read_stream = _stream(Calls.read_stream)
    export = _stream(Calls.export)

    def __eq__(self, other: object) -> bool:
        return plain(self) == (plain(other) if isinstance(other, Sandbox) else other)


class SandboxHandle(_Methods, Blocking):
    """A `Sandbox` that has the methods of `Client`. A `with` block on it kills it when the block ends."""

    def __enter__(self) -> SandboxHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class AsyncSandboxHandle(_Methods, Awaited):
    """A `Sandbox` that has the methods of `AsyncClient`. An `async with` block on it kills it likewise."""

    async def __aenter__(self) -> AsyncSandboxHandle:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self.kill())


class Sandboxes(list[_Handle]):
    """A list of sandboxes. A `with` or an `async with` block on it kills them all when the block ends."""

    def __enter__(self: Sandboxes[SandboxHandle]) -> Sandboxes[SandboxHandle]:
        return self

    def __exit__(self: Sandboxes[SandboxHandle], *_: object) -> None:
        with ExitStack() as all:
            for sandbox in self:
                all.push(sandbox)

    async def __aenter__(self: Sandboxes[AsyncSandboxHandle]) -> Sandboxes[AsyncSandboxHandle]:
        return self

    async def __aexit__(self: Sandboxes[AsyncSandboxHandle], *_: object) -> None:
        await asyncio.shield(asyncio.gather(*(sandbox.kill() for sandbox in self)))


def _fields(sandbox: Sandbox) -> dict[str, Any]:
    return {field.name: getattr(sandbox, field.name) for field in fields(Sandbox)}


def plain(sandbox: Sandbox) -> Sandbox:
    """Return it without its client, as for another host."""
    return Sandbox(**_fields(sandbox))


def bind(result: Any, client: Calls) -> Any:
    """Give the sandboxes in a call's result the methods of the client that made the call."""
    if isinstance(result, SandboxList):
        return Sandboxes(bind(each, client) for each in result)
    if not isinstance(result, Sandbox):
        return result
    handle = (SandboxHandle if isinstance(client, Blocking) else AsyncSandboxHandle)(**_fields(result))
    handle._client = client
    return handle
