"""The methods of both clients, each declared once.

A declaration does no I/O. It returns the request to send and the way to read the reply, and each client
carries that out in its own way. To add a method, declare it in one of these modules, and describe it in
docs/python-reference.md. If it takes a sandbox, name it in `_handles.py` too.
"""

from __future__ import annotations

import os

from .._exchange import Request
from .commands import CommandCalls
from .files import FileCalls
from .gateway import GatewayCalls
from .host import HostCalls
from .lifecycle import LifecycleCalls
from .stored import StoredCalls

DEFAULT_SOCKET = "/run/torpor/torpor.sock"
#: Longer than the daemon's own default limits together, so that its clearer error comes first.
DEFAULT_TIMEOUT = 600.0


class Calls(HostCalls, LifecycleCalls, GatewayCalls, CommandCalls, FileCalls, StoredCalls):
    """What `Client` and `AsyncClient` have in common: their constructor and their methods."""

    def __init__(
        self, socket: str | os.PathLike[str] | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.socket = os.fspath(socket or os.environ.get("TORPOR_SOCKET") or DEFAULT_SOCKET)
        self.timeout = timeout

    def _timeout_for(self, request: Request) -> float | None:
        return None if request.wait is None else self.timeout + request.wait
