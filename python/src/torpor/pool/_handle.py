"""A sandbox, wherever it is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, cast

from .. import _calls
from .._exchange import Call, T
from ..errors import NotFoundError
from ..models import Output
from ._agent import Elsewhere
from ._cluster import HostDownError, cluster

_P = ParamSpec("_P")


def _remote(
    make: Callable[Concatenate[str, _P], Call[T]], *, repeats: bool = False
) -> Callable[Concatenate[Handle, _P], T]:
    """`repeats` is for a call that is harmless to make twice."""

    def method(self: Handle, /, *arguments: _P.args, **options: _P.kwargs) -> T:
        return cast(T, self._ask("call", make.__name__, arguments, options, repeats=repeats))

    method.__name__, method.__doc__ = make.__name__, make.__doc__
    return method


class Handle:
    """Has the methods of `Client` that take a sandbox's id, less that id.

    It is two strings, so any task or actor may be given it. Leaving a `with` block kills it.
    """

    def __init__(self, id: str, host: str) -> None:
        self.id = id
        #: Where it was last seen.
        self.host = host

    inspect = _remote(_calls.inspect, repeats=True)
    pause = _remote(_calls.pause, repeats=True)
    resume = _remote(_calls.resume, repeats=True)
    reboot = _remote(_calls.reboot)
    set_idle = _remote(_calls.set_idle, repeats=True)
    set_kill = _remote(_calls.set_kill, repeats=True)
    snapshot = _remote(_calls.snapshot)
    rollback = _remote(_calls.rollback, repeats=True)
    snapshot_sizes = _remote(_calls.snapshot_sizes, repeats=True)
    metrics = _remote(_calls.metrics, repeats=True)
    logs = _remote(_calls.logs, repeats=True)
    exec = _remote(_calls.exec)
    sessions = _remote(_calls.sessions, repeats=True)
    end_session = _remote(_calls.end_session)
    start = _remote(_calls.start)
    processes = _remote(_calls.processes, repeats=True)
    process = _remote(_calls.process, repeats=True)
    send = _remote(_calls.send)
    signal = _remote(_calls.signal)
    resize = _remote(_calls.resize, repeats=True)
    wait = _remote(_calls.wait, repeats=True)
    remove = _remote(_calls.remove)
    read_file = _remote(_calls.read_file, repeats=True)
    write_file = _remote(_calls.write_file, repeats=True)
    stat = _remote(_calls.stat, repeats=True)
    list_dir = _remote(_calls.list_dir, repeats=True)
    make_dir = _remote(_calls.make_dir, repeats=True)
    symlink = _remote(_calls.symlink)
    link = _remote(_calls.link)
    mknod = _remote(_calls.mknod)
    set_attributes = _remote(_calls.set_attributes)
    rename = _remote(_calls.rename)
    remove_file = _remote(_calls.remove_file, repeats=True)

    def output(self, process: str, *, offset: int = 0) -> list[Output]:
        """Give what a process has written so far, from `offset`."""
        return list(self._ask("call", "output", (process,), {"offset": offset}, repeats=True))

    def fork(self, count: int = 1, *, metadata: Mapping[str, str] | None = None) -> list[Handle]:
        """Make copies on the same host, where they share its memory."""
        return [Handle(id, self.host) for id in self._ask("call", "fork", (count,), {"metadata": metadata})]

    def move(self, host: str) -> None:
        """Pause it, and take it to another host. After an error it is whole, on one host or the other."""
        self._ask("move", host, repeats=True)
        self.host = host

    def kill(self) -> None:
        """End it, and delete its files. Repeating it is harmless."""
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
