"""Clients for the torpor daemon. `torpor.bench`, `torpor.agentix` and `torpor.pool` build on them."""

from .aio import AsyncClient
from .client import Client
from .errors import (
    ApiError,
    BadRequestError,
    BusyError,
    ConflictError,
    Error,
    NoRoomError,
    NotFoundError,
    NotSupportedError,
    SandboxFailedError,
    SnapshotError,
    TransportError,
)
from .models import (
    Chunk,
    Event,
    ExecResult,
    Exit,
    File,
    Logs,
    Metrics,
    Output,
    Process,
    Sandbox,
    Session,
    Template,
)

__all__ = [
    "ApiError",
    "AsyncClient",
    "BadRequestError",
    "BusyError",
    "Chunk",
    "Client",
    "ConflictError",
    "Error",
    "Event",
    "ExecResult",
    "Exit",
    "File",
    "Logs",
    "Metrics",
    "NoRoomError",
    "NotFoundError",
    "NotSupportedError",
    "Output",
    "Process",
    "Sandbox",
    "SandboxFailedError",
    "Session",
    "SnapshotError",
    "Template",
    "TransportError",
]
