"""Records which pages of a Linux guest each step of an episode writes. Run it through scripts/bench."""

import argparse
import json
import os
import tempfile
import zlib
from array import array
from pathlib import Path

from .daemon import Daemon, Sandbox, Setup
from .linux import commands

PAGE = 4096


def runs(pages: set[int]) -> list[int]:
    """Each run's distance from the end of the one before, and then its length."""
    numbers, end = [], -1
    for page in sorted(pages):
        if page != end:
            numbers += [page - max(end, 0), 0]
        numbers[-1], end = numbers[-1] + 1, page + 1
    return numbers


class Ram:
    """Of a running VMM, with up to 3 GiB."""

    def __init__(self, pid: int) -> None:
        self.process = Path(f"/proc/{pid}")
        mapping = next(
            line for line in (self.process / "maps").read_text().splitlines() if line.endswith(".mem")
        )
        self.start, self.end = (int(address, 16) for address in mapping.split()[0].split("-"))

    def anonymous(self) -> set[int]:
        with (self.process / "pagemap").open("rb") as pagemap:
            entries = array(
                "Q", os.pread(pagemap.fileno(), (self.end - self.start) // 512, self.start // 512)
            )
        return {page for page, entry in enumerate(entries) if entry >> 62 and not entry >> 61 & 1}

    def sums(self, pages: set[int]) -> dict[int, int]:
        with (self.process / "mem").open("rb") as memory:
            return {
                page: zlib.crc32(os.pread(memory.fileno(), PAGE, self.start + page * PAGE)) for page in pages
            }


def record(daemon: Daemon, episode: list[str]) -> dict[str, object]:
    sandbox, steps = Sandbox(daemon), []
    [path] = sandbox.dir.glob("vm/*.mem")
    with path.open("rb") as base:
        sums = dict(enumerate(map(zlib.crc32, iter(lambda: base.read(PAGE), b""))))
    in_use = {page for page, found in sums.items() if found != zlib.crc32(bytes(PAGE))}
    for command in episode:
        ram = Ram(sandbox.post("resume")["vmm_pid"])
        laid = ram.anonymous()
        sandbox.run(command)
        now = ram.sums(ram.anonymous())
        changed = {page for page, found in now.items() if found != sums[page]}
        steps.append({"changed": runs(changed), "rewritten": runs(now.keys() - laid - changed)})
        sums |= now
        sandbox.pause()
    return {"vmm": daemon.health["vmm"], "pages": len(sums), "in_use": runs(in_use), "steps": steps}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench record", description="Prints the trace, as JSON.")
    parser.add_argument("--torpor", type=lambda path: Path(path).absolute())
    parser.add_argument("--vmm", default="qemu")
    parser.add_argument("episode", type=Path, help="a file with one command to a line")
    options = parser.parse_args()
    episode = commands(options.episode)
    with tempfile.TemporaryDirectory(prefix="torpor-trace") as scratch:
        daemon = Daemon(Setup(options.torpor, options.vmm, None, Path(), Path(scratch)), options.vmm)
        try:
            daemon.build_debian()
            print(json.dumps(record(daemon, episode), separators=(",", ":")))
        finally:
            daemon.close()


main()
