"""Snapshot sizes for the bench's own cubesandbox provider, whose SDK reports none."""

from __future__ import annotations

import logging
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from ..client import Client
from ._contract import SandboxInstance
from ._sizes import SizeLog, Sizes

log = logging.getLogger("torpor.bench")


class CubeSizesMixin:
    """Has torpor, running on the Cube host, measure each pause's snapshot.

    Put it before the provider among a class's bases. Set `torpor` to use another socket than the default.
    """

    torpor: Client | None = None

    def pause(self, inst: SandboxInstance) -> None:
        """Pause, and measure the snapshot before a resume can change it."""
        super().pause(inst)  # type: ignore[misc]
        self._size_log(inst).paused(lambda: _measure(self.torpor or Client(), inst.id))

    def resume(self, inst: SandboxInstance) -> None:
        """Resume, and note that the next pause ends a step."""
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
    sizes: Sizes = client.request("GET", f"/v1/cube/sandboxes/{quote(id, safe='')}/snapshot-sizes")
    if sizes.get("reason"):
        _warn_once(sizes["reason"])
    return sizes


@lru_cache
def _warn_once(reason: str) -> None:
    log.warning("some snapshot sizes are unknown, and the bench's sheet will show them as 0: %s", reason)
