"""One request on asyncio. Its reply is read while its body is sent, which HTTP libraries do not offer."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator

import h11

from ._exchange import Request, failure, in_turn, lost, timed_out, unreachable


async def exchange(socket: str, request: Request, timeout: float | None) -> AsyncGenerator[bytes, None]:
    try:
        reader, writer = await asyncio.open_unix_connection(socket, limit=1 << 20)
    except OSError as cause:
        raise unreachable(socket, cause) from cause
    http, status, refusal = h11.Connection(h11.CLIENT), 0, b""
    sending = asyncio.ensure_future(_send(http, writer, request, timeout))
    try:
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                # The daemon replies only after an upload, so the timeout does not apply during one.
                is_uploading = not isinstance(request.body, bytes | None) and not sending.done()
                try:
                    http.receive_data(await asyncio.wait_for(reader.read(1 << 20), timeout))
                except asyncio.TimeoutError:
                    if not is_uploading:
                        raise
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif not isinstance(event, h11.Data):
                raise ConnectionResetError("it hung up")
            elif status < 300:
                yield bytes(event.data)
            else:
                refusal += event.data
    except asyncio.TimeoutError as cause:
        raise timed_out(socket) from cause
    except (OSError, h11.ProtocolError) as cause:
        if sending.done():
            sending.result()
        raise lost(socket, cause) from cause
    finally:
        sending.cancel()
        writer.transport.abort()
    if status >= 300:
        raise failure(status, refusal)


async def _send(
    http: h11.Connection, writer: asyncio.StreamWriter, request: Request, timeout: float | None
) -> None:
    """Send the request. If its body raises, disconnect, so that the daemon discards the partial body."""
    body = request.body or b""
    length = (
        ("Content-Length", str(len(body))) if isinstance(body, bytes) else ("Transfer-Encoding", "chunked")
    )
    try:
        head = h11.Request(method=request.method, target=request.path, headers=[("Host", "torpor"), length])
        writer.write(http.send(head))
        async for piece in in_turn(body):
            if piece:
                writer.write(http.send(h11.Data(piece)))
                try:
                    await asyncio.wait_for(writer.drain(), timeout)
                except (OSError, asyncio.TimeoutError):
                    return  # The reply says why.
        writer.write(http.send(h11.EndOfMessage()))
    except Exception:
        writer.transport.abort()
        raise
