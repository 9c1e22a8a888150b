"""Errors in the bench's terms. It retries a pause or a resume if the message holds one of a few words."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import ApiError, Error, TransportError

log = logging.getLogger("torpor.bench")

RETRY_WORDS = re.compile(
    "50[0234]|429|rate[ -]limit|timeout|timed out|context deadline exceeded"
    "|connection (reset|refused)|aborted|temporarily unavailable",
    re.IGNORECASE,
)
#: After these the sandbox is as it was, and the cause may pass.
TRANSIENT_CODES = frozenset({"busy", "guest_failed", "internal", "vmm_failed", "vmm_unavailable"})


def is_transient(error: Error) -> bool:
    return not isinstance(error, ApiError) or error.code in TRANSIENT_CODES


@contextmanager
def worded_for_retry() -> Iterator[None]:
    """Reword an error so that the bench retries it exactly if that could help."""
    try:
        yield
    except TransportError as error:
        raise TransportError(f"temporarily unavailable: {error}") from error
    except ApiError as error:
        if is_transient(error):
            raise ApiError(error.status, error.code, f"temporarily unavailable: {error}") from error
        # An id, a size or a path can hold "500" by chance.
        if RETRY_WORDS.search(error.message):
            log.error("%s: %r", error.code, error.message)
            raise ApiError(error.status, error.code, f"{error.code}; the log has the cause") from error
        raise
