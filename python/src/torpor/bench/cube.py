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
    """Has torpor, running on the Cube host, measure each pause's snapshot.

    Put it before the provider among a class's bases. Set `torpor` to use another socket than the default.
    """

    torpor: Client | None = None

    def pause(self, inst: SandboxInstance) -> None:
        """Pause, and begin to measure the snapshot on another thread."""
        super().pause(inst)  # type: ignore[misc]
        measuring = _measuring[inst.id] = _threads.submit(_measure, self.torpor or Client(), inst.id)
        self._size_log(inst).paused(measuring.result)

    def resume(self, inst: SandboxInstance) -> None:
        """Resume, once the snapshot that this may remove has been measured."""
        if measuring := _measuring.pop(inst.id, None):
            wait([measuring])
        super().resume(inst)  # type: ignore[misc]
        self._size_log(inst).resumed()

    def snapshot_sizes(self, inst: SandboxInstance) -> dict[str, Any] | None:
        """Give the sizes of each step's pause in turn, and then those of the last pause."""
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
