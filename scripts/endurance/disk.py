"""A disk with a volatile write cache, served to QEMU over NBD."""

import os
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path
from random import Random

READ, WRITE, DISCONNECT, FLUSH = range(4)
EXPORT_NAME, UNSUPPORTED, HAS_FLAGS, CAN_FLUSH = 1, 2**31 + 1, 1, 4
OPTION_REPLY, REPLY = 0x3E889045565A9, 0x67446698
BLOCK = 4096


class Disk:
    """Serves one boot. A write can be undone until a flush follows it."""

    def __init__(self, image: Path, address: Path) -> None:
        self.image = os.open(image, os.O_RDWR)
        self.unflushed: list[tuple[int, bytes, bytes]] = []
        self.powered = True
        address.unlink(missing_ok=True)
        self.listener = socket.create_server(str(address), family=socket.AF_UNIX)
        self.lock = threading.Lock()
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self) -> None:
        with suppress(OSError, struct.error), self.listener.accept()[0] as peer, peer.makefile("rb") as asked:
            peer.sendall(b"NBDMAGICIHAVEOPT\0\1")
            asked.read(4)
            while True:
                _, option, length = struct.unpack(">QII", asked.read(16))
                asked.read(length)
                if option == EXPORT_NAME:
                    break
                peer.sendall(struct.pack(">QIII", OPTION_REPLY, option, UNSUPPORTED, 0))
            peer.sendall(struct.pack(">QH124x", os.fstat(self.image).st_size, HAS_FLAGS | CAN_FLUSH))
            while True:
                _, _, command, cookie, offset, length = struct.unpack(">IHHQQI", asked.read(28))
                data = asked.read(length) if command == WRITE else b""
                with self.lock:
                    if not self.powered or command == DISCONNECT:
                        return
                    answer = self.obey(command, offset, length, data)
                peer.sendall(struct.pack(">IIQ", REPLY, 0, cookie) + answer)

    def obey(self, command: int, offset: int, length: int, data: bytes) -> bytes:
        if command == READ:
            return os.pread(self.image, length, offset)
        if command == WRITE:
            self.unflushed.append((offset, os.pread(self.image, length, offset), data))
            os.pwrite(self.image, data, offset)
        elif command == FLUSH:
            self.unflushed.clear()
        return b""

    def cut(self, random: Random, kept: float) -> int:
        """Undoes the unflushed writes, sparing each block with the chance `kept`. Gives the bytes lost."""
        dropped = 0
        with self.lock:
            self.powered = False
        for offset, old, _ in reversed(self.unflushed):
            os.pwrite(self.image, old, offset)
        for offset, _, new in self.unflushed:
            for start in range(0, len(new), BLOCK):
                block = new[start : start + BLOCK]
                if random.random() < kept:
                    os.pwrite(self.image, block, offset + start)
                else:
                    dropped += len(block)
        self.listener.close()
        os.close(self.image)
        return dropped
