"""A sandbox provider for Agentix. Each sandbox is a lease on the CAPE pool that the daemon drives."""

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

#: Longer than a lease may wait in the queue, which `cape.create_timeout` limits.
_CREATE_WAIT = 366 * 24 * 3600


class TorporProvider(SandboxProvider):  # type: ignore[misc]
    """The daemon keeps the leases, so any process can `get` or `delete` one, and a crash here loses none."""

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        self._client = AsyncClient(socket)

    async def create(self, config: SandboxConfig) -> Sandbox:
        """Return once the bundle answers. A failure or a cancellation gives the lease up."""
        resource = config.resource
        sizes = {"gpus": resource.gpu, "cpu": resource.cpu, "memory": resource.memory} if resource else {}
        # Calls to the runtime pass the daemon by, so it would take a busy sandbox for an idle one.
        made = await AsyncClient(self._client.socket, _CREATE_WAIT).create(
            backend="cape", image=config.image, bundle=config.bundle, env=config.env, idle_ttl_s=0, **sizes
        )
        return Sandbox(sandbox_id=SandboxId(made.id), runtime_url=made.runtime_url, status=made.state)

    async def get(self, sandbox_id: SandboxId) -> SandboxInfo:
        """Raise KeyError if there is no such sandbox. One whose lease has ended is `exited`, with no URL."""
        try:
            found = await self._client.inspect(sandbox_id)
        except NotFoundError as cause:
            raise KeyError(f"Sandbox not found: {sandbox_id}") from cause
        status = "exited" if found.state == "failed" else found.state
        return SandboxInfo(sandbox_id=sandbox_id, runtime_url=found.runtime_url or "", status=status)

    async def delete(self, sandbox_id: SandboxId) -> None:
        """Give the lease up. The daemon repeats the cancel until CAPE confirms it."""
        await self._client.kill(sandbox_id)
