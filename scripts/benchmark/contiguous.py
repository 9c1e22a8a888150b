"""The parts in which the probe has 2 GiB of RAM, and writes long runs of pages."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median

from .bench import GIB, Bench, Flows, Result, medians
from .daemon import Daemon
from .flows import StockFork, StockGuest, TorporGuest
from .host import bytes_written, evict
from .workload import MIB, USED, Cycle, Workload, averages, timed


@contextmanager
def filled(flows: Flows) -> Iterator[dict[str, Workload]]:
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


def compare(bench: Bench, loads: dict[str, Workload], cycle: Callable[[Workload], Cycle]) -> Result:
    rounds = [[cycle(load) for load in loads.values()] for _ in range(bench.cycles + 1)]
    return {name: averages([each[at] for each in rounds[1:]]) for at, name in enumerate(loads)}


def cycle(bench: Bench) -> Result:
    with filled(bench.contiguous) as loads:
        result = compare(bench, loads, Workload.cycle)
        result["torpor"]["create_ms"] = create(bench)
    for name, start in bench.contiguous.items():
        # From the first byte, so that the merge that gives a sandbox its own base is counted.
        before = bytes_written(bench.setup.dir)
        with filled({name: start}) as loads:
            for _ in range(bench.cycles):
                loads[name].cycle()
            after = bytes_written(bench.setup.dir)
        result[name]["written_bytes"] = None if before is None or after is None else after - before
    return result


def used_snapshot(bench: Bench) -> tuple[str, int]:
    """Gives a snapshot of the guest with its memory in use, and the hash of that memory."""
    origin = TorporGuest(bench.daemon, bench.template)
    origin.probe.write(USED, 1)
    snapshot, expected = origin.snapshot(), origin.probe.hash(USED)
    origin.kill()
    return snapshot, expected


def create(bench: Bench) -> float:
    """From a snapshot with the same memory in use as the one that the stock flow restores."""
    snapshot, expected = used_snapshot(bench)
    times = []
    for _ in range(bench.cycles):
        start = time.perf_counter()
        clone = TorporGuest(bench.daemon, snapshot)
        times.append((time.perf_counter() - start) * 1e3)
        if clone.probe.hash(USED) != expected:
            raise SystemExit("bench: a clone's RAM differs from its snapshot's")
        clone.kill()
    return median(times)


def read_all(bench: Bench) -> Result:
    with filled(bench.contiguous) as loads:
        return compare(bench, loads, lambda load: load.cycle(read_all=True))


def cold(bench: Bench) -> Result:
    def cycle(load: Workload) -> Cycle:
        evict(load.guest.dir)
        return load.cycle()

    with filled(bench.contiguous) as loads:
        return compare(bench, loads, cycle)


def aging(bench: Bench) -> Result:
    with filled({"torpor": bench.contiguous["torpor"]}) as loads:
        cycles = [loads["torpor"].cycle() for _ in range(200)]
    return {
        "early": averages(cycles[9:20]),
        "late": averages(cycles[189:200]),
        "series_ms": [round(cycle.total, 1) for cycle in cycles],
    }


def large(bench: Bench) -> Result:
    template = bench.daemon.build(8 * GIB)
    flows = {"2 GiB": bench.contiguous["torpor"], "8 GiB": lambda: TorporGuest(bench.daemon, template)}
    with filled(flows) as loads:
        return compare(bench, loads, Workload.cycle)


def network(bench: Bench) -> Result:
    """Needs root. The daemon gets a network namespace, so that the host's rules stay as they are."""
    if os.geteuid() != 0:
        return {}
    daemon = Daemon(bench.setup, bench.setup.vmm, under=["unshare", "--net"])
    try:
        template = daemon.build(2 * GIB)
        flows: Flows = {
            "none": lambda: TorporGuest(daemon, template),
            "outbound": lambda: TorporGuest(daemon, template, "outbound"),
        }
        with filled(flows) as loads:
            return compare(bench, loads, Workload.cycle)
    finally:
        daemon.close()


def concurrent(bench: Bench) -> Result:
    """Twenty guests each run three cycles at once."""
    result = {}
    for name in ("torpor", "stock"):
        with (
            filled({str(at): bench.contiguous[name] for at in range(20)}) as loads,
            ThreadPoolExecutor(20) as pool,
        ):
            start = time.perf_counter()
            runs = list(pool.map(lambda load: [load.cycle() for _ in range(3)], loads.values()))
            rate = 60 / (time.perf_counter() - start)
        result[name] = averages([cycle for run in runs for cycle in run]) | {"cycles_per_s": rate}
    return result


def early_resume(bench: Bench) -> Result:
    """A resume straight after a pause of 300 MiB of fresh pages, and one after its background work."""
    pages, digests = USED[: 300 * MIB], set()
    samples: dict[str, list[dict[str, float]]] = {"early": [], "late": []}
    for name in [*samples] * bench.rounds:
        guest = TorporGuest(bench.daemon, bench.template)
        guest.probe.write(pages, 1)
        digests.add(guest.probe.hash(pages))
        figures = {"pause_ms": timed(guest.pause)}
        if name == "late":
            figures["after_reply_ms"] = timed(guest.settle)
        samples[name].append(figures | {"resume_ms": timed(guest.resume)})
        digests.add(guest.probe.hash(pages))
        guest.kill()
    if len(digests) > 1:
        raise SystemExit("bench: a guest's RAM changed across a pause")
    return medians(samples)


def forks(bench: Bench) -> Result:
    """A hundred guests start from one snapshot, in waves of ten. A wave ends when all of it has answered.

    torpor's guests all run until the end. The stock flow's each hold a copy of the memory in use, so they
    are ended after each wave, which is not timed.
    """
    snapshot, expected = used_snapshot(bench)
    with ExitStack() as until_end:
        origin = StockGuest(bench.setup, bench.setup.vmm, 2 * GIB)
        until_end.callback(origin.kill)
        origin.probe.write(USED, 1)
        origin.pause()
        flows: Flows = {
            "torpor": lambda: TorporGuest(bench.daemon, snapshot),
            "stock": lambda: StockFork(bench.setup, origin),
        }
        totals = dict.fromkeys(flows, 0.0)
        for name in [*flows] * 10:
            with ExitStack() as until_next_wave:
                start = time.perf_counter()
                with ThreadPoolExecutor(10) as pool:
                    wave = [pool.submit(flows[name]) for _ in range(10)]
                totals[name] += (time.perf_counter() - start) * 1e3
                for fork in wave:
                    if not fork.exception():
                        (until_end if name == "torpor" else until_next_wave).callback(fork.result().kill)
                guests = [fork.result() for fork in wave]
                if guests[-1].probe.hash(USED) != expected:
                    raise SystemExit("bench: a fork's RAM differs from its snapshot's")
    return {name: {"all_answer_ms": total} for name, total in totals.items()}
