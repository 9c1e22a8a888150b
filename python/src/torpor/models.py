"""What the daemon replies with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Sandbox:
    """A sandbox as it was when the daemon replied."""

    id: str
    state: str
    backend: str
    template: str
    metadata: dict[str, str]
    vmm_pid: int | None
    snapshot_dir: str | None
    pause_seq: int
    #: Why the state is `failed`.
    error: str | None
    parent: str | None = None
    created_at: str = ""
    vcpus: int = 0
    memory_bytes: int = 0
    idle_ttl_s: float | None = None
    idle_action: str = "pause"
    #: Where an Agentix bundle answers.
    runtime_url: str | None = None
    #: Only in what `pause` gives.
    snapshot_sizes: dict[str, Any] | None = field(default=None, compare=False)
    #: Why its guest is stopped although it is not paused: the host has no room for its writes.
    stalled: str | None = None
    #: When it is killed even if it is in use, and after how long without use.
    kill_at: str | None = None
    kill_unused_s: float | None = None


@dataclass(frozen=True)
class ExecResult:
    """How a command ended. After a timeout `exit_code` is 124, and the output is what it had written."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    truncated: bool
    out_of_memory: bool = False
    disk_full: bool = False
    explanation: str | None = None
    """What it ran out of, and the setting to change."""
    session_opened: bool = False
    """Its session had no shell, so it ran in a new one."""
    session_ended: bool = False


@dataclass(frozen=True)
class Exit:
    """How a process ended."""

    exit_code: int
    timed_out: bool
    out_of_memory: bool = False
    disk_full: bool = False


@dataclass(frozen=True)
class Process:
    """A process as it was when the daemon replied. `exit` is None while it runs."""

    id: str
    pid: int
    command: str
    session: str | None
    terminal: bool
    output_start: int
    output_end: int
    exit: Exit | None


@dataclass(frozen=True)
class Session:
    """A shell that keeps its state between commands."""

    name: str
    pid: int
    user: str
    is_busy: bool


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed command's output."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class Output:
    """A piece of a process's output, or with `dropped`, the count of bytes that are no longer kept."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    next_offset: int
    dropped: int = 0


@dataclass(frozen=True)
class Template:
    """A template, or with `sandbox` set, a snapshot of that one."""

    id: str
    name: str
    created_at: str
    sandbox: str | None
    vcpus: int
    memory_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class File:
    """A file in a guest. `modified` is in seconds since 1970."""

    name: str
    path: str
    kind: Literal["file", "directory", "symlink", "other"]
    size_bytes: int
    mode: int
    owner: str
    group: str
    modified: int
    symlink_target: str | None


@dataclass(frozen=True)
class Metrics:
    """CPU time and device counters over a sandbox's life, and its VMM's memory now."""

    cpu_seconds: float
    vcpu_seconds: float
    rss_bytes: int
    pss_bytes: int
    private_bytes: int
    devices: dict[str, dict[str, int]]


@dataclass(frozen=True)
class Logs:
    """The ends of a guest's console and of its VMM's log."""

    console: str
    vmm: str


@dataclass(frozen=True)
class Event:
    """Something that has happened to the sandbox `id`, or to a template."""

    time: str
    event: str
    id: str | None = None
    state: str | None = None
    template: str | None = None
    detail: str | None = None
    duration_ms: float | None = None
    error: str | None = None
