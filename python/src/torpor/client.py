"""The blocking client."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import math
import socket
import struct
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import cast

from ._calls import Calls
from ._exchange import Call, Request, Stream, T, failure, lost, timed_out, unreachable
from ._handles import SandboxHandle, bind
from ._methods import Blocking, implement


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
        # `close` alone does not end the connection while another thread is sending on it.
        if self.sock:
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_RDWR)
        self.close()


def _call(declared: Callable[..., Call[T]]) -> Callable[..., T]:
    def method(self: Client, /, *arguments: object, **options: object) -> T:
        call = declared(self, *arguments, **options)
        if call.through:
            return cast(T, bind(call.through(self.request), self))
        for request in call.requests:
            pieces: list[bytes] = []
            for piece in self._exchange(request):
                (call.sink or pieces.append)(piece)
        return cast(T, bind(call.read(b"".join(pieces)), self))

    return method


def _stream(declared: Callable[..., Stream[T]]) -> Callable[..., Iterator[T]]:
    def method(self: Client, /, *arguments: object, **options: object) -> Iterator[T]:
        stream = declared(self, *arguments, **options)
        for piece in self._exchange(stream.request):
            yield from stream.read(piece)

    return method


@implement(_call, _stream)
class Client(Calls, Blocking):
    """A blocking client for the torpor daemon on this host. Threads may share one client.

    `socket` is the path of the daemon's Unix socket. It defaults to `$TORPOR_SOCKET`, or else to
    /run/torpor/torpor.sock. `timeout` is how many seconds to wait for a reply, in addition to any
    command's own timeout.

    Each call opens its own connection, so a client needs no closing and keeps working after the daemon
    restarts.
    """

    @contextlib.contextmanager
    def sandbox(self, template: str | None = None, **options: object) -> Iterator[SandboxHandle]:
        """Create a sandbox for a `with` block, and kill it when the block ends. See `create`."""
        with self.create(template, **options) as made:
            yield made

    def _exchange(self, request: Request) -> Iterator[bytes]:
        body = request.body
        if isinstance(body, AsyncIterable):
            raise TypeError("pieces that come asynchronously need an AsyncClient")
        connection = _Connection(self.socket, self._timeout_for(request))
        with contextlib.ExitStack() as stack:
            stack.callback(connection.hang_up)
            try:
                connection.connect()
            except OSError as cause:
                raise unreachable(self.socket, cause) from cause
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
                raise timed_out(self.socket) from cause
            except (OSError, http.client.HTTPException) as cause:
                if connection.fault:
                    raise connection.fault from None
                raise lost(self.socket, cause) from cause
        # A refusal may be an OSError too, which the handlers above would take for the connection's.
        raise failure(reply.status, refusal)
