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
