"""Turns each declaration in `_calls` into a method of `Client` and a method of `AsyncClient`.

`@call` and `@stream` mark a declaration, and `implement` replaces it in each client with an ordinary method.
Type checkers cannot see that replacement, so the overloads of `__get__` tell them its type in each client.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from ._exchange import Call, Stream, T
from .models import Sandbox

if TYPE_CHECKING:
    from ._handles import AsyncSandboxHandle, Sandboxes, SandboxHandle

P = ParamSpec("P")
_Client = TypeVar("_Client", bound=type)
_Maker = Callable[[Callable[..., Any]], Callable[..., Any]]


class Blocking:
    """Marks the client whose methods block."""


class Awaited:
    """Marks the client whose methods are awaited."""


class call(Generic[P, T]):
    """Declares a method that returns one result."""

    def __init__(self, declared: Callable[Concatenate[Any, P], Call[T]]) -> None:
        self.declared = declared

    @overload
    def __get__(self: call[P, Sandbox], client: Blocking, owner: type) -> Callable[P, SandboxHandle]: ...
    @overload
    def __get__(
        self: call[P, Sandbox], client: Awaited, owner: type
    ) -> Callable[P, Coroutine[Any, Any, AsyncSandboxHandle]]: ...
    @overload
    def __get__(
        self: call[P, list[Sandbox]], client: Blocking, owner: type
    ) -> Callable[P, Sandboxes[SandboxHandle]]: ...
    @overload
    def __get__(
        self: call[P, list[Sandbox]], client: Awaited, owner: type
    ) -> Callable[P, Coroutine[Any, Any, Sandboxes[AsyncSandboxHandle]]]: ...
    @overload
    def __get__(self, client: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: Awaited, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, client: None, owner: type[Blocking]) -> Callable[Concatenate[Blocking, P], T]: ...
    @overload
    def __get__(
        self, client: None, owner: type[Awaited]
    ) -> Callable[Concatenate[Awaited, P], Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, client: None, owner: type) -> call[P, T]: ...
    def __get__(self, client: object, owner: type) -> Any:
        return self


class stream(Generic[P, T]):
    """Declares a method that yields results as they arrive."""

    def __init__(self, declared: Callable[Concatenate[Any, P], Stream[T]]) -> None:
        self.declared = declared

    @overload
    def __get__(self, client: Blocking, owner: type) -> Callable[P, Iterator[T]]: ...
    @overload
    def __get__(self, client: Awaited, owner: type) -> Callable[P, AsyncIterator[T]]: ...
    @overload
    def __get__(
        self, client: None, owner: type[Blocking]
    ) -> Callable[Concatenate[Blocking, P], Iterator[T]]: ...
    @overload
    def __get__(
        self, client: None, owner: type[Awaited]
    ) -> Callable[Concatenate[Awaited, P], AsyncIterator[T]]: ...
    @overload
    def __get__(self, client: None, owner: type) -> stream[P, T]: ...
    def __get__(self, client: object, owner: type) -> Any:
        return self


def implement(make_call: _Maker, make_stream: _Maker) -> Callable[[_Client], _Client]:
    """Give a client class a method for each declaration, with its name, docstring and parameters."""

    def decorate(client: _Client) -> _Client:
        for name, member in inspect.getmembers(client):
            if isinstance(member, call | stream):
                method = (make_call if isinstance(member, call) else make_stream)(member.declared)
                # The declaration returns a `Call` or a `Stream`, which `help()` should not show.
                signature = inspect.Signature([*inspect.signature(member.declared).parameters.values()])
                vars(update_wrapper(method, member.declared))["__signature__"] = signature
                setattr(client, name, method)
        return client

    return decorate
