"""What a guest is given to remember: four cells of RAM and disk, each filled from a seed."""

import hashlib
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmark.wire import Api, Probe

Content = tuple[int, ...]
"""The seed of each cell. With 0, a file is missing and pages are zeros."""

BLANK: Content = (0, 0, 0, 0)
SEEDS = range(32)
ODD, WORD = 0x2545F4914F6CDD1D, 2**64 - 1


class Breach(Exception):
    """torpor did not keep its promise."""


@dataclass(frozen=True)
class File:
    path: str
    size: int
    on_disk: bool = False
    """It is then read past the guest's cache."""
    synced: bool = False
    """Without this, only torpor can make the file durable."""

    def line(self, seed: int) -> str:
        return hashlib.sha512(f"{self.path} {seed}".encode()).hexdigest()[1:]

    def write(self, seed: int) -> str:
        copy = f"dd of={self.path}.new bs={self.size} count=1 iflag=fullblock" + self.synced * " conv=fsync"
        change = f"yes {self.line(seed)} | {copy} && mv {self.path}.new {self.path}"
        return (change if seed else f"rm -f {self.path}") + self.synced * " && sync /"

    def read(self) -> str:
        return f"dd if={self.path} bs={self.size}{self.on_disk * ' iflag=direct'} | md5sum"

    def digest(self, seed: int) -> str:
        return hashlib.md5(
            (self.line(seed) + "\n").encode() * (self.size // 128) if seed else b""
        ).hexdigest()


@cache
def probe_digest(pages: range, seed: int) -> str:
    """As scripts/probe/probe.c fills and hashes."""
    total = 0
    for word in range(pages.start * 512, pages.stop * 512):
        total = (((total << 23 | total >> 41) ^ seed * (word * ODD | 1)) * ODD + 1) & WORD
    return f"{total:x}"


@dataclass(frozen=True)
class Guest:
    """The cells are the files, and then the regions, which the probe on the console serves."""

    files: tuple[File, ...] = ()
    regions: tuple[range, ...] = ()

    def write(self, api: Api, route: str, cells: tuple[int, ...], seed: int) -> None:
        """Changes the cells in order, each in one step. This wakes the sandbox, as `read` does."""
        count = len(self.files)
        if commands := [self.files[cell].write(seed) for cell in cells if cell < count]:
            run(api, route, " && ".join(commands))
        if self.regions:
            with console(api, route) as probe:
                for cell in cells[len(commands) :]:
                    probe.write(self.regions[cell - count], seed)

    def read(self, api: Api, route: str) -> list[str]:
        found = []
        if self.files:
            found += run(api, route, "; ".join(file.read() for file in self.files)).split()[::2]
        if self.regions:
            with console(api, route) as probe:
                found += [f"{probe.hash(pages):x}" for pages in self.regions]
        return found

    def digests(self, content: Content) -> list[str]:
        files = [file.digest(seed) for file, seed in zip(self.files, content, strict=False)]
        return files + list(map(probe_digest, self.regions, content[len(files) :]))


def run(api: Api, route: str, command: str) -> str:
    reply = api.call("POST", route + "/exec", {"command": command})
    if reply["exit_code"]:
        raise Breach(f"a command failed in {route}: {reply}")
    return str(reply["stdout"])


def console(api: Api, route: str) -> "closing[Probe]":
    return closing(Probe(Path(api.call("POST", route + "/resume")["console_socket"])))


REGIONS = tuple(range(first, first + 32) for first in (4096, 4128, 5000, 7000))
PROBE = Guest(regions=REGIONS)
STAND_IN = Guest((File("a", 4096), File("b", 4096)), REGIONS[:2])
SIZE = 256 << 10
LINUX = Guest(
    (
        File("/dev/shm/a", SIZE),
        File("/dev/shm/b", SIZE),
        File("/a", SIZE, on_disk=True, synced=True),
        File("/b", SIZE, on_disk=True),
    )
)
SYNCED, UNSYNCED = 2, 3
"""The cells of `LINUX` that are on its disk."""
