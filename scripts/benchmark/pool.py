"""Measures what the pool adds to a call, on one Ray node whose daemon runs the stand-in."""

import argparse
import os
import secrets
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from torpor import Client, TransportError
from torpor.pool import Pool

PAIRS = 500


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def compare(name: str, calls: list[Callable[[], object]]) -> None:
    """The two take turns."""
    times: list[list[float]] = [[], []]
    for _ in range(PAIRS):
        for call, kept in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            kept.append(time.perf_counter() - start)
    direct, pooled = (statistics.median(kept) * 1e3 for kept in times)
    print(f"{name}: {direct:.2f} ms on the socket, {pooled:.2f} ms through the pool, {pooled / direct:.1f}x")


def measure(client: Client) -> None:
    ray.init(labels={"torpor": "here"}, num_cpus=0, include_dashboard=False)
    with Pool().create() as handle:
        (named,) = ray.util.list_named_actors(all_namespaces=True)
        actor: Any = ray.get_actor(**named)
        pid: Any = ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))
        before = cpu_seconds(pid)
        compare("inspect", [lambda: client.inspect(handle.id), handle.inspect])
        compare(
            "exec", [lambda: client.exec(handle.id, ":", session="s"), lambda: handle.exec(":", session="s")]
        )
        print(f"the actor's CPU time for a call: {(cpu_seconds(pid) - before) / (2 * PAIRS) * 1e3:.2f} ms")
    ray.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench pool")
    parser.add_argument("--torpor", required=True)
    torpor = parser.parse_args().torpor
    with tempfile.TemporaryDirectory() as dir:
        os.environ.update(TORPOR_SOCKET=f"{dir}/socket", RAY_AUTH_TOKEN=secrets.token_hex())
        serve = [torpor, "serve", "--config", os.devnull, "--vmm", "sim", "--state-dir", f"{dir}/state"]
        with subprocess.Popen(serve, stderr=subprocess.DEVNULL) as daemon:
            try:
                while daemon.poll() is None:
                    try:
                        Client().health()
                        break
                    except TransportError:
                        time.sleep(0.05)
                measure(Client())
            finally:
                daemon.terminate()


main()
