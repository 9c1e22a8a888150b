"""The parts in which the probe replays the recorded episode."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import mean, median, quantiles

from .bench import Bench, Result, medians
from .daemon import Daemon
from .flows import TorporGuest, UnpausedGuest
from .host import busy_ms, bytes_written
from .trace import Trace
from .workload import averages, timed


def trace(bench: Bench) -> Result:
    """Five episodes in each flow. An episode's time is the mean of its cycles."""
    episode = Trace(bench.setup.trace)
    template = episode.template(bench.daemon)
    flows = bench.flows(template, episode.memory)
    flows["unpaused"] = lambda: UnpausedGuest(bench.daemon, template)
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in flows}
    digests = set()
    for name in [*flows] * 5:
        with ExitStack() as guests:
            guest = flows[name]()
            guests.callback(guest.kill)
            if not isinstance(guest, TorporGuest):
                episode.load(guest.probe)
            guest.pause()
            guest.settle()
            # Counting bytes syncs, so the CPU time includes the episode's own writeback and no other.
            before, busy = bytes_written(bench.setup.dir), busy_ms()
            figures = averages(episode.run(guest), mean)
            after = bytes_written(bench.setup.dir)
            figures["cpu_ms"] = (busy_ms() - busy) / len(episode.numbers)
            if before is not None and after is not None:
                figures["written_bytes"] = after - before
            samples[name].append(figures)
            guest.resume()
            digests.add(episode.digest(guest.probe))
    check(digests)
    result = medians(samples)
    for name in flows.keys() - {"unpaused"}:
        result[name]["added_cpu_ms"] = result[name]["cpu_ms"] - result["unpaused"]["cpu_ms"]
    return result


def scaling(bench: Bench) -> Result:
    """The episode in fifty sandboxes at once, and in one alone, twice before them and twice after."""
    episode = Trace(bench.setup.trace)
    template = episode.template(bench.daemon)
    samples: dict[str, list[dict[str, float]]] = {"1": [], "50": []}
    for count in (1, 1, 50, 1, 1):
        with ExitStack() as stack, ThreadPoolExecutor(count) as pool:
            guests = []
            for _ in range(count):
                guests.append(guest := TorporGuest(bench.daemon, template))
                stack.callback(guest.kill)
                guest.pause()
                guest.settle()
            start = time.perf_counter()
            times = [cycle.total for cycles in pool.map(episode.run, guests) for cycle in cycles]
            rate = len(times) / (time.perf_counter() - start)
        slowest = quantiles(times, n=100, method="inclusive")[-1]
        samples[str(count)].append({"cycles_per_s": rate, "p50_ms": median(times), "p99_ms": slowest})
    return medians(samples)


def packed(bench: Bench) -> Result:
    """The resume after the episode, in a daemon that has packed the sandbox and in one that has not.

    The probe writes data that compresses here, as a real guest's does.
    """
    episode, digests = Trace(bench.setup.trace, is_compressible=True), set()
    with closing(Daemon(bench.setup, bench.setup.vmm, packs=True)) as packer:
        daemons = {"packed": packer, "unpacked": bench.daemon}
        templates = {name: episode.template(daemon) for name, daemon in daemons.items()}
        samples: dict[str, list[dict[str, float]]] = {name: [] for name in daemons}
        for name in [*daemons] * bench.rounds:
            guest = TorporGuest(daemons[name], templates[name])
            for number in episode.numbers:
                # Resuming at once leaves no time to pack before the episode is over.
                guest.pause()
                guest.resume()
                episode.replay(guest.probe, number)
            if name == "packed":
                guest.pause_until_packed()
            else:
                guest.pause()
            guest.settle()
            held = guest.sizes()["exclusive_bytes"]
            samples[name].append({"resume_ms": timed(guest.resume), "held_bytes": held})
            digests.add(episode.digest(guest.probe))
            guest.kill()
    check(digests)
    return medians(samples)


def check(digests: set[int]) -> None:
    if len(digests) > 1:
        raise SystemExit("bench: the flows' RAM differs after the same episode")
