"""Reading a compose file that has one service, as many of Inspect's tasks come with."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from ._harness import Options

_SAME = {"image": "image", "working_dir": "cwd", "user": "user", "cpus": "cpu", "mem_limit": "memory"}
#: These only say how a container is kept running or is ended.
_HARMLESS = {"init", "tty", "stdin_open", "stop_grace_period", "restart", "pull_policy"}


def options_of_service(compose: dict[str, Any], dir: Path) -> tuple[Options, list[str]]:
    """Return its options and its command. Whatever cannot be honoured is refused by name."""
    if len(services := compose["services"]) != 1:
        raise ValueError(
            f"torpor runs a task of one container, and this compose file has {', '.join(services)}"
        )
    (service,) = services.values()
    known = {*_SAME, *_HARMLESS, "build", "command", "environment", "network_mode"}
    others = [key for key in service if key not in known and not key.startswith(("x-", "x_"))]
    if others or "${" in str(service):
        raise ValueError(f"torpor does not support {', '.join(others) or '${variables}'} in a compose file")
    options = {ours: service[theirs] for theirs, ours in _SAME.items() if theirs in service}
    if build := service.get("build"):
        build = {"context": build} if isinstance(build, str) else build
        context = dir / build.get("context", ".")
        options |= {
            "image": None,
            "context": str(context),
            "dockerfile": str(context / build.get("dockerfile", "Dockerfile")),
        }
    env, command = service.get("environment", {}), service.get("command", [])
    if isinstance(env, list):
        env = {name: value if sign else None for name, sign, value in (each.partition("=") for each in env)}
    # A variable that has no value takes the harness's.
    env = {name: os.environ.get(name) if value is None else value for name, value in env.items()}
    options["env"] = {name: value for name, value in env.items() if value is not None}
    options["allow"] = [] if service.get("network_mode") == "none" else ["*"]
    return Options(**options), shlex.split(command) if isinstance(command, str) else command
