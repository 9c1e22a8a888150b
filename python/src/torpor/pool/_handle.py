"""A reference to a sandbox that follows it from host to host."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, cast

from .._calls import Calls
from .._calls.requests import Ref
from .._exchange import T
from .._methods import P, call
from ..errors import NotFoundError
from ..models import Output
from ._agent import Elsewhere, cluster
from ._cluster import HostDownError


def _remote(
    local: call[Concatenate[Ref, P], T], *, repeats: bool = False
) -> Callable[Concatenate[Handle, P], T]:
    """Make a method that runs on the sandbox's host. With `repeats`, it is retried if the actor dies."""

    def method(self: Handle, /, *arguments: P.args, **options: P.kwargs) -> T:
        return cast(T, self._ask("call", local.declared.__name__, arguments, options, repeats=repeats))

    method.__name__, method.__doc__ = local.declared.__name__, local.declared.__doc__
    return method


class Handle:
    """One sandbox in a pool. Its methods are those of `Client`, without the `id` argument.

    A handle holds only the sandbox's id and its host's name, so it can be passed to any Ray task or actor.
    Used in a `with` statement, it kills the sandbox when the block ends.
    """

    def __init__(self, id: str, host: str) -> None:
        self.id = id
        #: The host on which the sandbox was last seen.
        self.host = host

    inspect = _remote(Calls.inspect, repeats=True)
    pause = _remote(Calls.pause, repeats=True)
    resume = _remote(Calls.resume, repeats=True)
    reboot = _remote(Calls.reboot)
    set_idle = _remote(Calls.set_idle, repeats=True)
    pin = _remote(Calls.pin, repeats=True)
    set_kill = _remote(Calls.set_kill, repeats=True)
    set_gateway = _remote(Calls.set_gateway, repeats=True)
    calls = _remote(Calls.calls, repeats=True)
    snapshot = _remote(Calls.snapshot)
    rollback = _remote(Calls.rollback, repeats=True)
    diff = _remote(Calls.diff, repeats=True)
    snapshot_sizes = _remote(Calls.snapshot_sizes, repeats=True)
    metrics = _remote(Calls.metrics, repeats=True)
    logs = _remote(Calls.logs, repeats=True)
    exec = _remote(Calls.exec)
    sessions = _remote(Calls.sessions, repeats=True)
    end_session = _remote(Calls.end_session)
    start = _remote(Calls.start)
    processes = _remote(Calls.processes, repeats=True)
    process = _remote(Calls.process, repeats=True)
    send = _remote(Calls.send)
    signal = _remote(Calls.signal)
    resize = _remote(Calls.resize, repeats=True)
    wait = _remote(Calls.wait, repeats=True)
    remove = _remote(Calls.remove)
    read_file = _remote(Calls.read_file, repeats=True)
    write_file = _remote(Calls.write_file, repeats=True)
    stat = _remote(Calls.stat, repeats=True)
    list_dir = _remote(Calls.list_dir, repeats=True)
    make_dir = _remote(Calls.make_dir, repeats=True)
    symlink = _remote(Calls.symlink)
    link = _remote(Calls.link)
    mknod = _remote(Calls.mknod)
    set_attributes = _remote(Calls.set_attributes)
    rename = _remote(Calls.rename)
    remove_file = _remote(Calls.remove_file, repeats=True)

    def output(self, process: str, *, offset: int = 0) -> list[Output]:
        """Return the output that a process has written so far, starting at the byte `offset`."""
        return list(self._ask("call", "output", (process,), {"offset": offset}, repeats=True))

    def fork(
        self, count: int = 1, *, metadata: Mapping[str, str] | None = None, call: int | None = None
    ) -> list[Handle]:
        """Fork the sandbox `count` times. The forks stay on its host, where they share its memory."""
        forks = self._ask("call", "fork", (count,), {"metadata": metadata, "call": call})
        return [Handle(id, self.host) for id in forks]

    def move(self, host: str) -> None:
        """Pause the sandbox and move it to `host`. After an error it is intact on one of the two hosts."""
        self._ask("move", host, repeats=True)
        self.host = host

    def kill(self) -> None:
        """Destroy the sandbox, and delete its files. It is not an error if it is already gone."""
        with contextlib.suppress(NotFoundError):
            self._ask("call", "kill", (), {}, repeats=True)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def __repr__(self) -> str:
        return f"Handle({self.id!r}, {self.host!r})"

    def _ask(self, method: str, *arguments: object, repeats: bool = False) -> Any:
        asked, host = set(), self.host
        while True:
            asked.add(host)
            try:
                answer = (cluster.repeat if repeats else cluster.call)(host, method, self.id, *arguments)
            except Elsewhere as elsewhere:
                (went_to,) = elsewhere.args
                host = went_to if went_to and went_to not in asked else locate(self.id, host)
            except HostDownError as down:
                # It may have been moved before its host went.
                try:
                    found = locate(self.id, host)
                except NotFoundError:
                    found = host
                if found == host:
                    raise HostDownError(f"cannot reach the sandbox {self.id}: {down}") from None
                host = found
            else:
                self.host = host
                return answer


def locate(id: str, last_host: str = "") -> str:
    # The hosts do not answer at one instant, so a sandbox that is moving can slip through one survey.
    for _ in range(2):
        answers = cluster.survey("holds", id)
        if holders := [host for host, holds in answers.items() if holds]:
            return min(holders, key=lambda host: host == last_host)
    raise NotFoundError(
        404, "sandbox_not_found", f"none of the {len(answers)} hosts that answer has a sandbox {id}"
    )
