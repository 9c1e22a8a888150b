"""The bench's `vm-monitor`, with one more type of VMM: `--vmm torpor`.

The bench starts whatever `vm-monitor` is on PATH, and waits for its report. `watching` puts this module
on PATH under that name, and it runs the bench's own collectors and exporters on torpor's VMM processes.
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
    """A mixin that makes one of the bench's monitors find and name torpor's VMMs."""

    def get_process_names(self) -> tuple[str, ...]:
        # The kernel keeps 15 characters of a name.
        return ("cloud-hyperviso", "cube-hypervisor", "qemu-system")

    def extract_vm_id(self, pid: int, cmdline: str) -> str:
        """Name a VMM by its sandbox's id, which stays the same although each resume starts a new process."""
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
    """Put this module first on PATH as `vm-monitor`, for the length of a `with` block.

    Yield the `vmm_type` that selects torpor's VMMs, or None if the bench's monitor is not installed.
    """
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
    """Run the bench's monitor with support for `--vmm torpor`, and return its exit status."""
    cli = import_module("vm_monitor.cli")
    for at in range(1, len(sys.argv)):
        if sys.argv[at - 1 : at + 1] == ["--vmm", VMM_TYPE]:
            # Its parser has a fixed list of types. Firecracker's monitor adds nothing to the base but names.
            sys.argv[at] = "firecracker"
            vars(cli)["FirecrackerMonitor"] = type("TorporMonitor", (_Torpors, cli.FirecrackerMonitor), {})
    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
