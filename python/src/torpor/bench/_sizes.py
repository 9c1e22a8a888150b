"""Snapshot sizes, kept from each pause until the bench asks for them."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from ..client import Error

log = logging.getLogger("torpor.bench")

Sizes = dict[str, Any]
#: For a caller that pauses and never asks.
MOST_KEPT = 1024


class SizeLog:
    """One sandbox's sizes.

    The bench asks once for each pause that ends a step, but later and from another thread, when the
    sandbox may have been paused again. It does not ask about the initial pause, which is the only one
    that no resume comes before.
    """

    def __init__(self) -> None:
        self._unasked: deque[Sizes | None] = deque(maxlen=MOST_KEPT)
        self._latest: Sizes | None = None
        self._in_step = False

    def resumed(self) -> None:
        self._in_step = True

    def paused(self, measure: Callable[[], Sizes | None]) -> None:
        """Never raises an error of the daemon's, since the pause itself has worked."""
        try:
            sizes = measure()
        except Error as error:
            log.warning("a pause has no snapshot sizes: %s", error)
            sizes = None
        # The bench spreads these over its event, where the daemon's count would replace its own.
        self._latest = sizes and {key: value for key, value in sizes.items() if key != "pause_seq"}
        if self._in_step:
            self._unasked.append(self._latest)
        self._in_step = False

    def take(self) -> Sizes | None:
        """Give the oldest step's sizes that have not been asked for, or else the last pause's."""
        try:
            return self._unasked.popleft()
        except IndexError:
            return self._latest
