"""What the parts of one run share. Flows take turns within a part, so that noise harms them alike."""

from collections.abc import Callable
from functools import cached_property
from statistics import median
from typing import Any

from .daemon import Daemon, Setup
from .flows import CubeGuest, Guest, StockGuest, TorporGuest

GIB = 1 << 30
Result = dict[str, Any]
Flows = dict[str, Callable[[], Guest]]


class Bench:
    def __init__(self, setup: Setup, daemon: Daemon, cycles: int, linux_vmm: str) -> None:
        self.setup, self.daemon, self.cycles, self.linux_vmm = setup, daemon, cycles, linux_vmm
        # This is how often a part repeats a measurement that takes seconds to prepare.
        self.rounds = min(cycles, 5)

    @cached_property
    def template(self) -> str:
        """The contiguous guest, before it has written anything."""
        return self.daemon.build(2 * GIB)

    def flows(self, template: str, memory: int) -> Flows:
        """torpor starts from `template`, and the others boot a probe with as much memory."""
        flows: Flows = {
            "torpor": lambda: TorporGuest(self.daemon, template),
            "stock": lambda: StockGuest(self.setup, self.setup.vmm, memory),
        }
        if cube := self.setup.cube:
            flows["cube"] = lambda: CubeGuest(self.setup, cube, memory)
        return flows

    @cached_property
    def contiguous(self) -> Flows:
        return self.flows(self.template, 2 * GIB)


def medians(samples: dict[str, list[dict[str, float]]]) -> Result:
    """Takes the median of each figure of each flow."""
    return {name: {key: median(each[key] for each in all) for key in all[0]} for name, all in samples.items()}
