"""The daemon as a whole, and the figures that it keeps."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .. import _replies as replies
from .._exchange import Call, Request, Stream, by_line
from .._methods import call, stream
from ..models import (
    Event,
    Logs,
    Metrics,
)
from .requests import (
    Body,
    Ref,
    json_call,
    one,
    path_of,
    route_of,
)


class HostCalls:
    @call
    def health(self) -> Call[dict[str, Any]]:
        """Return the daemon's status, its VMM, its sandbox counts and its memory budget."""
        return json_call(dict, "GET", "/v1/health")

    @call
    def usage(self) -> Call[dict[str, Any]]:
        """Return how much disk space the sandboxes, snapshots and templates use."""
        return json_call(dict, "GET", "/v1/usage")

    @call
    def vmms(self) -> Call[list[dict[str, Any]]]:
        """Return CPU, memory and I/O figures for every VMM on the host, whether or not torpor started it."""
        return json_call(replies.each(dict), "GET", "/v1/vmms")

    @call
    def prometheus(self) -> Call[str]:
        """Return the daemon's metrics in Prometheus's text format."""
        return Call([Request("GET", "/metrics")], bytes.decode)

    @stream
    def events(self) -> Stream[Event]:
        """Yield events, such as creates, pauses and kills, until the daemon stops.

        The subscription begins when iteration does. Earlier events are not replayed.
        """
        return Stream(Request("GET", "/v1/events", wait=None), by_line(replies.one(Event)))

    @call
    def request(self, method: str, path: str, body: Body | None = None) -> Call[Any]:
        """Call any JSON route by its path, and return the decoded reply.

        Fields of `body` whose value is None are not sent.
        """
        return replace(json_call(lambda reply: reply, method, path, body), through=None)

    @call
    def snapshot_sizes(self, id: Ref) -> Call[dict[str, Any] | None]:
        """Return the sizes of the files that the last pause saved, or None if there has been no pause."""
        return json_call(lambda sizes: sizes, "GET", route_of(id, "snapshot-sizes"))

    @call
    def cube_sizes(self, id: str) -> Call[dict[str, Any]]:
        """Return the sizes of a CubeSandbox sandbox's pause snapshot. `id` is CubeSandbox's id for it."""
        return json_call(dict, "GET", path_of("cube", "sandboxes", id, "snapshot-sizes"))

    @call
    def metrics(self, id: Ref) -> Call[Metrics]:
        """Return a sandbox's CPU time, memory use and device counters. A paused sandbox stays paused."""
        return one(Metrics, "GET", route_of(id, "metrics"))

    @call
    def logs(self, id: Ref) -> Call[Logs]:
        """Return the last 64 KiB of the guest's console output and of its VMM's log."""
        return one(Logs, "GET", route_of(id, "logs"))
