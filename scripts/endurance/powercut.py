"""Cuts the emulated host's power, again and again. The model and the ledger stay out here."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from http.client import HTTPException
from pathlib import Path
from random import Random

from benchmark.wire import Api, connect

from .disk import Disk
from .guests import LINUX, Breach
from .model import Client, Model
from .workload import Aim, Workload

SANDBOXES, WORKERS = 4, 2
PLAN = ["after write", "in pause", "after pause", "in write", "in merge", "after create", "in snapshot"]
PLAN += ["in resume", "after write", "in rollback", "after snapshot", "in fork", "after kill", "in pause"]
PLAN += ["after fork", "in kill", "in create", "after pause", "after rollback", "in pause"]
CONFIG = """
admission.memory_budget = "1T"
timeouts = { vmm_call = "5m", vmm_snapshot = "9m", guest = "5m", boot = "9m" }
"""
LAYERS, MERGES, PACKS = "", "merge_threshold = 0", 'pack_after = "1ms"'


class Line(Client):
    """A connection through a serial port, which cannot be opened a second time in one boot."""

    def close(self) -> None:
        pass


class Machine:
    def __init__(self, job: Path, qemu: list[str], random: Random) -> None:
        self.job, self.qemu, self.random = job, qemu, random
        self.dropped: list[int] = []
        self.process: subprocess.Popen[bytes] | None = None
        with (job / "state.img").open("wb") as image:
            image.truncate(8 << 30)

    def boot(self, settings: str) -> None:
        """Sockets are named from the job's directory, which is the current one, to keep their paths short."""
        Path("torpor.toml").write_text(f"{CONFIG}[snapshots]\n{settings}\n")
        self.disk = Disk(Path("state.img"), Path("disk.sock"))
        more = ["-m", "2G", "-drive", "file=nbd:unix:disk.sock,format=raw,if=virtio,cache=writeback"]
        more += ["-initrd", "initrd"] if Path("initrd").exists() else []
        ports = [Path(f"port{index}.sock") for index in range(1 + WORKERS)]
        for port in ports:
            port.unlink(missing_ok=True)
            more += ["-chardev", f"socket,id={port.stem},path={port},server=on,wait=off"]
            more += ["-device", f"virtserialport,chardev={port.stem}"]
        self.process = subprocess.Popen(self.qemu + more, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        self.terminal = connect(ports[0], wait=60)
        self.output = self.terminal.makefile("r")
        self.lines = [Line(port) for port in ports[1:]]
        self.shell("true")

    def connect(self, worker: int) -> Api:
        return self.lines[worker]

    def shell(self, command: str) -> str:
        self.terminal.sendall(f"{command}; echo .end\n".encode())
        lines = []
        while (line := self.output.readline()) != ".end\n":
            if not line:
                raise ConnectionError("the emulated host stopped")
            lines.append(line)
        return "".join(lines)

    def cut(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            self.dropped.append(self.disk.cut(self.random, kept=self.random.choice([0, 0, 0.5])))
            process.wait()


def cut_repeatedly(machine: Machine, load: Workload, cuts: int, recipe: dict[str, object]) -> None:
    model, random, start = load.model, machine.random, time.monotonic()
    survey = "find . -printf '%P\\n' | sort"
    machine.boot(LAYERS)
    api = machine.connect(0)
    print("On {vmm}, with {snapshot_method} snapshots.".format_map(api.call("GET", "/v1/health")), flush=True)
    api.call("POST", "/v1/templates", recipe)
    empty = machine.shell(survey)
    plan = [PLAN[index % len(PLAN)].split() for index in range(cuts + 1)]
    for index, (when, kind) in enumerate(plan[:cuts]):
        load.run(random.randint(8, 14), Aim(kind, random.random() if when == "in" else None, machine.cut))
        mixed = random.choice([LAYERS, LAYERS, PACKS, PACKS, MERGES, f"{MERGES}\n{PACKS}"])
        machine.boot(MERGES if plan[index + 1][1] == "merge" else mixed)
        with load.alone() as worker:
            worker.api.call("GET", "/v1/health")
            model.recover(worker.api, power_cut=True)
            worker.try_snapshots()
            model.check_leaks(worker.api, machine)
        took = time.monotonic() - start
        print(f"powercut: cut {index + 1}, aimed {when} {kind}, passed at {took:.0f} s", file=sys.stderr)
    with load.alone() as worker:
        worker.clear()
        model.check_leaks(worker.api, machine)
    if differing := set(machine.shell(survey).split()) ^ set(empty.split()):
        raise Breach(f"with everything killed, the state directory differs from the first in {differing}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/powercut")
    for name in ("--job", "--kernel"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cuts", type=int)
    parser.add_argument("--seed", type=int)
    parser.add_argument("qemu", nargs="+")
    options = parser.parse_args()
    job = options.job
    os.chdir(job)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    recipe = {"kernel": str(options.kernel), "root": str(job / "root"), "memory": "128M", "disk": "64M"}
    machine = Machine(job, options.qemu, Random(options.seed))
    with Path("ledger.jsonl").open("w") as ledger:
        load = Workload(Model(LINUX), machine, SANDBOXES, WORKERS, options.seed, ledger)
        try:
            cut_repeatedly(machine, load, options.cuts, dict(recipe))
        except (Breach, RuntimeError, OSError, HTTPException) as error:
            sys.exit(f"powercut: FAILED after cut {len(machine.dropped)}: {error}\nThe logs are in {job}")
        finally:
            dropped = [size for size in machine.dropped if size]
            print(load.figures())
            print(
                f"{len(machine.dropped)} cuts with seed {options.seed}. Each lost the page cache, and",
                end=" ",
            )
            print(f"{len(dropped)} lost unflushed writes on the disk too, {sum(dropped) >> 10} KiB in all.")
            machine.cut()
    shutil.rmtree(job)


main()
