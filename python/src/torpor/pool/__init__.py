"""Sandboxes on many hosts, through Ray. This needs the extra `torpor[ray]`."""

from ._cluster import HostDownError
from ._handle import Handle
from ._pool import Host, Pool

__all__ = ["Handle", "Host", "HostDownError", "Pool"]
