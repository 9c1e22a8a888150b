"""A Ray cluster on this machine, whose nodes each have a daemon."""

import contextlib
import ctypes
import os
import secrets
import signal
import socket
import socketserver
import struct
import subprocess
import threading
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000
ENV = {
    "PYTHONPATH": f"{Path(__file__).parents[1]}/src",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
}


@contextlib.contextmanager
def own_network():
    """Ray asks the clouds' metadata services where it is, whatever it is told. Here it can reach nothing."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outer:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip(f"cannot make a network namespace for Ray: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outer.fileno(), CLONE_NEWNET) == 0


class Fuse:
    """Burns down as each request that changes or exports a sandbox is sent, and again as it is answered."""

    def __init__(self):
        self.left, self.blow = None, None

    def burn(self, tap):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                self.left = None
                self.blow(tap)
                return True
        return False


class Tap(socketserver.ThreadingUnixStreamServer):
    """Stands between an actor and its daemon."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, daemon, fuse):
        super().__init__(str(daemon.dir / "tap.sock"), None)
        self.daemon, self.fuse = daemon, fuse
        self.actor = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def kill_actor(self):
        os.kill(self.actor, signal.SIGKILL)

    def finish_request(self, actor, _):
        self.actor = struct.unpack("3i", actor.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        line = actor.recv(200, socket.MSG_PEEK).partition(b"\r")[0]
        counts = b"/export" in line or not line.startswith(b"GET")
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as daemon:
            if counts and self.fuse.burn(self):
                return
            daemon.connect(self.daemon.socket)
            threading.Thread(target=pump, args=(actor, daemon), daemon=True).start()
            daemon.recv(1, socket.MSG_PEEK)
            if not (counts and self.fuse.burn(self)):
                pump(daemon, actor)


def pump(source, sink):
    with contextlib.suppress(OSError):
        while piece := source.recv(1 << 16):
            sink.sendall(piece)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
