"""Replaying, at full speed, the pages that a real episode wrote."""

import json
from collections.abc import Iterator
from pathlib import Path

from .daemon import Daemon
from .flows import Guest, TorporGuest
from .wire import Probe
from .workload import Cycle, timed

OWN_PAGES = 4096
"""The probe's. A trace's pages come after them."""


def runs(numbers: list[int]) -> Iterator[range]:
    end = OWN_PAGES
    for gap, length in zip(numbers[::2], numbers[1::2], strict=True):
        end += gap + length
        yield range(end - length, end)


class Trace:
    def __init__(self, path: Path, is_compressible: bool = False) -> None:
        self.changed = 2 if is_compressible else 1
        recorded = json.loads(path.read_text())
        self.pages = range(OWN_PAGES, OWN_PAGES + recorded["pages"])
        self.memory = self.pages.stop * 4096
        self.steps = [[(run, True) for run in runs(recorded["in_use"])]]
        for step in recorded["steps"]:
            self.steps.append([(run, kind == "changed") for kind in step for run in runs(step[kind])])
        self.numbers = range(1, len(self.steps))

    def load(self, probe: Probe) -> None:
        """Gives a new probe the trace, and as much memory in use as the template had."""
        for run, changes in (run for step in self.steps for run in step):
            probe.ask(f"a {run.start:x} {len(run):x} {self.changed if changes else 0:x}")
        self.replay(probe, 0)

    def template(self, daemon: Daemon) -> str:
        """Gives a snapshot of a loaded probe, which stands for the recorded guest's template."""
        origin = TorporGuest(daemon, daemon.build(self.memory))
        self.load(origin.probe)
        snapshot = origin.snapshot()
        origin.kill()
        return snapshot

    def replay(self, probe: Probe, number: int) -> None:
        first = sum(len(step) for step in self.steps[:number])
        probe.ask(f"r {first:x} {len(self.steps[number]):x} {number + 1:x}")

    def cycle(self, guest: Guest, number: int) -> Cycle:
        resume, step = timed(guest.resume), timed(lambda: self.replay(guest.probe, number))
        return Cycle(resume, step, timed(guest.pause), timed(guest.settle))

    def run(self, guest: Guest) -> list[Cycle]:
        return [self.cycle(guest, number) for number in self.numbers]

    def digest(self, probe: Probe) -> int:
        return probe.hash(self.pages)
