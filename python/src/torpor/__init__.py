"""A client for the torpor daemon. The bench's provider is in `torpor.bench`."""

from .client import (
    ApiError,
    Client,
    Error,
    ExecResult,
    Exit,
    Output,
    Process,
    Sandbox,
    Session,
    TransportError,
)

__all__ = [
    "ApiError",
    "Client",
    "Error",
    "ExecResult",
    "Exit",
    "Output",
    "Process",
    "Sandbox",
    "Session",
    "TransportError",
]
