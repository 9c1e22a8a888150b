"""The results that calls return."""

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
    #: How many times it has been paused.
    pause_seq: int
    #: Why the state is `failed`.
    error: str | None
    created_at: str
    vcpus: int
    memory_bytes: int
    idle_action: str
    idle_ttl_s: float | None = None
    #: The id of the sandbox that this one was forked from.
    parent: str | None = None
    #: The URL of its Agentix runtime, if it runs one.
    runtime_url: str | None = None
    #: The sizes of the saved files. Set only in the result of `pause`.
    snapshot_sizes: dict[str, Any] | None = field(default=None, compare=False)
    #: Set, with an explanation, while the guest is stopped for lack of the host's disk space or memory.
    stalled: str | None = None
    #: The time at which it will be killed, even if it is in use.
    kill_at: str | None = None
    #: It will be killed after this many seconds of idleness.
    kill_unused_s: float | None = None
    #: Why it is running or paused, such as `cpu`, `idle`, `user` or `waiting_for_room`.
    why: str | None = field(default=None, compare=False)
    #: The name and pid of a process that keeps it awake, if one is known.
    busy_process: str | None = field(default=None, compare=False)
    #: The memory that it is charged now, against the host's budget.
    charged_bytes: int = field(default=0, compare=False)
    #: Whether it is kept awake, whatever its guest does.
    pinned: bool = False
    #: Its models, secrets and outbound rules, if its connections go through the gateway.
    gateway: dict[str, Any] | None = field(default=None, compare=False)
    #: Its volumes and host directories, as `create` takes them.
    mounts: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Model:
    """A model that sandboxes may call. Its key stays in the daemon."""

    name: str
    url: str
    api: Literal["openai", "anthropic"]
    has_key: bool


@dataclass(frozen=True)
class Secret:
    """A secret that the gateway puts in place of `placeholder`, in HTTPS requests to `hosts`."""

    name: str
    hosts: list[str]
    placeholder: str


@dataclass(frozen=True)
class ModelCall:
    """A call that a sandbox has made to a model. `duration_s` is None until the reply is whole."""

    number: int
    model: str
    path: str
    started_at: str
    duration_s: float | None
    #: For how much of that time the sandbox was paused.
    asleep_s: float
    status: int | None
    input_tokens: int | None
    output_tokens: int | None
    #: Why the reply did not come whole.
    error: str | None
    #: Whether the sandbox can be forked from this call, or rolled back to it.
    has_checkpoint: bool
    #: The bodies of a call that was kept, if they were asked for. Each is parsed if it is JSON.
    request: Any = None
    reply: Any = None
    is_truncated: bool = False


@dataclass(frozen=True)
class ExecResult:
    """A command's exit code and output. After a timeout, the code is 124 and the output is partial."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    #: Whether some output was dropped. At most 8 MiB of each stream is kept.
    truncated: bool
    out_of_memory: bool = False
    disk_full: bool = False
    #: A message for people, if it ran out of time, memory or disk space, or its session ended.
    explanation: str | None = None
    #: Whether a new shell was opened for its session.
    session_opened: bool = False
    #: Whether its session's shell exited.
    session_ended: bool = False


@dataclass(frozen=True)
class Exit:
    """How a process ended. `exit_code` is 124 after a timeout, and 128 plus the number after a signal."""

    exit_code: int
    timed_out: bool
    out_of_memory: bool = False
    disk_full: bool = False


@dataclass(frozen=True)
class Process:
    """A background process as it was when the daemon replied. `exit` is None while it runs."""

    id: str
    pid: int
    command: str
    session: str | None
    terminal: bool
    #: The offset of the oldest byte of output that is still kept.
    output_start: int
    #: How many bytes it has written, to both streams together.
    output_end: int
    exit: Exit | None


@dataclass(frozen=True)
class Session:
    """A named shell that keeps its state between commands. `is_busy` is true while it runs one."""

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
    """A piece of a background process's output. To read on from here, pass `next_offset` to `output`.

    If `dropped` is not 0, the piece has no data, and marks a gap of that many bytes that are no longer kept.
    """

    stream: Literal["stdout", "stderr"]
    data: bytes
    next_offset: int
    dropped: int = 0


@dataclass(frozen=True)
class Template:
    """A template or a snapshot. A snapshot's `sandbox` is the id of the sandbox that it was taken from."""

    id: str
    name: str
    created_at: str
    sandbox: str | None
    vcpus: int
    memory_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class Volume:
    """Files that outlive sandboxes. They are in the directory `path` on the host."""

    id: str
    name: str
    created_at: str
    #: The most that it may hold.
    size_bytes: int
    used_bytes: int
    path: str
    #: The ids of those that mount it.
    sandboxes: list[str]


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
class FileChange:
    """A file or a directory that differs. A byte of `path` that is not UTF-8 is written as an escape."""

    path: str
    change: Literal["added", "changed", "removed"]
    is_dir: bool


@dataclass(frozen=True)
class Metrics:
    """A sandbox's total CPU time and device counters, and the current memory use of its VMM."""

    cpu_seconds: float
    vcpu_seconds: float
    rss_bytes: int
    pss_bytes: int
    private_bytes: int
    devices: dict[str, dict[str, int]]


@dataclass(frozen=True)
class Logs:
    """The last 64 KiB of a guest's console output and of its VMM's log."""

    console: str
    vmm: str


@dataclass(frozen=True)
class Event:
    """Something that happened to a sandbox or a template. `event` says what, such as `pause` or `kill`."""

    time: str
    event: str
    id: str | None = None
    state: str | None = None
    template: str | None = None
    detail: str | None = None
    duration_ms: float | None = None
    error: str | None = None
