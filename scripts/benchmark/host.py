"""The host's page cache, and its counters of writes and CPU time."""

import os
from pathlib import Path


def evict(directory: Path) -> None:
    """Drops a paused guest's files from the page cache."""
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_written(directory: Path) -> int | None:
    """By everyone, to the block device under `directory`."""
    device = directory.stat().st_dev
    stat = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    os.sync()
    return int(stat.read_text().split()[6]) * 512 if stat.exists() else None


def busy_ms() -> float:
    """The CPU time that the whole host has used, so kernel threads and VMMs that have exited count too."""
    exact = Path("/sys/fs/cgroup/cpuacct/cpuacct.usage")
    if exact.exists():
        return int(exact.read_text()) / 1e6
    # These are only sampled, at each timer tick.
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) * 1e3 / os.sysconf("SC_CLK_TCK")
