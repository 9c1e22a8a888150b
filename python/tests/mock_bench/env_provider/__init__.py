"""A mock of the bench's contract."""

from dataclasses import field, make_dataclass
from enum import Enum

SandboxStatus = Enum("SandboxStatus", {name.upper(): name for name in ["ready", "failed", "ready_failed"]})
CommandResult = make_dataclass("CommandResult", ["exit_code", "stdout", "stderr"])
CreationMetrics = make_dataclass("CreationMetrics", [("create_elapsed", float, 0.0)])
SandboxInstance = make_dataclass(
    "SandboxInstance",
    [
        "id",
        "index",
        ("template", str, None),
        ("ready", bool, False),
        ("creation_metrics", object, field(default_factory=CreationMetrics)),
    ],
)


class EnvironmentProvider:
    vmm_type = None
