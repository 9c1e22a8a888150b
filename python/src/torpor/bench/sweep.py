"""`torpor-sweep`: the bench's `oversub-bench`, on torpor."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from .monitor import VMM_TYPE, watching


def main(argv: Sequence[str] | None = None) -> int:
    """Run the sweep, and return the exit status. The arguments are those of `oversub-bench`."""
    try:
        sweep, shards = (import_module(f"bench_core.{name}") for name in ("oversub", "oversub_shards"))
    except ImportError as cause:
        print(f"torpor-sweep: cannot import the bench: {cause}; install it here", file=sys.stderr)
        return 1
    beside = Path(sys.argv[0]).absolute().with_name("torpor-bench")
    launcher = str(beside) if beside.exists() else beside.name
    # Of a flag that is given twice, the last counts.
    ours = ["--bench-core-bin", launcher, "--provider", "torpor"]
    with watching() as vmm_type:
        # A sharded trial's monitor is the driver's, which knows only the bench's own providers.
        known = shards.provider_vmm_type
        vars(shards)["provider_vmm_type"] = lambda name: vmm_type if name == VMM_TYPE else known(name)
        return int(sweep.main([*ours, *(sys.argv[1:] if argv is None else argv)]))
