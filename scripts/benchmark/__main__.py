"""The command line. Run it through scripts/bench."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from . import contiguous, gateway, linux, recorded, report, stand_in
from .bench import Bench
from .daemon import Daemon, Setup

PARTS = [
    recorded.trace,
    recorded.scaling,
    recorded.packed,
    contiguous.cycle,
    contiguous.read_all,
    contiguous.cold,
    contiguous.aging,
    contiguous.large,
    contiguous.network,
    contiguous.concurrent,
    contiguous.early_resume,
    contiguous.forks,
    stand_in.exec_overhead,
    stand_in.watching,
    stand_in.paused_fleet,
    gateway.gateway,
    linux.linux,
    gateway.agents,
]
ON_LINUX = {"linux", "agents"}


def main() -> None:
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(prog="scripts/bench")
    for name in ("--torpor", "--probe", "--dir", "--chart", "--trace", "--episode"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--vmm", default=os.environ.get("CLOUD_HYPERVISOR") or "cloud-hypervisor")
    parser.add_argument("--only", type=lambda names: names.split(","))
    parser.add_argument("--linux-vmm")
    parser.add_argument("--cycles", type=int, default=15)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.only = options.only or [name for name in parts if name not in ON_LINUX or options.linux_vmm]
    if unknown := set(options.only) - set(parts):
        parser.error(f"no part is called {', '.join(unknown)}; there are {', '.join(parts)}")
    if options.cycles < 1 or not options.dir.is_dir():
        parser.error("--cycles must be at least 1, and --dir a directory")

    def binary(name: str) -> str:
        return os.path.abspath(
            shutil.which(name) or sys.exit(f"bench: cannot find the VMM {name}; see --help")
        )

    linux_vmm = "qemu" if options.linux_vmm in (None, "qemu") else binary(options.linux_vmm)
    vmm = linux_vmm if set(options.only) <= ON_LINUX | {"gateway"} else binary(options.vmm)
    cube = os.environ.get("CUBE_HYPERVISOR")
    with tempfile.TemporaryDirectory(prefix="bench", dir=options.dir) as scratch:
        setup = Setup(options.torpor, vmm, binary(cube) if cube else None, options.probe, Path(scratch))
        setup = replace(setup, trace=options.trace or setup.trace, episode=options.episode or setup.episode)
        daemon, measured = Daemon(setup, vmm), {}
        try:
            bench = Bench(setup, daemon, options.cycles, linux_vmm)
            for name in options.only:
                print(f"bench: measuring {name}", file=sys.stderr)
                measured[name] = parts[name](bench)
        finally:
            daemon.close()

    file_system = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", options.dir], text=True).split()[
        -1
    ]
    about = {key: daemon.health[key] for key in ("vmm", "snapshot_method")} | {"file_system": file_system}
    result = report.ratios(measured) | about | {"parts": measured}
    print(json.dumps(result) if options.json else report.table(result))
    if options.chart:
        report.chart(result, options.chart)


main()
