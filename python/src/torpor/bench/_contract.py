"""The types that the bench and a provider exchange.

The bench compares statuses by identity, so where it is installed these are its own. Elsewhere they
are look-alikes, which let the provider be used and type-checked without it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["CommandResult", "CreationMetrics", "EnvironmentProvider", "SandboxInstance", "SandboxStatus"]

if not TYPE_CHECKING and find_spec("env_provider"):
    from env_provider import (
        CommandResult,
        CreationMetrics,
        EnvironmentProvider,
        SandboxInstance,
        SandboxStatus,
    )
else:

    class EnvironmentProvider:
        pass

    class SandboxStatus(Enum):
        """Only those that the provider sets."""

        PENDING = "pending"
        READY = "ready"
        FAILED = "failed"
        READY_FAILED = "ready_failed"

    @dataclass
    class CommandResult:
        exit_code: int
        stdout: str
        stderr: str

    @dataclass
    class CreationMetrics:
        status: SandboxStatus = SandboxStatus.PENDING
        submit_time: float = 0.0
        ready_time: float = 0.0
        create_elapsed: float = 0.0
        ready_check_elapsed: float = 0.0
        total_elapsed: float = 0.0
        error: str = ""
        ready_check_error: str = ""

    @dataclass
    class SandboxInstance:
        id: str
        index: int
        template: str | None = None
        ready: bool = False
        is_alive: bool = True
        warmup_done: bool = False
        numa_node: int | None = None
        creation_metrics: CreationMetrics = field(default_factory=CreationMetrics)
