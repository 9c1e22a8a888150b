"""Snapshot sizes, kept from each pause until the bench asks for them."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from ..errors import Error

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
        self._unasked: deque[Callable[[], Sizes | None]] = deque(maxlen=MOST_KEPT)
        self._latest: Callable[[], Sizes | None] = lambda: None
        self._in_step = False

    def resumed(self) -> None:
        self._in_step = True

    def paused(self, sizes: Callable[[], Sizes | None]) -> None:
        """`sizes` is called only when the bench asks, since it is timing the pause."""
        self._latest = sizes
        if self._in_step:
            self._unasked.append(sizes)
        self._in_step = False

    def take(self) -> Sizes | None:
        """Give the oldest step's sizes that have not been asked for, or else the last pause's."""
        try:
            sizes = (self._unasked.popleft() if self._unasked else self._latest)()
        except Error as error:
            log.warning("a pause has no snapshot sizes: %s", error)
            return None
        # The bench spreads these over its event, where the daemon's count would replace its own.
        return sizes and {key: value for key, value in sizes.items() if key != "pause_seq"}
