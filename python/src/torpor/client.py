"""The daemon's API, over its Unix socket."""

from __future__ import annotations

import http.client
import json
import math
import os
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar
from urllib.parse import quote

DEFAULT_SOCKET = "/run/torpor/torpor.sock"
#: Longer than the daemon's own default limits together, so that its clearer error comes first.
DEFAULT_TIMEOUT = 600.0


class Error(RuntimeError):
    """A request was not carried out."""


class TransportError(Error):
    """The daemon could not be reached, or gave no whole reply. The request may have taken effect."""


class ApiError(Error):
    """The daemon refused or failed a request. `code` is the API's word for why, such as `busy`."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.status, self.code, self.message = status, code, message

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Sandbox:
    """A sandbox as it was when the daemon replied."""

    id: str
    state: str
    backend: str
    template: str
    metadata: dict[str, str]
    vmm_pid: int | None
    snapshot_dir: str | None
    pause_seq: int
    #: Why the state is `failed`.
    error: str | None


@dataclass(frozen=True)
class ExecResult:
    """How a command ended. After a timeout `exit_code` is 124, and the output is what it had written."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    truncated: bool
    out_of_memory: bool = False
    disk_full: bool = False
    explanation: str | None = None
    """What it ran out of, and the setting to change."""


_Reply = TypeVar("_Reply", Sandbox, ExecResult)


class _Connection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float | None) -> None:
        super().__init__("torpor")
        self._path, self._patience = path, timeout

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        # With a timeout of Python's, a connect fails at once while the daemon's backlog is full.
        # With the kernel's, it waits its turn.
        limit = struct.pack("ll", math.ceil(self._patience or 0), 0)
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        self.sock.settimeout(None)
        self.sock.connect(self._path)
        self.sock.settimeout(self._patience)


class Client:
    """Blocking calls to one daemon. Any number of threads may share a client.

    Each call has a connection of its own, so there is nothing to close, and a restart of the daemon
    between calls goes unnoticed. `socket` is by default `$TORPOR_SOCKET`, or else the daemon's default.
    `timeout` is how many seconds to wait for a reply, on top of a command's own timeout.
    """

    def __init__(
        self, socket: str | os.PathLike[str] | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.socket = os.fspath(socket or os.environ.get("TORPOR_SOCKET") or DEFAULT_SOCKET)
        self.timeout = timeout

    def health(self) -> dict[str, Any]:
        """Say how the daemon and its VMM are."""
        return dict(self.request("GET", "/v1/health"))

    def create(self, template: str | None = None, **options: object) -> Sandbox:
        """Create a sandbox that answers commands.

        `options` are the request's other fields, such as `metadata`, `env`, `idle_ttl_s` and `backend`.
        """
        return _read(Sandbox, self.request("POST", "/v1/sandboxes", {"template": template, **options}))

    def list(self) -> list[Sandbox]:
        """List the sandboxes in every state, oldest first."""
        return [_read(Sandbox, view) for view in self.request("GET", "/v1/sandboxes")]

    def inspect(self, id: str) -> Sandbox:
        """Describe a sandbox, without waking it."""
        return _read(Sandbox, self.request("GET", _route(id)))

    def exec(
        self,
        id: str,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> ExecResult:
        """Run shell text, waking the sandbox if it is paused. With no `timeout` it may run for ever."""
        body = {"command": command, "timeout_s": timeout, "cwd": cwd, "env": env, "user": user}
        patience = self.timeout + max(timeout, 0) if timeout else None
        return _read(ExecResult, self._exchange("POST", _route(id) + "/exec", body, patience))

    def pause(self, id: str) -> Sandbox:
        """Return once the snapshot is durable and the VMM is gone. Repeating it is harmless."""
        return _read(Sandbox, self.request("POST", _route(id) + "/pause"))

    def resume(self, id: str) -> Sandbox:
        """Return once the guest has answered. Repeating it is harmless."""
        return _read(Sandbox, self.request("POST", _route(id) + "/resume"))

    def kill(self, id: str) -> None:
        """End a sandbox in any state, and delete its files. An unknown id is no error."""
        self.request("DELETE", _route(id))

    def snapshot_sizes(self, id: str) -> dict[str, Any] | None:
        """Give the sizes that were recorded at the last pause, or None before the first."""
        sizes = self.request("GET", _route(id) + "/snapshot-sizes")
        return None if sizes is None else dict(sizes)

    def request(self, method: str, path: str, body: Mapping[str, object] | None = None) -> Any:
        """Call any route that takes and gives JSON. Fields of `body` that are None are left out."""
        return self._exchange(method, path, body, self.timeout)

    def _exchange(
        self, method: str, path: str, body: Mapping[str, object] | None, timeout: float | None
    ) -> Any:
        given = {name: value for name, value in (body or {}).items() if value is not None}
        payload = json.dumps(given, default=dict, ensure_ascii=False).encode() if given else None
        connection = _Connection(self.socket, timeout)
        try:
            self._connect(connection)
            connection.request(method, path, payload)
            reply = connection.getresponse()
            text = reply.read()
        except TimeoutError as cause:
            raise TransportError(f"timed out waiting for the daemon at {self.socket}") from cause
        except (OSError, http.client.HTTPException) as cause:
            raise TransportError(f"lost the daemon at {self.socket}: {cause}") from cause
        finally:
            connection.close()
        try:
            value = None if reply.status == http.client.NO_CONTENT else json.loads(text)
            if reply.status < http.client.MULTIPLE_CHOICES:
                return value
            raise ApiError(reply.status, value["error"]["code"], value["error"]["message"])  # type: ignore[index]
        except (ValueError, LookupError, TypeError) as cause:
            raise TransportError(f"{self.socket} did not reply as torpor does: {text[:80]!r}") from cause

    def _connect(self, connection: _Connection) -> None:
        try:
            connection.connect()
        except OSError as cause:
            remedy = "start `torpor serve`, or name its socket in TORPOR_SOCKET"
            if isinstance(cause, PermissionError):
                remedy = "join the socket's group"
            raise TransportError(f"cannot reach the daemon at {self.socket}: {cause}; {remedy}") from cause


def _route(id: str) -> str:
    if not id:
        raise ValueError("the sandbox's id is empty")
    return "/v1/sandboxes/" + quote(id, safe="")


def _read(kind: type[_Reply], reply: Mapping[str, Any]) -> _Reply:
    """Replies may gain fields, so take only the known ones."""
    return kind(**{field.name: reply[field.name] for field in fields(kind) if field.name in reply})
