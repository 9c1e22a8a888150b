"""The bench's `vm-monitor`, with one more type of VMM: `--vmm torpor`.

The bench starts whatever `vm-monitor` is on PATH, and waits for its report. So this stands there, and runs
the bench's own collectors and exporters on the processes that torpor starts.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

VMM_TYPE = "torpor"


class _Torpors:
    """What makes one of the bench's monitors a monitor of torpor's VMMs."""

    def get_process_names(self) -> tuple[str, ...]:
        # The kernel keeps 15 characters of a name.
        return ("cloud-hyperviso", "cube-hypervisor", "qemu-system")

    def extract_vm_id(self, pid: int, cmdline: str) -> str:
        """A sandbox has a new process after each resume, and keeps its name."""
        with contextlib.suppress(OSError):
            if found := re.search(r"/sandboxes/(\w+)/vm/run$", os.readlink(f"/proc/{pid}/cwd")):
                return found[1]
        return f"vmm-{pid}"

    def get_monitor_title(self) -> str:
        return "torpor's VMMs"

    def get_no_vm_message(self) -> str:
        return "No sandbox is running"


@contextlib.contextmanager
def watching() -> Iterator[str | None]:
    """Put this first on PATH, and give the `vmm_type` that it takes. Give None with no monitor to run."""
    if not find_spec("vm_monitor"):
        yield None
        return
    path = os.environ.get("PATH", os.defpath)
    with tempfile.TemporaryDirectory(prefix="torpor-bench") as dir:
        program = Path(dir, "vm-monitor")
        program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m torpor.bench.monitor "$@"\n')
        program.chmod(0o700)
        os.environ["PATH"] = f"{dir}:{path}"
        try:
            yield VMM_TYPE
        finally:
            os.environ["PATH"] = path


def main() -> object:
    """Give the exit status."""
    cli = import_module("vm_monitor.cli")
    for at in range(1, len(sys.argv)):
        if sys.argv[at - 1 : at + 1] == ["--vmm", VMM_TYPE]:
            # Its parser has a fixed list of types. Firecracker's monitor adds nothing to the base but names.
            sys.argv[at] = "firecracker"
            vars(cli)["FirecrackerMonitor"] = type("TorporMonitor", (_Torpors, cli.FirecrackerMonitor), {})
    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
