"""Snapshot sizes for the bench's own cubesandbox provider, whose SDK reports none."""

from __future__ import annotations

import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any

from ..client import Client
from ._contract import SandboxInstance
from ._sizes import SizeLog, Sizes

log = logging.getLogger("torpor.bench")
_threads = ThreadPoolExecutor(8)
_measuring: dict[str, Future[Sizes]] = {}


class CubeSizesMixin:
    """Adds snapshot sizes to the bench's cubesandbox provider. A torpor daemon on the host measures them.

    List it before the provider in a class's bases. To use a socket other than the default, set the attribute
    `torpor` to a `Client`.
    """

    torpor: Client | None = None

    def pause(self, inst: SandboxInstance) -> None:
        """Pause the sandbox, and start measuring its snapshot on another thread."""
        super().pause(inst)  # type: ignore[misc]
        measuring = _measuring[inst.id] = _threads.submit(_measure, self.torpor or Client(), inst.id)
        self._size_log(inst).paused(measuring.result)

    def resume(self, inst: SandboxInstance) -> None:
        """Resume the sandbox. Wait for any measurement first, since resuming may delete the snapshot."""
        if measuring := _measuring.pop(inst.id, None):
            wait([measuring])
        super().resume(inst)  # type: ignore[misc]
        self._size_log(inst).resumed()

    def snapshot_sizes(self, inst: SandboxInstance) -> dict[str, Any] | None:
        """Return the sizes of the oldest step not yet reported, or else those of the latest pause."""
        return self._size_log(inst).take()

    def _size_log(self, inst: SandboxInstance) -> SizeLog:
        # Made on first use, so that the mixin needs no part in the provider's construction.
        logs: dict[str, SizeLog] = vars(self).setdefault("_size_logs", {})
        return logs.setdefault(inst.id, SizeLog())


def _measure(client: Client, id: str) -> Sizes:
    sizes = client.cube_sizes(id)
    if sizes.get("reason"):
        _warn_once(sizes["reason"])
    return sizes


@lru_cache
def _warn_once(reason: str) -> None:
    log.warning("some snapshot sizes are unknown, and the bench's sheet will show them as 0: %s", reason)
