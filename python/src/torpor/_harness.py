"""What the harnesses' providers share: their options, and a sandbox that does not outlive its harness."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import math
import re
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ._calls.commands import Command
from ._exchange import T
from ._handles import AsyncSandboxHandle
from .aio import AsyncClient
from .client import Client
from .errors import BusyError, Error, NotFoundError
from .models import ExecResult

#: The label that has the harness's name.
LABEL = "torpor.harness"
CUT = "\nThe command's output was cut at 8 MiB."
#: A list, which a command line may give as text with commas.
Names = Annotated[
    list[str], BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)
]
#: The templates that this process has made from images, so that a job asks a registry about each only once.
_pulled: set[str] = set()


class Options(BaseModel):
    """The sandbox to make. docs/harnesses.md describes each field."""

    model_config = ConfigDict(extra="forbid")

    template: str | None = None
    image: str | None = Field(default=None, pattern=r"^\S+$")
    dockerfile: str | None = None
    context: str | None = None
    cpu: float | None = None
    memory: int | str | None = None
    disk: int | str | None = None
    user: str | None = None
    cwd: str | None = None
    env: dict[str, str] = {}
    allow: Names | None = None
    models: Names | None = None
    secrets: Names | None = None
    mounts: list[dict[str, Any]] = []
    idle_ttl_s: float = 2
    pinned: bool = False
    lease_s: float = Field(default=180, ge=3)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


async def built(options: Options, *, afresh: bool = False) -> Options:
    """Build the image or the Dockerfile that the options name, and return options that name its template."""
    if options.template or not (options.image or options.dockerfile):
        return options
    client, source = AsyncClient(), options.image or str(Path(options.dockerfile or "").resolve())
    # A container has all of its host's memory, and a sandbox is charged only for what it uses.
    size = {
        "vcpus": options.cpu and math.ceil(options.cpu),
        "memory": options.memory or "2G",
        "disk": options.disk,
    }
    words = re.findall("[A-Za-z0-9]+", options.image or " ".join(Path(source).parts[-3:-1]))
    digest = hashlib.sha256(repr((source, options.context, size)).encode()).hexdigest()
    name = f"harness-{'-'.join(words)[-60:]}-{digest[:10]}"
    if afresh or name not in _pulled or name not in {each.name for each in await client.templates()}:
        text = f"FROM {source}\n" if options.image else Path(source).read_text("utf-8")
        files = b"" if options.image else Path(options.context or Path(source).parent)
        await patiently(
            lambda: client.build_dockerfile(name, text, files, replace=True, no_cache=afresh, **size)
        )
    if options.image:
        _pulled.add(name)
    return options.model_copy(update={"template": name, "cpu": None, "memory": None, "disk": None})


async def patiently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a harmless call for as long as the host has no room. The harness has its own timeouts."""
    while True:
        try:
            return await call()
        except BusyError:
            await asyncio.sleep(1)


def blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run it to its end for a harness that blocks, even if that is called from an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)


class Leased:
    """A sandbox whose kill deadline is put off for as long as this object, and so its process, lives."""

    def __init__(self, sandbox: AsyncSandboxHandle, options: Options) -> None:
        self.id, self.options, self._sandbox = sandbox.id, options, sandbox
        client, self._ended = Client(), threading.Event()
        # A thread goes on while the harness's event loop is blocked.
        self._renewer = threading.Thread(
            target=_renew, args=(client, self.id, options.lease_s, self._ended), daemon=True
        )
        self._renewer.start()
        self._end = weakref.finalize(self, _end, client, self.id, self._ended)

    @classmethod
    async def create(cls, options: Options, labels: Mapping[str, str]) -> Leased:
        options = await built(options)
        request = options.model_dump(
            include={"template", "cpu", "memory", "disk", "env", "mounts", "idle_ttl_s", "pinned"}
        )
        request |= {
            "metadata": labels,
            "idle_action": "pause",
            # A deadline would count the wait for room, so the sandbox gets that once it exists.
            "kill_unused_s": options.lease_s,
            "gateway": options.model_dump(include={"allow", "models", "secrets"}, exclude_none=True) or None,
            # With an outbound network, an empty list would allow everything.
            "network": None if options.allow is None else "none",
        }
        sandbox = await patiently(lambda: AsyncClient().create(**request))
        leased = cls(sandbox, options)
        await sandbox.set_kill(after=options.lease_s, unused=0)
        if options.cwd:
            await (await leased.awake()).make_dir(options.cwd)
        return leased

    async def awake(self) -> AsyncSandboxHandle:
        """Return the sandbox once it is running. On a full host, one request may not wait long enough."""
        return await patiently(self._sandbox.resume)

    async def run(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> ExecResult:
        cwd, user = cwd or self.options.cwd, user or self.options.user
        return await (await self.awake()).exec(
            command, stdin=stdin, timeout=timeout, cwd=cwd, env=env, user=user
        )

    async def run_as_one_stream(
        self, command: str, *, timeout: float | None, cwd: str | None = None
    ) -> tuple[str, ExecResult]:
        """Return its output as a terminal would have had it, with a line to say if it was ended or cut."""
        result = await self.run(f"exec 2>&1; {command}", timeout=timeout, cwd=cwd)
        ending = "\nThe command timed out, and was killed." if result.timed_out else ""
        return result.stdout + result.stderr + ending + (CUT if result.truncated else ""), result

    def end(self) -> None:
        """Kill the sandbox. This blocks."""
        self._end()

    def keep(self) -> None:
        """Leave the sandbox for a person to look at and kill. This blocks."""
        if self._end.detach():
            self._ended.set()
            self._renewer.join()
            Client().set_kill(self.id, after=0)


def _renew(client: Client, id: str, seconds: float, ended: threading.Event) -> None:
    wait = seconds / 3
    while not ended.wait(wait):
        try:
            client.set_kill(id, after=seconds)
            wait = seconds / 3
        except NotFoundError:
            return
        except Error:
            wait = 1  # The daemon may be restarting.


def _end(client: Client, id: str, ended: threading.Event) -> None:
    ended.set()
    # Its deadline sees to it if the daemon is away.
    with contextlib.suppress(Error):
        client.kill(id)
