"""A sandbox backend for deepagents: `create_deep_agent(model, backend=Sandbox())`."""

from __future__ import annotations

import errno
from typing import Any

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ._harness import LABEL, Leased, Options, blocking
from .errors import ApiError

_ERRORS: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
}


class Sandbox(BaseSandbox):
    """Its keywords are those of `Options`. The guest needs `python3`.

    The sandbox is killed by `close`, at the end of a `with` block, or when this object is dropped.
    """

    def __init__(self, template: str | None = None, *, timeout: float = 1800, **options: Any) -> None:
        self.leased = blocking(Leased.create(Options(template=template, **options), {LABEL: "deepagents"}))
        self._timeout = timeout

    @property
    def id(self) -> str:
        return self.leased.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return blocking(self.aexecute(command, timeout=timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        output, result = await self.leased.run_as_one_stream(
            command, timeout=self._timeout if timeout is None else timeout
        )
        return ExecuteResponse(output, result.exit_code, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [FileUploadResponse(path, blocking(self._move(path, contents))[1]) for path, contents in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [FileDownloadResponse(path, *blocking(self._move(path, None))) for path in paths]

    async def _move(self, path: str, contents: bytes | None) -> tuple[bytes | None, str | None]:
        """Write the file, or with no contents read it. Return what was read, and any error."""
        if not path.startswith("/"):
            return None, "invalid_path"
        sandbox, user = await self.leased.awake(), self.leased.options.user
        try:
            if contents is None:
                return await sandbox.read_file(path, user=user), None
            await sandbox.write_file(path, contents, user=user)
        except ApiError as error:
            return None, _ERRORS.get(error.errno, str(error))
        return None, None

    def close(self) -> None:
        self.leased.end()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
