"""The API's routes. Each function here becomes a method of both clients."""

from __future__ import annotations

import builtins
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from stat import S_IFIFO
from typing import Any
from urllib.parse import quote, urlencode

from . import _replies as replies
from ._exchange import Call, Contents, Request, Stream, T, after, by_line, encode, parse
from .models import (
    Chunk,
    Event,
    ExecResult,
    Exit,
    File,
    Logs,
    Metrics,
    Output,
    Process,
    Sandbox,
    Session,
    Template,
)

_PIECE = 1 << 20
Body = Mapping[str, object]
Env = Mapping[str, str]


def health() -> Call[dict[str, Any]]:
    """Say how the daemon and its VMM are."""
    return _json(dict, "GET", "/v1/health")


def usage() -> Call[dict[str, Any]]:
    """Say where the state directory's space goes."""
    return _json(dict, "GET", "/v1/usage")


def vmms() -> Call[builtins.list[dict[str, Any]]]:
    """Measure every VMM on the host, whoever started it."""
    return _json(replies.each(dict), "GET", "/v1/vmms")


def prometheus() -> Call[str]:
    """Give what Prometheus would scrape."""
    return Call([Request("GET", "/metrics")], bytes.decode)


def events() -> Stream[Event]:
    """Follow what happens from the first step of the iteration on, until the daemon stops."""
    return Stream(Request("GET", "/v1/events", wait=None), by_line(replies.one(Event)))


def request(method: str, path: str, body: Body | None = None) -> Call[Any]:
    """Call any route that takes and gives JSON. Fields of `body` that are None are left out."""
    return replace(_json(lambda reply: reply, method, path, body), through=None)


def create(template: str | None = None, **options: object) -> Call[Sandbox]:
    """Create a sandbox that answers commands.

    `options` are the request's other fields, such as `metadata`, `env`, `idle_ttl_s` and `backend`.
    """
    return _json(replies.one(Sandbox), "POST", "/v1/sandboxes", {"template": template, **options})


def list() -> Call[builtins.list[Sandbox]]:
    """List the sandboxes in every state, oldest first."""
    return _json(replies.each(replies.one(Sandbox)), "GET", "/v1/sandboxes")


def inspect(id: str) -> Call[Sandbox]:
    """Describe a sandbox, without waking it."""
    return _json(replies.one(Sandbox), "GET", _route(id))


def pause(id: str) -> Call[Sandbox]:
    """Return once the snapshot is durable and the VMM is gone. Repeating it is harmless."""
    return _json(replies.one(Sandbox), "POST", _route(id, "pause", sizes=True))


def resume(id: str) -> Call[Sandbox]:
    """Return once the guest has answered. Repeating it is harmless."""
    return _json(replies.one(Sandbox), "POST", _route(id, "resume"))


def reboot(id: str, *, force: bool = False) -> Call[Sandbox]:
    """Boot a sandbox afresh on its own disk.

    With `force`, do so even if the disk is damaged, or if the last writes to it are in memory that
    cannot be restored.
    """
    return _json(replies.one(Sandbox), "POST", _route(id, "reboot"), {"force": force})


def kill(id: str) -> Call[None]:
    """End a sandbox in any state, and delete its files. An unknown id is no error."""
    return _done("DELETE", _route(id))


def set_idle(id: str, ttl: float, action: str | None = None) -> Call[Sandbox]:
    """Pause or kill it after `ttl` seconds without use. 0 is never."""
    return _json(replies.one(Sandbox), "PUT", _route(id, "idle"), {"idle_ttl_s": ttl, "idle_action": action})


def set_kill(id: str, *, after: float | None = None, unused: float | None = None) -> Call[Sandbox]:
    """Kill it `after` seconds from now, or once it has been `unused` for so many. 0 is never.

    Both are independent of the idle TTL. One that is left out stays as it is.
    """
    body = {"kill_after_s": after, "kill_unused_s": unused}
    return _json(replies.one(Sandbox), "PUT", _route(id, "idle"), body)


def set_labels(id: str, metadata: Env) -> Call[Sandbox]:
    """Replace its labels, without waking it."""
    return _json(replies.one(Sandbox), "PUT", _route(id, "metadata"), {"metadata": metadata})


def snapshot(id: str, name: str | None = None, *, replace: bool = False) -> Call[Template]:
    """Save its memory and disk, as a template."""
    return _json(
        replies.one(Template), "POST", _route(id, "snapshots"), {"name": name, "replace": replace or None}
    )


def rollback(id: str, snapshot: str) -> Call[Sandbox]:
    """Put it back as a snapshot has it."""
    return _json(replies.one(Sandbox), "POST", _route(id, "rollback"), {"snapshot": snapshot})


def fork(id: str, count: int = 1, *, metadata: Env | None = None) -> Call[builtins.list[Sandbox]]:
    """Make copies of it, or none."""
    return _json(
        replies.each(replies.one(Sandbox)), "POST", _route(id, "fork"), {"count": count, "metadata": metadata}
    )


def snapshot_sizes(id: str) -> Call[dict[str, Any] | None]:
    """Give the sizes that were recorded at the last pause, or None before the first."""
    return _json(lambda sizes: sizes, "GET", _route(id, "snapshot-sizes"))


def metrics(id: str) -> Call[Metrics]:
    """Measure it, without waking it."""
    return _json(replies.one(Metrics), "GET", _route(id, "metrics"))


def logs(id: str) -> Call[Logs]:
    """Give the ends of its console and of its VMM's log."""
    return _json(replies.one(Logs), "GET", _route(id, "logs"))


def exec(
    id: str,
    command: str,
    *,
    timeout: float | None = None,
    cwd: str | None = None,
    env: Env | None = None,
    user: str | None = None,
    session: str | None = None,
) -> Call[ExecResult]:
    """Run shell text, waking the sandbox if it is paused. With no `timeout` it may run for ever.

    With `session`, it runs in the shell of that name, which keeps its directory, variables and jobs.
    """
    body = dict(command=command, timeout_s=timeout, cwd=cwd, env=env, user=user, session=session)
    return _json(replies.one(ExecResult), "POST", _route(id, "exec"), body, _beyond(timeout))


def exec_stream(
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
    """Run shell text, giving its output as it comes and then its `Exit`. To stop iterating kills it."""
    body = dict(command=command, timeout_s=timeout, cwd=cwd, env=env, user=user, session=session)
    contents = after((encode(body) or b"") + b"\n", stdin)
    return Stream(Request("POST", _route(id, "exec", "stream"), contents, None, True), by_line(replies.chunk))


def forward(id: str, port: int, send: Contents) -> Stream[bytes]:
    """Connect to a TCP port on the guest's loopback, and give what it says. `send` ends in a half-close."""
    return Stream(
        Request("POST", _route(id, "forward", port=port), send, None, True), by_line(replies.forwarded)
    )


def sessions(id: str) -> Call[builtins.list[Session]]:
    """List the shells that are open."""
    return _json(replies.each(replies.one(Session)), "GET", _route(id, "sessions"))


def end_session(id: str, name: str) -> Call[None]:
    """Hang up a session's shell, which ends the jobs that it has not disowned."""
    return _done("DELETE", _route(id, "sessions", name))


def start(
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
    """Start a process that outlives this call, any pause, and the daemon.

    `stdin` keeps its input open for `send`. `terminal` gives it one, of so many rows and columns.
    """
    body = dict(command=command, timeout_s=timeout, cwd=cwd, env=env, user=user, session=session, stdin=stdin)
    size = terminal and {"rows": terminal[0], "cols": terminal[1]}
    return _json(replies.process, "POST", _route(id, "processes"), {**body, "terminal": size})


def processes(id: str) -> Call[builtins.list[Process]]:
    """List the processes that are running, and the last that ended."""
    return _json(replies.each(replies.process), "GET", _route(id, "processes"))


def process(id: str, process: str) -> Call[Process]:
    """Describe a process."""
    return _json(replies.process, "GET", _route(id, "processes", process))


def output(id: str, process: str, *, offset: int = 0, follow: bool = False) -> Stream[Output]:
    """Read a process's output from `offset`. With `follow`, go on through any pause until it exits.

    After a `TransportError` or a `BusyError`, call again with the last `next_offset`.
    """
    path = _route(id, "processes", process, "output", offset=offset, follow=follow)
    return Stream(Request("GET", path, wait=None if follow else 0), by_line(replies.output))


def send(id: str, process: str, data: bytes | str = b"", *, close: bool = False) -> Call[None]:
    """Write to a process's input, and with `close`, end it."""
    whole = data.encode() if isinstance(data, str) else data
    starts = range(0, len(whole) or 1, _PIECE)
    paths = [_route(id, "processes", process, "input", close=close and at == starts[-1]) for at in starts]
    return Call(
        [Request("POST", path, whole[at : at + _PIECE]) for path, at in zip(paths, starts, strict=True)],
        _ignore,
    )


def signal(id: str, process: str, signal: int | str) -> Call[None]:
    """Signal a process's group, by number or by a name such as `TERM`."""
    name = signal if isinstance(signal, str) else f"{signal:d}"
    return _done("POST", _route(id, "processes", process, "signal"), {"signal": name})


def resize(id: str, process: str, rows: int, cols: int) -> Call[None]:
    """Change the size of a process's terminal."""
    return _done("POST", _route(id, "processes", process, "resize"), {"rows": rows, "cols": cols})


def wait(id: str, process: str, *, timeout: float | None = None) -> Call[Exit | None]:
    """Wait for a process to exit. Gives None if it is still running after `timeout`."""
    path = _route(id, "processes", process, "wait")
    return _json(
        lambda reply: replies.process(reply).exit, "POST", path, {"timeout_s": timeout}, _beyond(timeout)
    )


def remove(id: str, process: str) -> Call[None]:
    """Kill a process with all that it started, and forget it."""
    return _done("DELETE", _route(id, "processes", process))


def read_file(id: str, path: str, *, user: str | None = None) -> Call[bytes]:
    """Give a file's contents."""
    return Call([Request("GET", _route(id, "files", path=path, user=user))], bytes)


def write_file(
    id: str, path: str, contents: Contents | str, *, mode: int | None = None, user: str | None = None
) -> Call[File]:
    """Replace a file's contents, once all of them have arrived."""
    route = _route(id, "files", path=path, user=user, mode=None if mode is None else f"{mode:o}")
    return Call(
        [Request("PUT", route, contents.encode() if isinstance(contents, str) else contents)],
        lambda text: replies.one(File)(parse(text)),
    )


def stat(id: str, path: str, *, user: str | None = None) -> Call[File]:
    """Describe a file, without following a symlink."""
    return _json(replies.one(File), "GET", _route(id, "files", "stat", path=path, user=user))


def list_dir(id: str, path: str, *, user: str | None = None) -> Call[builtins.list[File]]:
    """List a directory, in no order."""
    return _json(replies.each(replies.one(File)), "GET", _route(id, "files", "list", path=path, user=user))


def make_dir(id: str, path: str, *, user: str | None = None) -> Call[File]:
    """Make a directory and its parents, if they are missing."""
    return _json(replies.one(File), "POST", _route(id, "files", "mkdir", path=path, user=user))


def symlink(id: str, path: str, target: str, *, user: str | None = None) -> Call[File]:
    """Make `path` a link to `target`."""
    return _json(replies.one(File), "POST", _route(id, "files", "symlink", path=path, to=target, user=user))


def link(id: str, path: str, original: str, *, user: str | None = None) -> Call[File]:
    """Make `path` a hard link to `original`, in place of any file that has its name."""
    return _json(replies.one(File), "POST", _route(id, "files", "link", path=path, to=original, user=user))


def mknod(
    id: str, path: str, mode: int = S_IFIFO | 0o644, device: int = 0, *, user: str | None = None
) -> Call[File]:
    """Make a FIFO or a device, as `os.mknod` does."""
    route = _route(id, "files", "mknod", path=path, mode=f"{mode:o}", device=device, user=user)
    return _json(replies.one(File), "POST", route)


def set_attributes(
    id: str,
    path: str,
    *,
    mode: int | None = None,
    modified_ns: int | None = None,
    capabilities: bytes | None = None,
    user: str | None = None,
) -> Call[File]:
    """Set those that are given, without following a symlink. `capabilities` is `security.capability`."""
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
    return _json(replies.one(File), "POST", route)


def rename(id: str, path: str, to: str, *, user: str | None = None) -> Call[File]:
    """Rename a file or a directory."""
    return _json(replies.one(File), "POST", _route(id, "files", "rename", path=path, to=to, user=user))


def remove_file(id: str, path: str, *, user: str | None = None) -> Call[None]:
    """Remove a file or a whole directory, if it is there."""
    return _done("DELETE", _route(id, "files", path=path, user=user))


def templates() -> Call[builtins.list[Template]]:
    """List the templates and snapshots, by name."""
    return _json(replies.each(replies.one(Template)), "GET", "/v1/templates")


def template(name: str) -> Call[Template]:
    """Describe a template or a snapshot."""
    return _json(replies.one(Template), "GET", _path("templates", name))


def template_sizes(name: str) -> Call[dict[str, Any]]:
    """Measure a template's or a snapshot's files."""
    return _json(dict, "GET", _path("templates", name, "snapshot-sizes"))


def cube_sizes(id: str) -> Call[dict[str, Any]]:
    """Measure the snapshot of one of CubeSandbox's sandboxes."""
    return _json(dict, "GET", _path("cube", "sandboxes", id, "snapshot-sizes"))


def build_template(name: str, kernel: str | os.PathLike[str], **options: object) -> Call[Template]:
    """Build one from absolute paths on the daemon's host. `options` are fields such as `root` and `setup`."""
    return _json(
        replies.one(Template),
        "POST",
        "/v1/templates",
        {"name": name, "kernel": os.fspath(kernel), **options},
        None,
    )


def remove_template(name: str) -> Call[None]:
    """Remove a template or a snapshot. Its sandboxes are not affected."""
    return _done("DELETE", _path("templates", name))


def export(id: str, *, thin: bool = False) -> Stream[bytes]:
    """Give an archive of a sandbox, in pieces. A `thin` one leaves out the template."""
    return Stream(Request("GET", _route(id, "export", thin=thin)), lambda piece: [piece])


def export_template(name: str, *, thin: bool = False) -> Stream[bytes]:
    """The same, of a template or a snapshot."""
    return Stream(Request("GET", _path("templates", name, "export", thin=thin)), lambda piece: [piece])


def import_archive(archive: Contents, *, name: str | None = None) -> Call[str]:
    """Bring in what an export gave, and give the new id."""
    return Call([Request("POST", _path("import", name=name), archive)], lambda text: str(parse(text)["id"]))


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
    # A library would take a name of dots for a step up the path.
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


def _done(method: str, path: str, body: Body | None = None) -> Call[None]:
    return _json(_ignore, method, path, body)


def _ignore(_: object) -> None:
    pass
