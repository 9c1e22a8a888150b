"""Commands, sessions, background processes and ports."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _replies as replies
from .._exchange import Call, Contents, Request, Stream, by_line, parse
from .._methods import call, stream
from ..models import (
    Chunk,
    ExecResult,
    Exit,
    Output,
    Process,
    Session,
)
from .requests import (
    Env,
    Ref,
    beyond,
    done,
    ignore,
    json_call,
    many,
    one,
    route_of,
    with_head,
)

#: The most input for a process that the daemon accepts in one request.
_PIECE = 1 << 20
#: Text for a login shell, or a program and its arguments.
Command = str | Sequence[str]


class CommandCalls:
    @call
    def exec(
        self,
        id: Ref,
        command: Command,
        *,
        stdin: Contents | str | None = None,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Env | None = None,
        user: str | None = None,
        session: str | None = None,
    ) -> Call[ExecResult]:
        """Run a command, and return its exit code and output. A paused sandbox is resumed first.

        `command` is text for a shell, or a list of a program and its arguments. It reads `stdin`.
        The command is killed after `timeout` seconds, and by default has no limit. With `session`, it runs in
        a persistent shell of that name, which keeps its working directory, variables and jobs.
        """
        body = dict(command=command, timeout_s=timeout, cwd=cwd, env=env, user=user, session=session)
        if stdin is None:
            return one(ExecResult, "POST", route_of(id, "exec"), body, beyond(timeout))
        request = Request(
            "POST", route_of(id, "exec", stdin=True), with_head(body, stdin), beyond(timeout), True
        )
        return Call([request], lambda text: replies.one(ExecResult)(parse(text)))

    @stream
    def exec_stream(
        self,
        id: Ref,
        command: Command,
        *,
        stdin: Contents | str = b"",
        timeout: float | None = None,
        cwd: str | None = None,
        env: Env | None = None,
        user: str | None = None,
        session: str | None = None,
    ) -> Stream[Chunk | Exit]:
        """Run a command as `exec` does, yielding each `Chunk` of output and finally its `Exit`.

        `stdin` is sent while the output is read. Abandoning the iterator early kills the command.
        """
        body = dict(command=command, timeout_s=timeout, cwd=cwd, env=env, user=user, session=session)
        contents = with_head(body, stdin)
        return Stream(
            Request("POST", route_of(id, "exec", "stream"), contents, None, True), by_line(replies.chunk)
        )

    @stream
    def forward(self, id: Ref, port: int, send: Contents) -> Stream[bytes]:
        """Connect to a TCP port on the guest's loopback interface, and yield the bytes that it sends.

        `send` is written to the port while the reply is read. When `send` ends, the sending half of the
        connection is closed.
        """
        return Stream(
            Request("POST", route_of(id, "forward", port=port), send, None, True), by_line(replies.forwarded)
        )

    @call
    def sessions(self, id: Ref) -> Call[list[Session]]:
        """List a sandbox's sessions, the persistent shells that `exec(session=...)` opens."""
        return many(Session, "GET", route_of(id, "sessions"))

    @call
    def end_session(self, id: Ref, name: str) -> Call[None]:
        """Close a session's shell. Its jobs end too, unless they were disowned or started with `nohup`."""
        return done("DELETE", route_of(id, "sessions", name))

    @call
    def start(
        self,
        id: Ref,
        command: Command,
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
        return json_call(replies.process, "POST", route_of(id, "processes"), {**body, "terminal": size})

    @call
    def processes(self, id: Ref) -> Call[list[Process]]:
        """List a sandbox's running background processes, and the last 64 that ended."""
        return json_call(replies.each(replies.process), "GET", route_of(id, "processes"))

    @call
    def process(self, id: Ref, process: str) -> Call[Process]:
        """Return a background process's current state. `process` is the id that `start` returned."""
        return json_call(replies.process, "GET", route_of(id, "processes", process))

    @stream
    def output(self, id: Ref, process: str, *, offset: int = 0, follow: bool = False) -> Stream[Output]:
        """Yield a process's output, starting at the byte `offset`.

        With `follow`, keep yielding until the process exits, and wait if the sandbox is paused. To continue
        after a `TransportError` or a `BusyError`, call again with the last piece's `next_offset`.
        """
        path = route_of(id, "processes", process, "output", offset=offset, follow=follow)
        return Stream(Request("GET", path, wait=None if follow else 0), by_line(replies.output))

    @call
    def send(self, id: Ref, process: str, data: bytes | str = b"", *, close: bool = False) -> Call[None]:
        """Write `data` to a process's standard input. With `close`, close that input afterwards."""
        whole = data.encode() if isinstance(data, str) else data
        starts = range(0, len(whole) or 1, _PIECE)
        paths = [
            route_of(id, "processes", process, "input", close=close and at == starts[-1]) for at in starts
        ]
        return Call(
            [Request("POST", path, whole[at : at + _PIECE]) for path, at in zip(paths, starts, strict=True)],
            ignore,
        )

    @call
    def signal(self, id: Ref, process: str, signal: int | str) -> Call[None]:
        """Send a signal to a process's process group. `signal` is a number, or a name such as `TERM`."""
        name = signal if isinstance(signal, str) else f"{signal:d}"
        return done("POST", route_of(id, "processes", process, "signal"), {"signal": name})

    @call
    def resize(self, id: Ref, process: str, rows: int, cols: int) -> Call[None]:
        """Change the size of a process's terminal."""
        return done("POST", route_of(id, "processes", process, "resize"), {"rows": rows, "cols": cols})

    @call
    def wait(self, id: Ref, process: str, *, timeout: float | None = None) -> Call[Exit | None]:
        """Wait for a process to exit. Return None if it is still running after `timeout` seconds."""
        path = route_of(id, "processes", process, "wait")
        return json_call(
            lambda reply: replies.process(reply).exit, "POST", path, {"timeout_s": timeout}, beyond(timeout)
        )

    @call
    def remove(self, id: Ref, process: str) -> Call[None]:
        """Kill a process and everything that it started, and discard its output and exit status."""
        return done("DELETE", route_of(id, "processes", process))
