"""What a call may raise. Each refusal has a class for what a caller can do about it."""

from __future__ import annotations

import os
from functools import cache
from typing import Any


class Error(RuntimeError):
    """A request was not carried out."""


class TransportError(Error):
    """The daemon could not be reached, or gave no whole reply. The request may have taken effect."""


class ApiError(Error):
    """The daemon refused or failed a request. `code` is the API's word for why, such as `busy`.

    If a call failed in the guest, this is also the matching `OSError`, such as `PermissionError`.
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
    """The request is wrong, or past a limit, and would be refused again."""


class NotFoundError(ApiError):
    """There is no such sandbox, template, file, process or session."""


class ConflictError(ApiError):
    """Something is in the way, or a pause, a rollback or a kill cut in."""


class SandboxFailedError(ApiError):
    """The sandbox must be rebooted, rolled back or killed."""


class SnapshotError(ApiError):
    """The snapshot is damaged, or this host cannot restore it."""


class NotSupportedError(ApiError):
    """The backend, or the template's guest agent, cannot do that."""


class BusyError(ApiError):
    """The same request may work in a moment."""


class NoRoomError(ApiError):
    """The host, or for a write the guest, lacks the memory or the disk."""


_CLASSES: dict[type[ApiError], tuple[str, ...]] = {
    BadRequestError: ("bad_request", "too_large"),
    NotFoundError: ("sandbox_not_found", "template_not_found", "file_not_found", "process_not_found"),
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
