"""What each guest does, and the check that its RAM survives."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median

from .flows import Guest

MIB = 256  # pages
USED = range(16 * MIB, (16 + 340) * MIB)
STEP = 16 * MIB
SLICES = [range(start, min(start + STEP, USED.stop)) for start in range(USED.start, USED.stop, STEP)]


def timed(work: Callable[[], object]) -> float:
    """In milliseconds."""
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


@dataclass(frozen=True)
class Cycle:
    resume: float
    step: float
    pause: float
    settle: float

    @property
    def total(self) -> float:
        return self.resume + self.step + self.pause


def averages(cycles: list[Cycle], average: Callable[[Iterable[float]], float] = median) -> dict[str, float]:
    return {
        "resume_ms": average(cycle.resume for cycle in cycles),
        "step_ms": average(cycle.step for cycle in cycles),
        "pause_ms": average(cycle.pause for cycle in cycles),
        "cycle_ms": average(cycle.total for cycle in cycles),
        "after_reply_ms": average(cycle.settle for cycle in cycles),
    }


class Workload:
    """Fills a running guest, and leaves it paused."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.count = 0
        guest.probe.write(USED, 1)
        self.hashes = [guest.probe.hash(pages) for pages in SLICES]
        guest.pause()
        guest.settle()

    def cycle(self, read_all: bool = False) -> Cycle:
        """Each step overwrites the next whole slice."""
        guest, index = self.guest, self.count % (len(USED) // STEP)
        self.count += 1

        def step() -> None:
            if read_all:
                self.check()
            guest.probe.write(SLICES[index], self.count + 1)

        resume, stepped = timed(guest.resume), timed(step)
        self.hashes[index] = guest.probe.hash(SLICES[index])
        return Cycle(resume, stepped, timed(guest.pause), timed(guest.settle))

    def check(self) -> None:
        if [self.guest.probe.hash(pages) for pages in SLICES] != self.hashes:
            raise SystemExit(f"bench: {type(self.guest).__name__}'s RAM changed by cycle {self.count}")

    def verify(self) -> None:
        self.guest.resume()
        self.check()
        self.guest.pause()
        self.guest.settle()
