"""Talking to a daemon, a VMM or the probe guest over a Unix socket."""

import http.client
import json
import os
import socket
import time
from pathlib import Path
from typing import Any


def connect(path: Path, wait: float = 0) -> socket.socket:
    """Connects, however long the path is, trying for `wait` seconds while nothing listens."""
    deadline = time.monotonic() + wait
    directory = os.open(path.parent, os.O_PATH)
    try:
        while True:
            stream = socket.socket(socket.AF_UNIX)
            try:
                stream.connect(f"/proc/self/fd/{directory}/{path.name}")
            except (FileNotFoundError, ConnectionRefusedError):
                stream.close()
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.0001)
            else:
                stream.settimeout(600)
                return stream
    finally:
        os.close(directory)


class Api:
    """One kept-alive HTTP connection."""

    def __init__(self, path: Path) -> None:
        self.http = http.client.HTTPConnection("localhost")
        self.http.sock = connect(path, wait=60)

    def call(self, method: str, path: str, body: object = None) -> Any:
        return json.loads(self.fetch(method, path, body) or b"null")

    def fetch(self, method: str, path: str, body: object = None) -> bytes:
        self.http.request(method, path, b"" if body is None else json.dumps(body).encode())
        reply = self.http.getresponse()
        data = reply.read()
        if reply.status >= 300:
            raise RuntimeError(f"{method} {path}: {reply.status} {data.decode()}")
        return data

    def close(self) -> None:
        self.http.close()


def ask_agent(vsock: Path, operation: object, last: bytes) -> None:
    """Sends a request in the guest agent's own protocol, and reads until a frame starts with `last`."""
    with connect(vsock) as stream, stream.makefile("rb") as replies:
        stream.sendall(b"CONNECT 1024\n")
        replies.readline()
        frame = b"M" + json.dumps({"version": 1, "operation": operation}).encode()
        stream.sendall(len(frame).to_bytes(4) + frame)
        while not (reply := replies.read(int.from_bytes(replies.read(4)))).startswith(last):
            if not reply or reply.startswith(b'M{"refused"'):
                raise RuntimeError(f"the guest agent refused: {reply!r}")
        # An end mark says that the reply has arrived.
        stream.sendall((1).to_bytes(4) + b".")


def read_directly(vsock: Path, path: str) -> None:
    """Reads a file with no daemon between, and discards it."""
    ask_agent(vsock, {"file": {"action": "read", "path": path}}, b'M"done"')


def exec_directly(vsock: Path, command: str) -> None:
    """Runs a command with no daemon between."""

    def ask(request: object, last: bytes) -> None:
        ask_agent(vsock, {"process": request}, last)

    id, exec = os.urandom(8).hex(), {"command": command, "env": {}, "stdin": False}
    ask({"start": {"id": id, "exec": exec, "is_awaited": True, "is_tethered": True}}, b'M{"process"')
    ask({"act": [id, {"read": {"offset": 0, "follow": True, "is_owner": True}}]}, b'M{"exited"')


class Probe:
    """The guest of scripts/probe. Pages are 4 KiB."""

    def __init__(self, path: Path) -> None:
        self.stream = connect(path)
        self.answers = self.stream.makefile("rb")

    def ask(self, line: str) -> int:
        self.stream.sendall(line.encode() + b"\n")
        return int(self.answers.readline(), 16)

    def write(self, pages: range, seed: int) -> None:
        self.ask(f"w {pages.start:x} {len(pages):x} {seed:x}")

    def hash(self, pages: range) -> int:
        return self.ask(f"h {pages.start:x} {len(pages):x}")

    def close(self) -> None:
        self.answers.close()
        self.stream.close()
