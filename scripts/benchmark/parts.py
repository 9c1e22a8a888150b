"""The measurements. Flows take turns within each, so that a noisy moment harms them alike."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any

from .flows import CubeGuest, Daemon, Guest, Setup, StockGuest, TorporGuest
from .trace import Trace
from .wire import Api, exec_directly
from .workload import USED, Cycle, Workload, averages, bytes_written, evict, timed

GIB = 1 << 30
Result = dict[str, Any]


class Bench:
    def __init__(self, setup: Setup, daemon: Daemon, cycles: int) -> None:
        self.setup, self.daemon, self.cycles = setup, daemon, cycles
        self.template = daemon.build(2 * GIB)
        self.flows: dict[str, Callable[[], Guest]] = {
            "torpor": lambda: TorporGuest(daemon, self.template),
            "stock": lambda: StockGuest(setup, setup.vmm, 2 * GIB),
        }
        if cube := setup.cube:
            self.flows["cube"] = lambda: CubeGuest(setup, cube, 2 * GIB)

    @contextmanager
    def filled(self, flows: dict[str, Callable[[], Guest]]) -> Iterator[dict[str, Workload]]:
        """Every page in use is checked at the end."""
        with ExitStack() as guests:
            loads = {}
            for name, start in flows.items():
                guest = start()
                guests.callback(guest.kill)
                loads[name] = Workload(guest)
            yield loads
            for load in loads.values():
                load.verify()

    def compare(self, loads: dict[str, Workload], cycle: Callable[[Workload], Cycle]) -> Result:
        rounds = [[cycle(load) for load in loads.values()] for _ in range(self.cycles + 1)]
        return {name: averages([each[at] for each in rounds[1:]]) for at, name in enumerate(loads)}

    @cached_property
    def recorded(self) -> tuple[Trace, str]:
        """The trace, and a snapshot that stands for its template."""
        trace = Trace(self.setup.trace)
        origin = TorporGuest(self.daemon, self.daemon.build(trace.memory))
        trace.load(origin.probe)
        snapshot = origin.snapshot()
        origin.kill()
        return trace, snapshot

    def trace(self) -> Result:
        """Five episodes in each flow. An episode's time is the mean of its cycles."""
        (trace, template), setup = self.recorded, self.setup
        flows: dict[str, Callable[[], Guest]] = {
            "torpor": lambda: TorporGuest(self.daemon, template),
            "stock": lambda: StockGuest(setup, setup.vmm, trace.memory),
        }
        if cube := setup.cube:
            flows["cube"] = lambda: CubeGuest(setup, cube, trace.memory)
        episodes: dict[str, list[dict[str, float]]] = {name: [] for name in flows}
        digests = set()
        for name in [*flows] * 5:
            with ExitStack() as guests:
                guest = flows[name]()
                guests.callback(guest.kill)
                if name != "torpor":
                    trace.load(guest.probe)
                guest.pause()
                guest.settle()
                before = bytes_written(setup.dir)
                figures = averages([trace.cycle(guest, number, number + 1) for number in trace.numbers], mean)
                if before is not None:
                    figures["written_bytes"] = (bytes_written(setup.dir) or before) - before
                episodes[name].append(figures)
                digests.add(trace.digest(guest))
        if len(digests) > 1:
            raise SystemExit("bench: the flows' RAM differs after the same episode")
        return {
            name: {key: median(each[key] for each in all) for key in all[0]} for name, all in episodes.items()
        }

    def scaling(self) -> Result:
        """The episode in one sandbox, and in fifty at once."""
        (trace, template), result = self.recorded, {}

        def episode(guest: Guest) -> list[Cycle]:
            return [trace.cycle(guest, number, number + 1) for number in trace.numbers]

        for count in (1, 50):
            with ExitStack() as stack, ThreadPoolExecutor(count) as pool:
                guests = []
                for _ in range(count):
                    guests.append(guest := TorporGuest(self.daemon, template))
                    stack.callback(guest.kill)
                    guest.pause()
                start = time.perf_counter()
                times = [cycle.total for cycles in pool.map(episode, guests) for cycle in cycles]
                rate = len(times) / (time.perf_counter() - start)
            slowest = quantiles(times, n=100, method="inclusive")[-1]
            result[str(count)] = {"cycles_per_s": rate, "p50_ms": median(times), "p99_ms": slowest}
        return result

    def cycle(self) -> Result:
        with self.filled(self.flows) as loads:
            result = self.compare(loads, Workload.cycle)
            result["torpor"]["create_ms"] = self.create()
        for name, start in self.flows.items():
            # From the first byte, so that the merge that gives a sandbox its own base is counted.
            before = bytes_written(self.setup.dir)
            with self.filled({name: start}) as loads:
                for _ in range(self.cycles):
                    loads[name].cycle()
                after = bytes_written(self.setup.dir)
            result[name]["written_bytes"] = None if before is None or after is None else after - before
        return result

    def create(self) -> float:
        """From a snapshot with the same memory in use as the one that the stock flow restores."""
        origin = TorporGuest(self.daemon, self.template)
        origin.probe.write(USED, 1)
        snapshot, expected = origin.snapshot(), origin.probe.hash(USED)
        origin.kill()
        times = []
        for _ in range(self.cycles):
            start = time.perf_counter()
            clone = TorporGuest(self.daemon, snapshot)
            times.append((time.perf_counter() - start) * 1e3)
            if clone.probe.hash(USED) != expected:
                raise SystemExit("bench: a clone's RAM differs from its snapshot's")
            clone.kill()
        return median(times)

    def read_all(self) -> Result:
        with self.filled(self.flows) as loads:
            return self.compare(loads, lambda load: load.cycle(read_all=True))

    def cold(self) -> Result:
        def cycle(load: Workload) -> Cycle:
            evict(load.guest.dir)
            return load.cycle()

        with self.filled(self.flows) as loads:
            return self.compare(loads, cycle)

    def aging(self) -> Result:
        with self.filled({"torpor": self.flows["torpor"]}) as loads:
            cycles = [loads["torpor"].cycle() for _ in range(200)]
        return {
            "early": averages(cycles[9:20]),
            "late": averages(cycles[189:200]),
            "series_ms": [round(cycle.total, 1) for cycle in cycles],
        }

    def large(self) -> Result:
        template = self.daemon.build(8 * GIB)
        flows = {"2 GiB": self.flows["torpor"], "8 GiB": lambda: TorporGuest(self.daemon, template)}
        with self.filled(flows) as loads:
            return self.compare(loads, Workload.cycle)

    def network(self) -> Result:
        """Needs root. The daemon gets a network namespace, so that the host's rules stay as they are."""
        if os.geteuid() != 0:
            return {}
        daemon = Daemon(self.setup, self.setup.vmm, under=["unshare", "--net"])
        try:
            template = daemon.build(2 * GIB)
            flows: dict[str, Callable[[], Guest]] = {
                "none": lambda: TorporGuest(daemon, template),
                "outbound": lambda: TorporGuest(daemon, template, "outbound"),
            }
            with self.filled(flows) as loads:
                return self.compare(loads, Workload.cycle)
        finally:
            daemon.close()

    def concurrent(self) -> Result:
        """Twenty guests each run three cycles at once. The probe spins while it waits for a command."""
        result = {}
        for name in ("torpor", "stock"):
            with (
                self.filled({str(at): self.flows[name] for at in range(20)}) as loads,
                ThreadPoolExecutor(20) as pool,
            ):
                start = time.perf_counter()
                runs = list(pool.map(lambda load: [load.cycle() for _ in range(3)], loads.values()))
                rate = 60 / (time.perf_counter() - start)
            result[name] = averages([cycle for run in runs for cycle in run]) | {"cycles_per_s": rate}
        return result

    def exec_overhead(self) -> Result:
        """On the stand-in, whose guest agent is the real one. The probe has none."""
        daemon = Daemon(self.setup, "sim")
        try:
            view = daemon.api.call("POST", "/v1/sandboxes")
            route, vsock = (
                f"/v1/sandboxes/{view['id']}/exec",
                Path(view["console_socket"]).with_name("vsock.sock"),
            )
            ways = [
                lambda: daemon.api.call("POST", route, {"command": "true"}),
                lambda: exec_directly(vsock, "true"),
            ]
            pairs = [[timed(way) for way in ways] for _ in range(500)]
        finally:
            daemon.close()
        return {
            "torpor": {
                "exec_ms": median(pair[0] for pair in pairs),
                "added_ms": median(a - b for a, b in pairs),
            },
            "direct": {"exec_ms": median(pair[1] for pair in pairs)},
        }

    def paused_fleet(self) -> Result:
        """On the stand-in, since a paused sandbox has no VMM."""
        daemon, result, count = Daemon(self.setup, "sim"), {}, 0

        def add(share: int) -> None:
            api = Api(daemon.socket)
            for _ in range(share):
                api.call("POST", f"/v1/sandboxes/{api.call('POST', '/v1/sandboxes')['id']}/pause")
            api.close()

        def resident() -> int:
            pages = int(Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[1])
            return pages * 4096

        def listing() -> float:
            return median(timed(lambda: daemon.api.fetch("GET", "/v1/sandboxes")) for _ in range(15))

        try:
            for size in (1000, 10_000):
                with ThreadPoolExecutor(4) as pool:
                    list(pool.map(add, [(size - count) // 4] * 4))
                count, after_pausing = size, resident()
                daemon.stop()
                start = time.perf_counter()
                daemon = Daemon(self.setup, "sim", daemon.dir)
                start_ms = (time.perf_counter() - start) * 1e3
                result[str(size)] = {
                    "start_ms": start_ms,
                    "ls_ms": listing(),
                    "rss_bytes": max(after_pausing, resident()),
                }
        finally:
            daemon.close()
        return result


PARTS = [
    Bench.trace,
    Bench.scaling,
    Bench.cycle,
    Bench.read_all,
    Bench.cold,
    Bench.aging,
    Bench.large,
    Bench.network,
    Bench.concurrent,
    Bench.exec_overhead,
    Bench.paused_fleet,
]
