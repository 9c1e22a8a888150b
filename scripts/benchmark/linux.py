"""The part that runs a Debian guest, which has the agent and the disk that the probe lacks."""

import time
from pathlib import Path

from .bench import Bench, Result, medians
from .daemon import Daemon, Sandbox
from .workload import Cycle, averages, timed

# The data bypasses the guest's page cache, so that a fork has no more RAM to save than an empty parent's.
# Nothing is deleted, since the blocks that a fork then discards would hide what it adds.
FILL_DISK = """
set -e
copy() { dd of=/srv/data bs=16M count=1 oflag=direct conv=notrunc status=none "$@"; }
copy if=/dev/urandom iflag=fullblock
for at in $(seq 63); do copy if=/srv/data iflag=direct seek=$at; done
sync
"""


def commands(episode: Path) -> list[str]:
    return [line for line in episode.read_text("utf-8-sig").splitlines() if line.strip()]


def linux(bench: Bench) -> Result:
    """Runs the episode's own commands, and then forks and snapshots parents with and without data."""
    steps = commands(bench.setup.episode)
    daemon = Daemon(bench.setup, bench.linux_vmm)
    try:
        daemon.build_debian()
        result, sandbox = parents(daemon, bench.rounds), Sandbox(daemon)
        result["episode"] = episode(sandbox, steps)
        result["episode"]["held_bytes"] = sandbox.sizes()["exclusive_bytes"]
        daemon.stop()
        daemon = Daemon(bench.setup, bench.linux_vmm, daemon.dir, packs=True)
        sandbox.reconnect()
        # The daemon may pack it before events can be followed, so it gets one more pause to pack.
        sandbox.resume()
        sandbox.pause_until_packed()
        result["episode"]["packed_bytes"] = sandbox.sizes()["exclusive_bytes"]
    finally:
        daemon.close()
    return result


def episode(sandbox: Sandbox, steps: list[str]) -> dict[str, float]:
    def cycle(command: str) -> Cycle:
        resume, step = timed(sandbox.resume), timed(lambda: sandbox.run(command))
        return Cycle(resume, step, timed(sandbox.pause), timed(sandbox.settle))

    sandbox.pause()
    sandbox.settle()
    return averages([cycle(command) for command in steps])


def parents(daemon: Daemon, rounds: int) -> Result:
    """Forks two running parents, one with 1 GiB on its disk, and then takes snapshots of them in turn."""
    sandboxes = {"empty": Sandbox(daemon), "1 GiB": Sandbox(daemon)}
    sandboxes["empty"].run("sync")
    sandboxes["1 GiB"].run(FILL_DISK)

    def total() -> int:
        return int(daemon.api.call("GET", "/v1/usage")["total_bytes"])

    added, forks = {}, []
    for name, parent in sandboxes.items():
        before = total()
        forks += parent.post("fork", {"count": 1})
        added[name] = total() - before
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in sandboxes}
    for name in [*sandboxes] * rounds:
        sandboxes[name].run("true")
        start = time.perf_counter()
        snapshot = sandboxes[name].snapshot()
        samples[name].append({"snapshot_ms": (time.perf_counter() - start) * 1e3})
        daemon.api.call("DELETE", f"/v1/templates/{snapshot}")
    for fork in forks:
        daemon.api.call("DELETE", f"/v1/sandboxes/{fork['id']}")
    for parent in sandboxes.values():
        parent.kill()
    return {name: figures | {"fork_bytes": added[name]} for name, figures in medians(samples).items()}
