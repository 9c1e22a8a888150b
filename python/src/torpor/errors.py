"""The exceptions that calls raise. The API's error codes are grouped by what a caller can do about them."""

from __future__ import annotations

import os
from functools import cache
from typing import Any


class Error(RuntimeError):
    """The base class of all of torpor's errors."""


class TransportError(Error):
    """The daemon was unreachable, timed out or disconnected. The request may still have taken effect."""


class ApiError(Error):
    """The daemon replied with an error.

    `status` is the HTTP status, `code` is the API's error code, such as `busy`, and `message` gives the
    cause. If a system call failed in the guest, `errno` is set, and the exception is also an instance of
    the matching `OSError`, such as `PermissionError`.
    """

    def __init__(self, status: int, code: str, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.errno = status, code, message, errno
        self.strerror = errno and os.strerror(errno)

    def __reduce__(self) -> tuple[Any, ...]:
        return refusal, (self.status, self.code, self.message, self.errno)

    def __str__(self) -> str:
        return self.message


class BadRequestError(ApiError):
    """An argument is invalid or exceeds a limit. Retrying will not help."""


class NotFoundError(ApiError):
    """There is no such sandbox, template, volume, file, process or session."""


class ConflictError(ApiError):
    """The request conflicts with what exists, such as a name in use, or another operation interrupted it."""


class SandboxFailedError(ApiError):
    """The sandbox is in the state `failed`. Reboot it, roll it back or kill it."""


class SnapshotError(ApiError):
    """The snapshot is damaged, or this host cannot restore it."""


class NotSupportedError(ApiError):
    """The sandbox's backend, or the guest agent in its template, does not support this call."""


class BusyError(ApiError):
    """The daemon is temporarily at a limit. Retry after a short wait."""


class NoRoomError(ApiError):
    """The host has too little memory or disk space, or a write found the sandbox's own disk full."""


_CLASSES: dict[type[ApiError], tuple[str, ...]] = {
    BadRequestError: ("bad_request", "too_large"),
    NotFoundError: (
        "sandbox_not_found",
        "template_not_found",
        "volume_not_found",
        "file_not_found",
        "process_not_found",
    ),
    ConflictError: ("conflict", "interrupted"),
    SandboxFailedError: ("sandbox_failed",),
    SnapshotError: ("snapshot_damaged", "snapshot_incompatible"),
    NotSupportedError: ("not_supported",),
    BusyError: ("busy",),
    NoRoomError: ("no_memory", "no_disk_space"),
}


@cache
def _class_for(code: str, errno: int | None) -> type[ApiError]:
    kind = next((kind for kind, codes in _CLASSES.items() if code in codes), ApiError)
    return type(kind.__name__, (kind, type(OSError(errno, ""))), {"__module__": __name__}) if errno else kind


def refusal(status: int, code: str, message: str, errno: int | None = None) -> ApiError:
    return _class_for(code, errno)(status, code, message, errno)
