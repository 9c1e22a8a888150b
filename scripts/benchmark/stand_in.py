"""The parts that measure the daemon on the stand-in VMM."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from .bench import Bench, Result
from .daemon import Daemon
from .wire import Api, exec_directly
from .workload import timed


def exec_overhead(bench: Bench) -> Result:
    """On the stand-in, whose guest agent is the real one. The probe has none."""
    daemon = Daemon(bench.setup, "sim")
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


def watching(bench: Bench) -> Result:
    """What it costs to follow the memory and the work of 100 running sandboxes, half of which have a job.

    The stand-in's guest agent is the real one, and uses no CPU unless it is asked something.
    """
    daemon, period = Daemon(bench.setup, "sim"), 120

    def cpu_seconds(pids: list[int]) -> float:
        # This is the id that `clock_getcpuclockid` gives.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    try:
        views = [daemon.api.call("POST", "/v1/sandboxes", {"idle_ttl_s": 3600}) for _ in range(100)]
        for view in views[::2]:
            daemon.api.call(
                "POST", f"/v1/sandboxes/{view['id']}/exec", {"command": "sleep 999 &>/dev/null &"}
            )
        groups = {"daemon": [daemon.process.pid], "agents": [view["vmm_pid"] for view in views]}
        # Surveys are more frequent while a job is new.
        time.sleep(period)
        before = {name: cpu_seconds(pids) for name, pids in groups.items()}
        time.sleep(period)
        used = {name: cpu_seconds(pids) - before[name] for name, pids in groups.items()}
    finally:
        daemon.close()
    return {name: {"percent_of_a_core": seconds / period * 100} for name, seconds in used.items()}


def paused_fleet(bench: Bench) -> Result:
    """On the stand-in, since a paused sandbox has no VMM."""
    daemon, result, count = Daemon(bench.setup, "sim"), {}, 0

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
            daemon = Daemon(bench.setup, "sim", daemon.dir)
            start_ms = (time.perf_counter() - start) * 1e3
            result[str(size)] = {
                "start_ms": start_ms,
                "ls_ms": listing(),
                "rss_bytes": max(after_pausing, resident()),
            }
    finally:
        daemon.close()
    return result
