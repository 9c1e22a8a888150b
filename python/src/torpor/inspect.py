"""A sandbox for Inspect: `Task(..., sandbox="torpor")`."""

from __future__ import annotations

import asyncio
import errno
import posixpath
import sys
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    is_compose_yaml,
    is_dockerfile,
    parse_compose_yaml,
    sandboxenv,
)

from ._compose import options_of_service
from ._harness import LABEL, Leased, Options, built
from .aio import AsyncClient
from .errors import ApiError, BadRequestError, NotFoundError

__all__ = ["Options", "TorporSandbox"]

#: The sandboxes of each configuration whose samples have not been cleaned up.
_open: dict[SandboxEnvironmentConfigType | None, set[Leased]] = {}
#: What each task's options were built into when it began.
_built: dict[Options, Options] = {}


async def _read(config: SandboxEnvironmentConfigType | None) -> tuple[Options, list[str]]:
    """Return the options, and a command that is to run in each sandbox."""
    if is_compose_yaml(config):
        return options_of_service(
            parse_compose_yaml(config).model_dump(exclude_none=True), Path(config).parent
        )
    if isinstance(config, ComposeConfig):
        return options_of_service(config.model_dump(exclude_none=True), Path())
    if not isinstance(config, str):
        return Options(**dict(config or {})), []
    if is_dockerfile(config):
        return Options(dockerfile=config), []
    try:
        return Options(template=(await AsyncClient().template(config)).name), []
    except NotFoundError:
        return Options(image=config), []


@sandboxenv(name="torpor")
class TorporSandbox(SandboxEnvironment):
    def __init__(self, leased: Leased, user: str, cwd: str) -> None:
        super().__init__()
        self.leased, self._user, self._cwd = leased, user, cwd

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Options | ComposeConfig:
        return ComposeConfig(**config) if "services" in config else Options(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        options, _ = await _read(config)
        _built[options] = await built(options)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        options, command = await _read(config)
        leased = await Leased.create(
            _built.get(options, options), {LABEL: "inspect", "inspect.task": task_name}
        )
        _open.setdefault(config, set()).add(leased)
        if command:
            await (await leased.awake()).start(command, cwd=options.cwd, user=options.user)
        # A file call that names no user would have root's rights.
        user, cwd = (await leased.run(["/bin/sh", "-c", "id -u; pwd"])).stdout.splitlines()
        return {"default": cls(leased, options.user or user, cwd)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for leased in (environment.as_type(cls).leased for environment in environments.values()):
            await asyncio.to_thread(leased.end)
            _open.get(config, set()).discard(leased)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        for leased in _open.pop(config, ()):
            await asyncio.to_thread(leased.end if cleanup else leased.keep)
            if not cleanup:
                print(f"Kept {leased.id}; remove it with `inspect sandbox cleanup torpor`", file=sys.stderr)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        for sandbox in await AsyncClient().list(metadata={LABEL: "inspect"}):
            if id in (None, sandbox.id):
                await sandbox.kill()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        cwd = posixpath.join(self._cwd, cwd or "")
        try:
            result = await self.leased.run(cmd, stdin=input, cwd=cwd, env=env, user=user, timeout=timeout)
        except ApiError as error:
            # As under Docker, a program, a directory or a user that is missing makes only the command fail.
            if error.errno == errno.EACCES or not (error.errno or isinstance(error, BadRequestError)):
                raise
            return ExecResult(False, 127 if error.errno == errno.ENOENT else 126, "", str(error))
        if result.timed_out:
            raise SandboxTimeoutError(
                f"The command timed out after {timeout} seconds", result.stdout, reason="command"
            )
        if result.truncated:
            raise OutputLimitExceededError("8 MiB", result.stdout)
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        sandbox = await self.leased.awake()
        await sandbox.write_file(posixpath.join(self._cwd, file), contents, user=user or self._user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        sandbox, contents = await self.leased.awake(), bytearray()
        async for piece in sandbox.read_stream(posixpath.join(self._cwd, file), user=user or self._user):
            contents += piece
            if len(contents) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return contents.decode() if text else bytes(contents)
