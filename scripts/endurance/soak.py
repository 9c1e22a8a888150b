"""Kills the daemon again and again under a random workload, then watches one daemon for growth."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPException
from pathlib import Path

from benchmark.wire import Api

from .guests import LINUX, PROBE, STAND_IN, Breach
from .model import Client, Model, eventually
from .workload import WEIGHTS, Aim, Workload

CONFIG = 'log = "warn"\nsnapshots.merge_threshold = "256K"\nsnapshots.pack_after = "2s"\n'
ROOMY = 'admission.memory_budget = "1T"\n'
CROWDED = 'admission.memory_budget = "512M"\nadmission.evict_after = "5ms"\n'
FEW_FILES = ["prlimit", "--nofile=256"]
CALM_PARTS = 4
MEMORY_SLACK = 2048
"""In KiB. The allocator keeps some of what is freed."""

Figures = dict[str, int]


class Daemon:
    def __init__(self, torpor: Path, vmm: str, home: Path, crowded: bool) -> None:
        self.home, self.state = home, home / "state"
        # Copies outlast a rebuild, and tell this run's processes from any others.
        self.torpor = shutil.copy(torpor, home)
        self.vmm = vmm if vmm == "sim" else shutil.copy(vmm, home)
        self.limits, config = (FEW_FILES, CONFIG + CROWDED) if crowded else ([], CONFIG + ROOMY)
        (home / "torpor.toml").write_text(f'guest_agent = "{torpor.with_name("torpor-guest")}"\n{config}')

    def start(self) -> None:
        arguments = ["--config", "torpor.toml", "--state-dir", "state", "--socket", "torpor.sock"]
        with (self.home / "daemon.log").open("a") as log:
            command = [*self.limits, self.torpor, "serve", "--vmm", self.vmm, *arguments]
            # glibc's spare memory would pass for a leak: an arena for each thread, and large buffers kept.
            env = os.environ | {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
            self.process = subprocess.Popen(command, cwd=self.home, stderr=log, env=env)
        # The last daemon's socket may still take a connection, and reset it.
        while self.process.poll() is None:
            with suppress(ConnectionError), closing(self.connect(0)) as api:
                api.call("GET", "/v1/health")
                return
        raise Breach("the daemon did not start")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def connect(self, worker: int) -> Api:
        return Client(self.home / "torpor.sock")

    def shell(self, command: str) -> str:
        return subprocess.run(["bash", "-c", command], cwd=self.state, capture_output=True, text=True).stdout

    def processes(self) -> list[int]:
        """The daemon, its VMMs and their helpers, and its children that are not reaped."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
                is_child = self.process.returncode is None and parent == self.process.pid
                if is_child or (process / "exe").readlink().parent == self.home:
                    found.append(int(process.name))
        return found

    def measure(self) -> Figures:
        process = Path(f"/proc/{self.process.pid}")
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        files = [path.lstat() for path in self.state.rglob("*") if not path.is_dir()]
        manifests = [json.loads(path.read_text()) for path in self.state.rglob("manifest.json")]
        layers = sum(len(manifest[part]["layers"]) for manifest in manifests for part in ("ram", "disk"))
        return {
            "descriptors": len(os.listdir(process / "fd")),
            "processes": len(self.processes()),
            "memory KiB": sum(int(status[kind].split()[0]) for kind in ("RssAnon", "VmSwap")),
            # How many layers a sandbox needs depends on its past. One that it does not need counts.
            "files": len(files) - layers,
            "disk KiB": sum({file.st_ino: file.st_blocks for file in files}.values()) // 2,
        }

    def stop(self) -> None:
        self.kill()
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class Soak:
    def __init__(self, daemon: Daemon, load: Workload) -> None:
        self.daemon, self.load = daemon, load
        self.rows: dict[str, Figures] = {}

    def checkpoint(self, name: str, size: int, like: str | None = None, *figures: str) -> None:
        """Reads back everything, and measures with `size` sandboxes, all paused, and no snapshots."""
        model = self.load.model
        with self.load.alone() as worker:
            worker.try_snapshots()
            for sandbox in list(model.sandboxes.values()):
                worker.read(sandbox)
                model.tally["sandboxes read at a checkpoint"] += 1
                worker.merge(sandbox)
            worker.clear(keep=size)
            while len(model.sandboxes) < size:
                worker.merge(worker.add())
            model.check_leaks(worker.api, self.daemon)

            def growth() -> str | None:
                try:
                    now = self.rows[name] = self.daemon.measure()
                except FileNotFoundError as error:
                    return f"{error.filename} came and went"
                limits = {figure: self.rows[like][figure] for figure in figures if like}
                if "memory KiB" in limits:
                    limits["memory KiB"] += max(MEMORY_SLACK, limits["memory KiB"] // 10)
                grown = [figure for figure, limit in limits.items() if now[figure] > limit]
                return f"{' and '.join(grown)} grew between '{like}' and '{name}'" if grown else None

            eventually(growth)
        print(f"soak: passed the checkpoint '{name}'", file=sys.stderr)

    def run(self, operations: int, kills: int, choice: random.Random) -> None:
        """A restart would hide what a daemon leaks, so the second half of the operations has none."""
        daemon, load, size = self.daemon, self.load, self.load.size
        counts = ("descriptors", "processes", "files")
        self.checkpoint("empty", 0)
        self.checkpoint("full", size)
        for _ in range(kills):
            kind = choice.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
            load.run(operations // 2 // kills, Aim(kind, choice.random(), daemon.kill))
            daemon.start()
            with load.alone() as worker:
                load.model.recover(worker.api, power_cut=False)
                load.model.check_leaks(worker.api, daemon)
        self.checkpoint("after the kills", size, "full", *counts)
        for part in range(1, CALM_PARTS + 1):
            load.run(operations // (2 if kills else 1) // CALM_PARTS)
            # The first part warms the allocator up.
            like = ("full", *counts) if part == 1 else ("calm 1", *counts, "memory KiB")
            self.checkpoint(f"calm {part}", size, *like)
        # What a sandbox takes on disk depends on its past, so only empty stores are alike.
        self.checkpoint("empty again", 0, "empty", *counts, "disk KiB")

    def table(self) -> str:
        rows = [["", *next(iter(self.rows.values()), {})]]
        rows += [[name, *map(str, figures.values())] for name, figures in self.rows.items()]
        return "\n".join(f"{name:16}" + "".join(f"{cell:>13}" for cell in cells) for name, *cells in rows)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/soak", usage="see scripts/soak --help")
    for name in ("--torpor", "--probe", "--dir", "--kernel", "--root"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--vmm", default="sim")
    parser.add_argument("--crowded", action="store_true")
    numbers = {
        "sandboxes": 200,
        "operations": 20000,
        "kills": 100,
        "threads": 4,
        "seed": random.randrange(2**15),
    }
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.sandboxes < 2 or options.threads < 1 or min(options.operations, options.kills) < 0:
        parser.error("--sandboxes must be at least 2, --threads 1, and --operations and --kills 0")
    if len({not options.kernel, not options.root}) > 1 or (options.kernel and options.vmm == "sim"):
        parser.error("a Linux guest takes --kernel, --root and a real --vmm")
    if options.crowded and options.vmm != "sim" and not options.kernel:
        parser.error(
            "--crowded needs a guest with an agent, since the daemon does not see the probe being used"
        )
    if options.vmm != "sim":
        options.vmm = shutil.which(options.vmm) or parser.error(f"cannot find the VMM {options.vmm}")
    if not options.dir.is_dir():
        parser.error(f"{options.dir} is not a directory")
    return options


def main() -> None:
    options, start = parse(), time.monotonic()
    guest, recipe = STAND_IN, None
    if options.kernel:
        guest, recipe = LINUX, {"kernel": str(options.kernel), "root": str(options.root), "memory": "256M"}
    elif options.vmm != "sim":
        guest, recipe = PROBE, {"kernel": str(options.probe), "memory": "64M"}
    home = Path(tempfile.mkdtemp(prefix="soak.", dir=options.dir))
    daemon = Daemon(options.torpor, options.vmm, home, options.crowded)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (home / "ledger.jsonl").open("w") as ledger:
        load = Workload(
            Model(guest, options.crowded), daemon, options.sandboxes, options.threads, options.seed, ledger
        )
        soak = Soak(daemon, load)
        daemon.start()
        try:
            with load.alone() as worker:
                print(
                    f"On {worker.api.call('GET', '/v1/health')['vmm']}, with seed {options.seed}.", flush=True
                )
                if recipe:
                    worker.api.call("POST", "/v1/templates", recipe)
            soak.run(options.operations, options.kills, random.Random(options.seed))
        except (Breach, RuntimeError, OSError, HTTPException) as error:
            sys.exit(f"soak: FAILED: {error}\nThe state, the ledger and the log are in {home}")
        finally:
            daemon.stop()
            print(f"{load.figures()}\n{soak.table()}")
    shutil.rmtree(home)
    took = time.monotonic() - start
    print(f"\nNo state was lost and nothing grew, through {options.kills} kills in {took:.0f} s.")


main()
