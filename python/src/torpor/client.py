"""The daemon's API, over its Unix socket."""

from __future__ import annotations

import base64
import builtins
import contextlib
import http.client
import json
import math
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar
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
    session_opened: bool = False
    """Its session had no shell, so it ran in a new one."""
    session_ended: bool = False


@dataclass(frozen=True)
class Exit:
    """How a process ended."""

    exit_code: int
    timed_out: bool
    out_of_memory: bool = False
    disk_full: bool = False


@dataclass(frozen=True)
class Process:
    """A process as it was when the daemon replied. `exit` is None while it runs."""

    id: str
    pid: int
    command: str
    session: str | None
    terminal: bool
    output_start: int
    output_end: int
    exit: Exit | None


@dataclass(frozen=True)
class Session:
    """A shell that keeps its state between commands."""

    name: str
    pid: int
    user: str
    is_busy: bool


@dataclass(frozen=True)
class Output:
    """A piece of a process's output, or with `dropped`, the count of bytes that are no longer kept."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    next_offset: int
    dropped: int = 0


_Reply = TypeVar("_Reply", Sandbox, ExecResult, Exit, Process, Session)
_PIECE = 1 << 20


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
        session: str | None = None,
    ) -> ExecResult:
        """Run shell text, waking the sandbox if it is paused. With no `timeout` it may run for ever.

        With `session`, it runs in the shell of that name, which keeps its directory, variables and jobs.
        """
        body = {
            "command": command,
            "timeout_s": timeout,
            "cwd": cwd,
            "env": env,
            "user": user,
            "session": session,
        }
        patience = self.timeout + max(timeout, 0) if timeout else None
        return _read(ExecResult, self._exchange("POST", _route(id) + "/exec", body, patience))

    def sessions(self, id: str) -> builtins.list[Session]:
        """List the shells that are open."""
        return [_read(Session, view) for view in self.request("GET", _route(id) + "/sessions")]

    def end_session(self, id: str, name: str) -> None:
        """End a session's shell, with its jobs."""
        self.request("DELETE", f"{_route(id)}/sessions/{quote(name, safe='')}")

    def start(
        self,
        id: str,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        session: str | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        """Start a process that outlives this call, any pause, and the daemon.

        `stdin` keeps its input open for `send`. `terminal` gives it one, of so many rows and columns.
        """
        size = terminal and {"rows": terminal[0], "cols": terminal[1]}
        body = {
            "command": command,
            "timeout_s": timeout,
            "cwd": cwd,
            "env": env,
            "user": user,
            "session": session,
        }
        return _process(
            self.request("POST", _route(id) + "/processes", {**body, "stdin": stdin, "terminal": size})
        )

    def processes(self, id: str) -> builtins.list[Process]:
        """List the processes that are running, and the last that ended."""
        return [_process(view) for view in self.request("GET", _route(id) + "/processes")]

    def process(self, id: str, process: str) -> Process:
        """Describe a process."""
        return _process(self.request("GET", _route(id, process)))

    def output(self, id: str, process: str, *, offset: int = 0, follow: bool = False) -> Iterator[Output]:
        """Read a process's output from `offset`. With `follow`, go on through any pause until it exits.

        After a `TransportError` or a `busy`, call again with the last `next_offset`.
        """
        path = f"{_route(id, process)}/output?offset={offset:d}&follow={json.dumps(follow)}"
        with self._open("GET", path, None, None if follow else self.timeout) as reply:
            for line in reply:
                if not line.endswith(b"\n"):
                    break
                ((kind, body),) = json.loads(line).items()
                if kind in ("stdout", "stderr"):
                    yield Output(kind, base64.b64decode(body["base64"]), body["next_offset"])
                elif kind == "dropped":
                    yield Output("stdout", b"", body["next_offset"], body["bytes"])
                elif kind == "error":
                    raise ApiError(reply.status, body["code"], body["message"])
                elif kind == "exit":
                    return
            if follow:
                raise TransportError(f"lost the daemon at {self.socket} before the process ended")

    def send(self, id: str, process: str, data: bytes | str = b"", *, close: bool = False) -> None:
        """Write to a process's input, and with `close`, end it."""
        payload = data.encode() if isinstance(data, str) else data
        for start in range(0, len(payload) or 1, _PIECE):
            is_last = close and start + _PIECE >= len(payload)
            path = f"{_route(id, process)}/input?close={json.dumps(is_last)}"
            with self._open("POST", path, payload[start : start + _PIECE], self.timeout):
                pass

    def signal(self, id: str, process: str, signal: int | str) -> None:
        """Signal a process's group, by number or by a name such as `TERM`."""
        name = signal if isinstance(signal, str) else f"{signal:d}"
        self.request("POST", _route(id, process) + "/signal", {"signal": name})

    def resize(self, id: str, process: str, rows: int, cols: int) -> None:
        """Change the size of a process's terminal."""
        self.request("POST", _route(id, process) + "/resize", {"rows": rows, "cols": cols})

    def wait(self, id: str, process: str, *, timeout: float | None = None) -> Exit | None:
        """Wait for a process to exit. Gives None if it is still running after `timeout`."""
        patience = self.timeout + max(timeout, 0) if timeout else None
        return _process(
            self._exchange("POST", _route(id, process) + "/wait", {"timeout_s": timeout}, patience)
        ).exit

    def remove(self, id: str, process: str) -> None:
        """Kill a process with all that it started, and forget it."""
        self.request("DELETE", _route(id, process))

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
        with self._open(method, path, payload, timeout) as reply:
            return None if reply.status == http.client.NO_CONTENT else self._parse(reply.read())

    @contextlib.contextmanager
    def _open(
        self, method: str, path: str, payload: bytes | None, timeout: float | None
    ) -> Iterator[http.client.HTTPResponse]:
        connection = _Connection(self.socket, timeout)
        try:
            self._connect(connection)
            connection.request(method, path, payload)
            reply = connection.getresponse()
            if reply.status >= http.client.MULTIPLE_CHOICES:
                text = reply.read()
                try:
                    error = self._parse(text)["error"]
                    raise ApiError(reply.status, error["code"], error["message"])
                except (LookupError, TypeError) as cause:
                    raise self._stranger(text) from cause
            yield reply
        except TimeoutError as cause:
            raise TransportError(f"timed out waiting for the daemon at {self.socket}") from cause
        except (OSError, http.client.HTTPException) as cause:
            raise TransportError(f"lost the daemon at {self.socket}: {cause}") from cause
        finally:
            connection.close()

    def _parse(self, text: bytes) -> Any:
        try:
            return json.loads(text)
        except ValueError as cause:
            raise self._stranger(text) from cause

    def _stranger(self, text: bytes) -> TransportError:
        return TransportError(f"{self.socket} did not reply as torpor does: {text[:80]!r}")

    def _connect(self, connection: _Connection) -> None:
        try:
            connection.connect()
        except OSError as cause:
            remedy = "start `torpor serve`, or name its socket in TORPOR_SOCKET"
            if isinstance(cause, PermissionError):
                remedy = "join the socket's group"
            raise TransportError(f"cannot reach the daemon at {self.socket}: {cause}; {remedy}") from cause


def _route(id: str, process: str | None = None) -> str:
    if not id:
        raise ValueError("the sandbox's id is empty")
    rest = "" if process is None else "/processes/" + quote(process, safe="")
    return "/v1/sandboxes/" + quote(id, safe="") + rest


def _process(reply: Mapping[str, Any]) -> Process:
    return _read(Process, {**reply, "exit": reply["exit"] and _read(Exit, reply["exit"])})


def _read(kind: type[_Reply], reply: Mapping[str, Any]) -> _Reply:
    """Replies may gain fields, so take only the known ones."""
    return kind(**{field.name: reply[field.name] for field in fields(kind) if field.name in reply})
