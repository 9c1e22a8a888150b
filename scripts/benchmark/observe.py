"""Measures what watching costs: CPU per sample beside a plain loop, and du beside GNU du.

It runs in a pid namespace of its own, so it samples only the stand-in VMMs that it starts.
It exits with 1 if a target is missed.
"""

import argparse
import ctypes
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

INTERVAL_S = 2
SAMPLES = 10
BUSY_EVERY_S = 0.5


def cpu_ms(pid: int) -> float:
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        sys.exit(f"process {pid} has ended")
    return time.clock_gettime(clock.value) * 1e3


def call(path: Path, method: str, route: str, body: str = "") -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        while connection.connect_ex(str(path)):
            time.sleep(0.005)
        head = f"{method} /api/v1/{route} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        if not connection.recv(4096).startswith(b"HTTP/1.1 20"):
            sys.exit(f"the stand-in refused {route}")


def start_vmm(torpor: Path, path: Path) -> "subprocess.Popen[bytes]":
    """Starts a stand-in with a booted VM whose memory is untouched, the plain loop's best case."""
    vmm = subprocess.Popen([torpor, "sim", "--api-socket", path])
    call(path, "PUT", "vm.create", json.dumps({"memory": {"size": 64 << 20}}))
    call(path, "PUT", "vm.boot")
    return vmm


def plain_loop_ms(pids: list[int]) -> float:
    """Reads the three files and parses nothing."""
    start = time.process_time()
    for pid in pids:
        for name in ("stat", "smaps_rollup", "numa_maps"):
            descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
            while os.read(descriptor, 65536):
                pass
            os.close(descriptor)
    return (time.process_time() - start) * 1e3


def record_ms(torpor: Path, scratch: Path, busy: list[Path]) -> float:
    """Gives all of `torpor record`'s CPU per sample, once it has found the VMMs."""
    out = tempfile.mkdtemp(dir=scratch)
    with subprocess.Popen([torpor, "record", "--out", out, "--interval", str(INTERVAL_S)]) as recorder:
        samples = Path(out, "raw_data/host_cpu_raw.csv")

        def after(count: int) -> tuple[int, float]:
            while not samples.exists() or len(samples.read_bytes().splitlines()) <= count:
                for path in busy:
                    call(path, "GET", "vmm.ping")
                time.sleep(BUSY_EVERY_S)
                if recorder.poll() is not None:
                    sys.exit("torpor record has ended")
            return len(samples.read_bytes().splitlines()) - 1, cpu_ms(recorder.pid)

        first, before = after(2)
        last, used = after(first + SAMPLES)
        recorder.terminate()
    return (used - before) / (last - first)


def sampling(torpor: Path, scratch: Path, counts: list[int]) -> bool:
    vmms: list[subprocess.Popen[bytes]] = []
    per_vmm: list[float] = []
    met = True
    try:
        for count in counts:
            sockets = [scratch / f"{index}.sock" for index in range(count)]
            vmms.extend(start_vmm(torpor, path) for path in sockets[len(vmms) :])
            plain = statistics.median(plain_loop_ms([vmm.pid for vmm in vmms]) for _ in range(5))
            idle = record_ms(torpor, scratch, [])
            line = f"{count} VMMs, CPU ms per sample: loop {plain:.0f}, ours {idle:.1f} ({idle / plain:.1%})"
            if not per_vmm:
                busy = record_ms(torpor, scratch, sockets)
                line += f", with every VMM active {busy:.1f} ({busy / plain:.1%})"
                met = idle <= plain / 10
            per_vmm.append(idle / count)
            print(line, flush=True)
    finally:
        for vmm in vmms:
            vmm.kill()
        for vmm in vmms:
            vmm.wait()
    return met and per_vmm[-1] <= per_vmm[0]


def disk_usage(torpor: Path, scratch: Path, files: int) -> bool:
    tree = scratch / "tree"
    for index in range(files):
        directory = tree / str(index // 100)
        if index % 100 == 0:
            directory.mkdir(parents=True)
        (directory / str(index)).write_bytes(b"x")

    def wall_ms(*command: str | Path) -> float:
        start = time.perf_counter()
        subprocess.run([*command, tree], check=True, stdout=subprocess.DEVNULL)
        return (time.perf_counter() - start) * 1e3

    os.sync()
    runs = [(wall_ms("du", "-s"), wall_ms(torpor, "du", "--no-extents")) for _ in range(11)]
    gnu, ours = (statistics.median(times) for times in zip(*runs, strict=True))
    print(f"du on {files} files, ms: GNU {gnu:.0f}, torpor {ours:.0f} ({ours / gnu:.2f} times)")
    return bool(ours <= 1.5 * gnu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torpor", type=Path, default=Path("target/release/torpor"))
    parser.add_argument(
        "--vmms", type=int, nargs="*", default=[384, 3840], help="fleet sizes, smallest first"
    )
    parser.add_argument("--files", type=int, default=100_000, help="0 leaves du out")
    arguments = parser.parse_args()
    if os.getpid() != 1:
        user = ["--map-root-user"] if os.geteuid() else []
        os.execvp(
            "unshare", ["unshare", "--pid", "--kill-child", "--mount-proc", *user, sys.executable, *sys.argv]
        )
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory(prefix="torpor-bench") as scratch:
        met = [
            not arguments.vmms or sampling(arguments.torpor, Path(scratch), arguments.vmms),
            not arguments.files or disk_usage(arguments.torpor, Path(scratch), arguments.files),
        ]
    sys.exit(None if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
