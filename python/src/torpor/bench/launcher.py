"""`torpor-bench`: replaces the bench's command line, which cannot load an outside provider."""

from __future__ import annotations

import argparse
import logging
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from ..client import Client
from ..errors import Error
from ._settings import Settings
from ._trajectories import vet
from .cube import CubeSizesMixin
from .monitor import watching
from .provider import TorporProvider, build_provider

#: Each of these flags is stored under the name of the `KernelConfig` member that it overrides.
OVERRIDES: dict[str, dict[str, Any]] = {
    "-n --total-count": {"type": int, "metavar": "COUNT", "help": "how many sandboxes"},
    "-o --output-dir": {"metavar": "DIR", "help": "where each run gets a directory"},
    "-bm --benchmark-mode": {"choices": ["fixed", "round_robin"]},
    "--round-count": {"type": int, "metavar": "COUNT"},
    "--round-size": {"type": int, "metavar": "COUNT"},
    "--test-duration": {"type": int, "metavar": "SECONDS"},
    "--benchmark-percent": {"type": float, "metavar": "FRACTION"},
    "--report-format": {"choices": ["txt", "xlsx", "both"]},
    "--create-only": {"action": "store_true", "help": "create the sandboxes, and leave them"},
    "--warmup-only": {"action": "store_true", "help": "warm the sandboxes up, and leave them"},
    "--detect": {"action": "store_true", "dest": "detect_existing", "help": "use existing sandboxes"},
    "--cleanup": {"action": "store_true", "dest": "cleanup_only", "help": "kill existing sandboxes"},
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the bench, and return the exit status. Call it on the main thread: it sets a signal handler."""
    parser = argparse.ArgumentParser(prog="torpor-bench", description="Run the agent bench on torpor.")
    parser.add_argument("--config", required=True, metavar="FILE", help="the bench's YAML file")
    parser.add_argument(
        "--provider",
        choices=["torpor", "cubesandbox"],
        default="torpor",
        help="cubesandbox is the bench's own provider, with snapshot sizes from torpor",
    )
    parser.add_argument("--log-level", choices=["debug", "info", "warning"], default="info")
    parser.add_argument("--workflow-type", choices=["browser", "coding", "document", "replay"])
    parser.add_argument("--scenario", metavar="NAME", help="one of the bench's sets of trajectories")
    parser.add_argument("--vm-monitor", choices=["auto", "true", "false"], default="auto")
    parser.add_argument("--no-vm-monitor", action="store_true", help="do not start vm-monitor")
    members = [
        parser.add_argument(*flags.split(), default=None, **how).dest for flags, how in OVERRIDES.items()
    ]
    arguments = parser.parse_args(argv)
    overrides = {name: value for name in members if (value := getattr(arguments, name)) is not None}
    try:
        return _run(arguments, overrides)
    except (Error, OSError, ValueError) as error:
        print(f"torpor-bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run(arguments: argparse.Namespace, overrides: dict[str, object]) -> int:
    try:
        bench = import_module("bench_core.bench")
    except ImportError as cause:
        raise Error(f"cannot import the bench: {cause}; install it in this Python environment") from cause
    try:
        config, raw_config = bench.load_config(
            arguments.config, workflow_type_override=arguments.workflow_type, scenario=arguments.scenario
        )
        for name, value in overrides.items():
            setattr(config, name, value)
        if arguments.no_vm_monitor or arguments.vm_monitor != "auto":
            config.monitor.enabled = "false" if arguments.no_vm_monitor else arguments.vm_monitor
        provider = {"torpor": build_provider, "cubesandbox": _build_cube}[arguments.provider](
            config, raw_config
        )
    except Error:
        raise
    except Exception as cause:  # YAML's own errors, and whatever the bench raises for a misshapen file.
        raise ValueError(f"cannot use {arguments.config}: {cause}") from cause

    # The bench's command line makes this directory, and its sweep driver looks for results there.
    out = Path(config.output_dir, f"{config.filename_prefix}_{time.strftime('%Y%m%d-%H%M%S')}")
    if not config.cleanup_only:
        vet(config, out / "inputs")
    out.mkdir(parents=True, exist_ok=True)
    config.output_dir = str(out)
    logging.basicConfig(
        level=arguments.log_level.upper(),
        format="%(asctime)s %(levelname)s %(message)s",
        handlers=[
            logging.StreamHandler(sys.stdout),
            logging.FileHandler(out / f"{config.filename_prefix}.log", encoding="utf-8"),
        ],
        force=True,
    )
    with watching() as vmm_type:
        if isinstance(provider, TorporProvider):
            provider.vmm_type = vmm_type
        if not bench.run_benchmark(config, provider):
            raise Error("no sandbox became ready")
    return 0


def _build_cube(config: Any, raw_config: dict[str, Any]) -> Any:
    settings = Settings.read(raw_config)
    client = Client(settings.socket, settings.request_timeout)
    client.health()
    provider = import_module("env_provider.cubesandbox").build_provider(config, raw_config)
    # The bench's `build_provider` names its class itself, so the mixin goes in afterwards.
    provider.__class__ = type("CubeProviderWithSizes", (CubeSizesMixin, type(provider)), {"torpor": client})
    return provider
