"""The methods of both clients, each declared once.

A declaration does no I/O. It returns the request to send and the way to read the reply, and each client
carries that out in its own way. To add a method, add it to `Calls` and to docs/python-reference.md.
"""

from __future__ import annotations

import builtins
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from stat import S_IFIFO
from typing import Any
from urllib.parse import quote, urlencode

from . import _replies as replies
from ._exchange import Call, Contents, Request, Stream, T, after, by_line, encode, parse
from ._methods import call, stream
from .models import (
    Chunk,
    Event,
    ExecResult,
    Exit,
    File,
    FileChange,
    Logs,
    Metrics,
    Model,
    ModelCall,
    Output,
    Process,
    Sandbox,
    Secret,
    Session,
    Template,
)

DEFAULT_SOCKET = "/run/torpor/torpor.sock"
#: Longer than the daemon's own default limits together, so that its clearer error comes first.
DEFAULT_TIMEOUT = 600.0
#: The most input for a process that the daemon accepts in one request.
_PIECE = 1 << 20
Body = Mapping[str, object]
Env = Mapping[str, str]


class Calls:
    """What `Client` and `AsyncClient` have in common: their constructor and their methods."""

    def __init__(
        self, socket: str | os.PathLike[str] | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.socket = os.fspath(socket or os.environ.get("TORPOR_SOCKET") or DEFAULT_SOCKET)
        self.timeout = timeout

    def _timeout_for(self, request: Request) -> float | None:
        return None if request.wait is None else self.timeout + request.wait

    @call
    def health(self) -> Call[dict[str, Any]]:
        """Return the daemon's status, its VMM, its sandbox counts and its memory budget."""
        return _json(dict, "GET", "/v1/health")

    @call
    def usage(self) -> Call[dict[str, Any]]:
        """Return how much disk space the sandboxes, snapshots and templates use."""
        return _json(dict, "GET", "/v1/usage")

    @call
    def vmms(self) -> Call[builtins.list[dict[str, Any]]]:
        """Return CPU, memory and I/O figures for every VMM on the host, whether or not torpor started it."""
        return _json(replies.each(dict), "GET", "/v1/vmms")

    @call
    def prometheus(self) -> Call[str]:
        """Return the daemon's metrics in Prometheus's text format."""
        return Call([Request("GET", "/metrics")], bytes.decode)

    @stream
    def events(self) -> Stream[Event]:
        """Yield events, such as creates, pauses and kills, until the daemon stops.

        The subscription begins when iteration does. Earlier events are not replayed.
        """
        return Stream(Request("GET", "/v1/events", wait=None), by_line(replies.one(Event)))

    @call
    def request(self, method: str, path: str, body: Body | None = None) -> Call[Any]:
        """Call any JSON route by its path, and return the decoded reply.

        Fields of `body` whose value is None are not sent.
        """
        return replace(_json(lambda reply: reply, method, path, body), through=None)

    @call
    def create(self, /, template: str | None = None, **options: object) -> Call[Sandbox]:
        """Create a sandbox from a template or a snapshot, and return once it can run commands.

        `template` defaults to the one named `default`. `options` are the other fields of the API's request,
        such as `metadata`, `env`, `idle_ttl_s` and `gateway`.
        """
        return _one(Sandbox, "POST", "/v1/sandboxes", {"template": template, **options})

    @call
    def list(self) -> Call[builtins.list[Sandbox]]:
        """List all sandboxes, whatever their state, oldest first."""
        return _many(Sandbox, "GET", "/v1/sandboxes")

    @call
    def inspect(self, id: str) -> Call[Sandbox]:
        """Return a sandbox's current state and settings. A paused sandbox stays paused."""
        return _one(Sandbox, "GET", _route(id))

    @call
    def pause(self, id: str) -> Call[Sandbox]:
        """Save a sandbox to disk and stop its VMM, which frees its memory.

        Returns once the saved state is durable. Pausing a paused sandbox does nothing.
        """
        return _one(Sandbox, "POST", _route(id, "pause", sizes=True))

    @call
    def resume(self, id: str) -> Call[Sandbox]:
        """Resume a paused sandbox, and return once it can run commands.

        Resuming a running sandbox does nothing.
        """
        return _one(Sandbox, "POST", _route(id, "resume"))

    @call
    def reboot(
        self,
        id: str,
        *,
        force: bool = False,
        cpu: float | None = None,
        memory: int | str | None = None,
        disk: int | str | None = None,
    ) -> Call[Sandbox]:
        """Boot a sandbox again from its own disk. Its files are kept, and its processes are lost.

        The reboot is refused if the disk is damaged, or if the latest writes to it exist only in saved memory
        that cannot be restored. Pass `force=True` to accept that loss.

        `cpu`, `memory` and `disk` give it another size. The last two are bytes, or text such as `"4G"`.
        """
        body = {"force": force, "cpu": cpu, "memory": memory, "disk": disk}
        return _one(Sandbox, "POST", _route(id, "reboot"), body)

    @call
    def kill(self, id: str) -> Call[None]:
        """Destroy a sandbox in any state, and delete its files. An unknown id is not an error."""
        return _done("DELETE", _route(id))

    @call
    def set_idle(self, id: str, ttl: float, action: str | None = None) -> Call[Sandbox]:
        """Pause a sandbox whenever no request has used it for `ttl` seconds. 0 turns the timer off.

        With `action="kill"` the sandbox is killed instead. If `action` is omitted, it is not changed.
        """
        return _one(Sandbox, "PUT", _route(id, "idle"), {"idle_ttl_s": ttl, "idle_action": action})

    @call
    def set_kill(self, id: str, *, after: float | None = None, unused: float | None = None) -> Call[Sandbox]:
        """Set the timers that kill a sandbox, in seconds. They are independent of the idle timer.

        `after` counts from now, and kills the sandbox even if it is in use. `unused` kills it once no request
        has used it for that long. 0 turns a timer off, and an omitted timer is not changed.
        """
        body = {"kill_after_s": after, "kill_unused_s": unused}
        return _one(Sandbox, "PUT", _route(id, "idle"), body)

    @call
    def pin(self, id: str, pinned: bool = True) -> Call[Sandbox]:
        """Keep a sandbox awake whatever its guest does, or with `pinned=False` let it sleep again."""
        return _one(Sandbox, "PUT", _route(id, "idle"), {"pinned": pinned})

    @call
    def set_labels(self, id: str, metadata: Env) -> Call[Sandbox]:
        """Replace all of a sandbox's labels with `metadata`. A paused sandbox stays paused."""
        return _one(Sandbox, "PUT", _route(id, "metadata"), {"metadata": metadata})

    @call
    def snapshot(self, id: str, name: str | None = None, *, replace: bool = False) -> Call[Template]:
        """Save a sandbox's memory and disk as a snapshot, which `create` and `rollback` accept.

        `name` defaults to the snapshot's id. With `replace`, an existing snapshot of that name is replaced.
        """
        return _one(Template, "POST", _route(id, "snapshots"), {"name": name, "replace": replace or None})

    @call
    def rollback(self, id: str, snapshot: str | None = None, *, call: int | None = None) -> Call[Sandbox]:
        """Restore a sandbox's memory and disk from a snapshot, given by name or id.

        With `call`, it goes back to that kept call to a model, and sends it again. With neither, it goes back
        to its last pause.
        """
        return _one(Sandbox, "POST", _route(id, "rollback"), {"snapshot": snapshot, "call": call})

    @call
    def diff(self, id: str, other: str | None = None) -> Call[builtins.list[FileChange]]:
        """List the files that a sandbox has added, changed and removed, sorted by path.

        `other` is a template, a snapshot or another sandbox. The default is the sandbox's own template.
        """
        return _many(FileChange, "GET", _route(id, "diff", other=other))

    @call
    def fork(
        self, id: str, count: int = 1, *, metadata: Env | None = None, call: int | None = None
    ) -> Call[builtins.list[Sandbox]]:
        """Fork the sandbox `count` times. If any fork fails, none is kept.

        Each fork starts with a copy of the sandbox's memory and disk. `metadata` adds to its labels.
        With `call`, the forks go on from that kept call to a model, and each sends it again.
        """
        return _many(
            Sandbox, "POST", _route(id, "fork"), {"count": count, "metadata": metadata, "call": call}
        )

    @call
    def set_gateway(self, /, id: str, **changes: object) -> Call[Sandbox]:
        """Change what a sandbox may reach, without waking it.

        The keywords are `models`, `secrets`, `allow`, `deny`, `rules` and `keep_calls`. One that is omitted
        is not changed.
        """
        return _one(Sandbox, "PUT", _route(id, "gateway"), changes)

    @call
    def calls(self, id: str, *, bodies: bool = False) -> Call[builtins.list[ModelCall]]:
        """List a sandbox's calls to models. With `bodies`, kept calls have their requests and replies."""
        return _many(ModelCall, "GET", _route(id, "calls", bodies=bodies))

    @call
    def models(self) -> Call[builtins.list[Model]]:
        """List the models that sandboxes may be given."""
        return _many(Model, "GET", "/v1/models")

    @call
    def add_model(self, name: str, url: str, *, api: str = "openai", key: str | None = None) -> Call[Model]:
        """Add a model, or replace the one of that name. `url` is the base URL that its SDK would take."""
        return _one(Model, "PUT", _path("models", name), {"url": url, "api": api, "key": key})

    @call
    def remove_model(self, name: str) -> Call[None]:
        """Remove a model. Calls to it are refused from now on."""
        return _done("DELETE", _path("models", name))

    @call
    def secrets(self) -> Call[builtins.list[Secret]]:
        """List the secrets that sandboxes may be given, without their values."""
        return _many(Secret, "GET", "/v1/secrets")

    @call
    def add_secret(self, name: str, value: str, *, hosts: Sequence[str]) -> Call[Secret]:
        """Add a secret, or replace the one of that name. Only `hosts` are ever sent it."""
        return _one(Secret, "PUT", _path("secrets", name), {"value": value, "hosts": hosts})

    @call
    def remove_secret(self, name: str) -> Call[None]:
        """Remove a secret. Its placeholder is sent as it is from now on."""
        return _done("DELETE", _path("secrets", name))

    @call
    def snapshot_sizes(self, id: str) -> Call[dict[str, Any] | None]:
        """Return the sizes of the files that the last pause saved, or None if there has been no pause."""
        return _json(lambda sizes: sizes, "GET", _route(id, "snapshot-sizes"))

    @call
    def metrics(self, id: str) -> Call[Metrics]:
        """Return a sandbox's CPU time, memory use and device counters. A paused sandbox stays paused."""
        return _one(Metrics, "GET", _route(id, "metrics"))

    @call
    def logs(self, id: str) -> Call[Logs]:
        """Return the last 64 KiB of the guest's console output and of its VMM's log."""
        return _one(Logs, "GET", _route(id, "logs"))

    @call
    def exec(
        self,
        id: str,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Env | None = None,
        user: str | None = None,
        session: str | None = None,
    ) -> Call[ExecResult]:
        """Run a shell command, and return its exit code and output. A paused sandbox is resumed first.

        The command is killed after `timeout` seconds, and by default has no limit. With `session`, it runs in
        a persistent shell of that name, which keeps its working directory, variables and jobs.
        """
        body = dict(command=command, timeout_s=timeout, cwd=cwd, env=env, user=user, session=session)
        return _one(ExecResult, "POST", _route(id, "exec"), body, _beyond(timeout))

    @stream
    def exec_stream(
        self,
        id: str,
        command: str,
        *,
        stdin: Contents = b"",
        timeout: float | None = None,
        cwd: str | None = None,
        env: Env | None = None,
        user: str | None = None,
        session: str | None = None,
    ) -> Stream[Chunk | Exit]:
        """Run a shell command as `exec` does, yielding each `Chunk` of output and finally its `Exit`.

        `stdin` is sent while the output is read. Abandoning the iterator early kills the command.
        """
        body = dict(command=command, timeout_s=timeout, cwd=cwd, env=env, user=user, session=session)
        contents = after((encode(body) or b"") + b"\n", stdin)
        return Stream(
            Request("POST", _route(id, "exec", "stream"), contents, None, True), by_line(replies.chunk)
        )

    @stream
    def forward(self, id: str, port: int, send: Contents) -> Stream[bytes]:
        """Connect to a TCP port on the guest's loopback interface, and yield the bytes that it sends.

        `send` is written to the port while the reply is read. When `send` ends, the sending half of the
        connection is closed.
        """
        return Stream(
            Request("POST", _route(id, "forward", port=port), send, None, True), by_line(replies.forwarded)
        )

    @call
    def sessions(self, id: str) -> Call[builtins.list[Session]]:
        """List a sandbox's sessions, the persistent shells that `exec(session=...)` opens."""
        return _many(Session, "GET", _route(id, "sessions"))

    @call
    def end_session(self, id: str, name: str) -> Call[None]:
        """Close a session's shell. Its jobs end too, unless they were disowned or started with `nohup`."""
        return _done("DELETE", _route(id, "sessions", name))

    @call
    def start(
        self,
        id: str,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Env | None = None,
        user: str | None = None,
        session: str | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> Call[Process]:
        """Start a command in the background. It keeps running through pauses and daemon restarts.

        `stdin=True` keeps its standard input open for `send`. `terminal=(rows, columns)` runs it on a
        terminal of that size. The other arguments are those of `exec`.
        """
        body = dict(
            command=command, timeout_s=timeout, cwd=cwd, env=env, user=user, session=session, stdin=stdin
        )
        size = terminal and {"rows": terminal[0], "cols": terminal[1]}
        return _json(replies.process, "POST", _route(id, "processes"), {**body, "terminal": size})

    @call
    def processes(self, id: str) -> Call[builtins.list[Process]]:
        """List a sandbox's running background processes, and the last 64 that ended."""
        return _json(replies.each(replies.process), "GET", _route(id, "processes"))

    @call
    def process(self, id: str, process: str) -> Call[Process]:
        """Return a background process's current state. `process` is the id that `start` returned."""
        return _json(replies.process, "GET", _route(id, "processes", process))

    @stream
    def output(self, id: str, process: str, *, offset: int = 0, follow: bool = False) -> Stream[Output]:
        """Yield a process's output, starting at the byte `offset`.

        With `follow`, keep yielding until the process exits, and wait if the sandbox is paused. To continue
        after a `TransportError` or a `BusyError`, call again with the last piece's `next_offset`.
        """
        path = _route(id, "processes", process, "output", offset=offset, follow=follow)
        return Stream(Request("GET", path, wait=None if follow else 0), by_line(replies.output))

    @call
    def send(self, id: str, process: str, data: bytes | str = b"", *, close: bool = False) -> Call[None]:
        """Write `data` to a process's standard input. With `close`, close that input afterwards."""
        whole = data.encode() if isinstance(data, str) else data
        starts = range(0, len(whole) or 1, _PIECE)
        paths = [_route(id, "processes", process, "input", close=close and at == starts[-1]) for at in starts]
        return Call(
            [Request("POST", path, whole[at : at + _PIECE]) for path, at in zip(paths, starts, strict=True)],
            _ignore,
        )

    @call
    def signal(self, id: str, process: str, signal: int | str) -> Call[None]:
        """Send a signal to a process's process group. `signal` is a number, or a name such as `TERM`."""
        name = signal if isinstance(signal, str) else f"{signal:d}"
        return _done("POST", _route(id, "processes", process, "signal"), {"signal": name})

    @call
    def resize(self, id: str, process: str, rows: int, cols: int) -> Call[None]:
        """Change the size of a process's terminal."""
        return _done("POST", _route(id, "processes", process, "resize"), {"rows": rows, "cols": cols})

    @call
    def wait(self, id: str, process: str, *, timeout: float | None = None) -> Call[Exit | None]:
        """Wait for a process to exit. Return None if it is still running after `timeout` seconds."""
        path = _route(id, "processes", process, "wait")
        return _json(
            lambda reply: replies.process(reply).exit, "POST", path, {"timeout_s": timeout}, _beyond(timeout)
        )

    @call
    def remove(self, id: str, process: str) -> Call[None]:
        """Kill a process and everything that it started, and discard its output and exit status."""
        return _done("DELETE", _route(id, "processes", process))

    @call
    def read_file(self, id: str, path: str, *, user: str | None = None) -> Call[bytes]:
        """Return the contents of a file in the sandbox."""
        return Call([Request("GET", _route(id, "files", path=path, user=user))], bytes)

    @call
    def write_file(
        self,
        id: str,
        path: str,
        contents: Contents | str,
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> Call[File]:
        """Write a file in the sandbox, creating it and its parent directories if necessary.

        An existing file keeps its old contents until all of the new ones have arrived.
        """
        route = _route(id, "files", path=path, user=user, mode=None if mode is None else f"{mode:o}")
        return Call(
            [Request("PUT", route, contents.encode() if isinstance(contents, str) else contents)],
            lambda text: replies.one(File)(parse(text)),
        )

    @call
    def stat(self, id: str, path: str, *, user: str | None = None) -> Call[File]:
        """Return a file's type, size, owner and mode. A symbolic link is not followed."""
        return _one(File, "GET", _route(id, "files", "stat", path=path, user=user))

    @call
    def list_dir(self, id: str, path: str, *, user: str | None = None) -> Call[builtins.list[File]]:
        """List a directory's entries, in no particular order."""
        return _many(File, "GET", _route(id, "files", "list", path=path, user=user))

    @call
    def make_dir(self, id: str, path: str, *, user: str | None = None) -> Call[File]:
        """Create a directory and any missing parents. It is not an error if the directory exists."""
        return _one(File, "POST", _route(id, "files", "mkdir", path=path, user=user))

    @call
    def symlink(self, id: str, path: str, target: str, *, user: str | None = None) -> Call[File]:
        """Create a symbolic link at `path` that points to `target`."""
        return _one(File, "POST", _route(id, "files", "symlink", path=path, to=target, user=user))

    @call
    def link(self, id: str, path: str, original: str, *, user: str | None = None) -> Call[File]:
        """Create a hard link at `path` to the file `original`, replacing any file at `path`."""
        return _one(File, "POST", _route(id, "files", "link", path=path, to=original, user=user))

    @call
    def mknod(
        self, id: str, path: str, mode: int = S_IFIFO | 0o644, device: int = 0, *, user: str | None = None
    ) -> Call[File]:
        """Create a FIFO or a device file. `mode` and `device` mean what they do in `os.mknod`."""
        route = _route(id, "files", "mknod", path=path, mode=f"{mode:o}", device=device, user=user)
        return _one(File, "POST", route)

    @call
    def set_attributes(
        self,
        id: str,
        path: str,
        *,
        mode: int | None = None,
        modified_ns: int | None = None,
        capabilities: bytes | None = None,
        user: str | None = None,
    ) -> Call[File]:
        """Change a file's mode, modification time or capabilities. A symbolic link is not followed.

        Omitted attributes are not changed. `modified_ns` is in nanoseconds since 1970, and `capabilities` is
        the raw value of the extended attribute `security.capability`.
        """
        seconds, nanos = (None, None) if modified_ns is None else divmod(modified_ns, 10**9)
        route = _route(
            id,
            "files",
            "attributes",
            path=path,
            user=user,
            modified=seconds,
            modified_nanos=nanos,
            mode=None if mode is None else f"{mode:o}",
            capabilities=None if capabilities is None else capabilities.hex(),
        )
        return _one(File, "POST", route)

    @call
    def rename(self, id: str, path: str, to: str, *, user: str | None = None) -> Call[File]:
        """Move the file or directory at `path` to the path `to`."""
        return _one(File, "POST", _route(id, "files", "rename", path=path, to=to, user=user))

    @call
    def remove_file(self, id: str, path: str, *, user: str | None = None) -> Call[None]:
        """Remove a file, or a directory with all of its contents. A missing path is not an error."""
        return _done("DELETE", _route(id, "files", path=path, user=user))

    @call
    def templates(self) -> Call[builtins.list[Template]]:
        """List the templates and snapshots, sorted by name."""
        return _many(Template, "GET", "/v1/templates")

    @call
    def template(self, name: str) -> Call[Template]:
        """Return the template or snapshot that has this name or id."""
        return _one(Template, "GET", _path("templates", name))

    @call
    def template_sizes(self, name: str) -> Call[dict[str, Any]]:
        """Return the sizes of a template's or a snapshot's files."""
        return _json(dict, "GET", _path("templates", name, "snapshot-sizes"))

    @call
    def cube_sizes(self, id: str) -> Call[dict[str, Any]]:
        """Return the sizes of a CubeSandbox sandbox's pause snapshot. `id` is CubeSandbox's id for it."""
        return _json(dict, "GET", _path("cube", "sandboxes", id, "snapshot-sizes"))

    @call
    def build_template(
        self, /, name: str, kernel: str | os.PathLike[str], **options: object
    ) -> Call[Template]:
        """Build a template: boot `kernel`, run any set-up commands, and save the VM.

        `options` are the other fields of the API's request, such as `root` and `setup`. All paths must be
        absolute, and refer to the daemon's host.
        """
        return _one(
            Template, "POST", "/v1/templates", {"name": name, "kernel": os.fspath(kernel), **options}, None
        )

    @call
    def build_dockerfile(
        self, /, name: str, dockerfile: str, files: Contents = b"", **options: object
    ) -> Call[Template]:
        """Build a template from a Dockerfile's text. `files` is a tar archive of what it copies.

        `options` are the other fields of the API's request, such as `build_args` and `memory`.
        """
        head = encode({"name": name, "dockerfile": dockerfile, **options}) or b""
        return Call(
            [Request("POST", "/v1/builds", after(head + b"\n", files), wait=None)],
            lambda text: replies.built([parse(line) for line in text.splitlines()]),
        )

    @call
    def prune_cache(self) -> Call[None]:
        """Remove the cached steps of builds, and the cached sizes of templates."""
        return Call([Request("DELETE", "/v1/builds/cache", wait=None)], _ignore)

    @call
    def remove_template(self, name: str) -> Call[None]:
        """Remove a template or a snapshot. Sandboxes that were created from it are not affected."""
        return _done("DELETE", _path("templates", name))

    @stream
    def export(self, id: str, *, thin: bool = False) -> Stream[bytes]:
        """Yield an archive of a sandbox, in pieces, for `import_archive`.

        A `thin` archive omits the sandbox's template, which the importing host must already have.
        """
        return Stream(Request("GET", _route(id, "export", thin=thin)), lambda piece: [piece])

    @stream
    def export_template(self, name: str, *, thin: bool = False) -> Stream[bytes]:
        """Yield an archive of a template or a snapshot, in pieces, for `import_archive`.

        A `thin` archive of a snapshot omits its template, which the importing host must already have.
        """
        return Stream(Request("GET", _path("templates", name, "export", thin=thin)), lambda piece: [piece])

    @call
    def import_archive(
        self, archive: Contents, *, name: str | None = None, keep_keys: bool = False
    ) -> Call[str]:
        """Import an archive from `export` or `export_template`, and return the id of what it held.

        The id is a new one. `name` renames an imported template or snapshot. With `keep_keys`, it may use
        the models and secrets of this host that have the names of those that it had.
        """
        return Call(
            [Request("POST", _path("import", name=name, keep_keys=keep_keys), archive)],
            lambda text: str(parse(text)["id"]),
        )


def _route(id: str, /, *rest: str, **query: str | int | None) -> str:
    if not id:
        raise ValueError("the sandbox's id is empty")
    return _path("sandboxes", id, *rest, **query)


def _path(*parts: str, **query: str | int | None) -> str:
    given = {
        name: os.fsencode(value) if isinstance(value, str) else json.dumps(value)
        for name, value in query.items()
        if value is not None
    }
    # Dots are escaped so that no HTTP library takes the name ".." for the parent path.
    path = "/v1/" + "/".join(quote(part, safe="").replace(".", "%2E") for part in parts)
    return f"{path}?{urlencode(given)}" if given else path


def _beyond(timeout: float | None) -> float | None:
    return max(timeout, 0) if timeout else None


def _json(
    read: Callable[[Any], T], method: str, path: str, body: Body | None = None, wait: float | None = 0
) -> Call[T]:
    through = (lambda request: read(request(method, path, body))) if wait == 0 else None
    return Call(
        [Request(method, path, encode(body), wait)], lambda text: read(parse(text) if text else None), through
    )


def _one(model: type[T], method: str, path: str, body: Body | None = None, wait: float | None = 0) -> Call[T]:
    return _json(replies.one(model), method, path, body, wait)


def _many(model: type[T], method: str, path: str, body: Body | None = None) -> Call[list[T]]:
    return _json(replies.each(replies.one(model)), method, path, body)


def _done(method: str, path: str, body: Body | None = None) -> Call[None]:
    return _json(_ignore, method, path, body)


def _ignore(_: object) -> None:
    pass
