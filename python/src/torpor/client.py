"""The daemon's API, over its Unix socket."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import math
import os
import socket
import struct
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Concatenate, ParamSpec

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


class _Connection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float | None) -> None:
        super().__init__("torpor")
        self._path, self._patience = path, timeout
        #: What the body of a duplex request has raised.
        self.fault: Exception | None = None

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        # With a timeout of Python's, a connect fails at once while the daemon's backlog is full.
        # With the kernel's, it waits its turn.
        limit = struct.pack("ll", math.ceil(self._patience or 0), 0)
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        self.sock.settimeout(None)
        self.sock.connect(self._path)
        self.sock.settimeout(self._patience)

    def begin_duplex(self, request: Request, pieces: Iterable[bytes]) -> None:
        self.putrequest(request.method, request.path)
        self.putheader("Transfer-Encoding", "chunked")
        self.endheaders()
        threading.Thread(target=self._feed, args=(self.sock, pieces), daemon=True).start()

    def _feed(self, to: socket.socket, pieces: Iterable[bytes]) -> None:
        try:
            for piece in itertools.chain(filter(None, pieces), [b""]):
                try:
                    to.sendall(b"%x\r\n%b\r\n" % (len(piece), piece))
                except OSError:
                    return  # The reply says why.
        except Exception as fault:
            self.fault = fault
            with contextlib.suppress(OSError):
                to.shutdown(socket.SHUT_RDWR)

    def hang_up(self) -> None:
        # Closing alone would not do that while another thread is sending.
        if self.sock:
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_RDWR)
        self.close()


def _call(make: Callable[_P, Call[T]]) -> Callable[Concatenate[Client, _P], T]:
    def method(self: Client, /, *arguments: _P.args, **options: _P.kwargs) -> T:
        call = make(*arguments, **options)
        if call.through:
            return call.through(self.request)
        return call.read([b"".join(self._exchange(request)) for request in call.requests][-1])

    return described_as(method, make)


def _stream(make: Callable[_P, Stream[T]]) -> Callable[Concatenate[Client, _P], Iterator[T]]:
    def method(self: Client, /, *arguments: _P.args, **options: _P.kwargs) -> Iterator[T]:
        stream = make(*arguments, **options)
        for piece in self._exchange(stream.request):
            yield from stream.read(piece)

    return described_as(method, make)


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

    @contextlib.contextmanager
    def sandbox(self, template: str | None = None, **options: object) -> Iterator[Sandbox]:
        """Create a sandbox, and kill it as the block ends."""
        made = self.create(template, **options)
        try:
            yield made
        finally:
            self.kill(made.id)

    def _exchange(self, request: Request) -> Iterator[bytes]:
        body = request.body
        if isinstance(body, AsyncIterable):
            raise TypeError("pieces that come asynchronously need an AsyncClient")
        timeout = None if request.wait is None else self.timeout + request.wait
        connection = _Connection(self.socket, timeout)
        with contextlib.ExitStack() as stack:
            stack.callback(connection.hang_up)
            try:
                connection.connect()
            except OSError as cause:
                raise unreachable(self.socket, cause, is_denied=isinstance(cause, PermissionError)) from cause
            try:
                if request.is_duplex:
                    connection.begin_duplex(request, [body] if isinstance(body, bytes) else body or [])
                else:
                    connection.request(request.method, request.path, body)
                reply = connection.getresponse()
                if reply.status < http.client.MULTIPLE_CHOICES:
                    # Only a whole read notices that a reply of a stated length was cut short.
                    yield from iter(reply.read1, b"") if reply.chunked else [reply.read()]
                    return
                refusal = reply.read()
            except TimeoutError as cause:
                raise TransportError(f"timed out waiting for the daemon at {self.socket}") from cause
            except (OSError, http.client.HTTPException) as cause:
                if connection.fault:
                    raise connection.fault from None
                raise TransportError(f"lost the daemon at {self.socket}: {cause}") from cause
        # A refusal may be an OSError too, which the handlers above would take for the connection's.
        raise failure(reply.status, refusal)
