"""A sandbox provider for Agentix. Each sandbox is a request to the CAPE pool that the daemon uses."""

from __future__ import annotations

import os

from agentix.provider.base import (  # type: ignore[import-not-found]
    Sandbox,
    SandboxConfig,
    SandboxId,
    SandboxInfo,
    SandboxProvider,
)

from .aio import AsyncClient
from .errors import NotFoundError

#: Longer than a request may wait in the queue, which `cape.create_timeout` limits.
_CREATE_WAIT = 366 * 24 * 3600


class TorporProvider(SandboxProvider):  # type: ignore[misc]
    """Runs Agentix's sandboxes on CAPE, through the torpor daemon.

    The daemon tracks them, so they survive a crash of this process, and any process can `get` or `delete`
    one.
    """

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        self._client = AsyncClient(socket)

    async def create(self, config: SandboxConfig) -> Sandbox:
        """Start a sandbox, and wait for its runtime. A failure or cancellation cancels the CAPE request."""
        resource = config.resource
        sizes = {"gpus": resource.gpu, "cpu": resource.cpu, "memory": resource.memory} if resource else {}
        # No idle timer: calls to the runtime bypass the daemon, so a busy sandbox would look idle.
        made = await AsyncClient(self._client.socket, _CREATE_WAIT).create(
            backend="cape", image=config.image, bundle=config.bundle, env=config.env, idle_ttl_s=0, **sizes
        )
        return Sandbox(sandbox_id=SandboxId(made.id), runtime_url=made.runtime_url, status=made.state)

    async def get(self, sandbox_id: SandboxId) -> SandboxInfo:
        """Return a sandbox's status and URL, or raise KeyError if it does not exist.

        If its CAPE request has ended, the status is `exited` and the URL is empty.
        """
        try:
            found = await self._client.inspect(sandbox_id)
        except NotFoundError as cause:
            raise KeyError(f"Sandbox not found: {sandbox_id}") from cause
        status = "exited" if found.state == "failed" else found.state
        return SandboxInfo(sandbox_id=sandbox_id, runtime_url=found.runtime_url or "", status=status)

    async def delete(self, sandbox_id: SandboxId) -> None:
        """Kill the sandbox. The daemon retries cancelling its CAPE request until CAPE confirms it."""
        await self._client.kill(sandbox_id)
