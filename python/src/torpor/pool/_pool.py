"""Placing sandboxes, and emptying hosts."""

from __future__ import annotations

import builtins
import contextlib
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .._exchange import T
from ..errors import BusyError, Error, NoRoomError, NotFoundError, SnapshotError, TransportError
from ._cluster import LABEL, HostDownError, cluster
from ._handle import Handle, locate

#: A daemon takes 16 exports and imports at once, and a target may be serving other drains.
_MOVES_AT_ONCE = 4
#: What one host may say and the next not.
_LOCAL = (BusyError, NoRoomError, SnapshotError, HostDownError, TransportError)


@dataclass(frozen=True)
class Host:
    """A host as it was when it replied. The counts cover all of its daemon's sandboxes."""

    name: str
    is_drained: bool
    #: Whether its VMM works.
    is_usable: bool
    sandboxes: int
    budget_bytes: int
    #: The RAM of its running sandboxes.
    charged_bytes: int
    #: Creates and resumes that are waiting for room.
    waiting: int


class Pool:
    """The sandboxes on every Ray node that has the label `torpor=NAME`. Call `ray.init` first.

    It holds nothing, so any process may make one, and all see the same.
    """

    def create(self, template: str = "default", *, host: str | None = None, **options: object) -> Handle:
        """Create a sandbox where there is room, copying its template there if need be.

        `options` are those of `Client.create`.
        """

        def on(name: str) -> Handle:
            return Handle(cluster.call(name, "create", template, options), name)

        return on(host) if host else self._somewhere(on)

    def get(self, id: str) -> Handle:
        """Find a sandbox, by asking every host."""
        return Handle(id, locate(id))

    def list(self) -> builtins.list[Handle]:
        """List the sandboxes of the hosts that answer."""
        found = {id: host for host, (ids, _) in cluster.survey("census").items() for id in ids}
        return [Handle(id, host) for id, host in found.items()]

    def hosts(self) -> builtins.list[Host]:
        """List the hosts that answer, by name."""
        return [Host(name, **room) for name, room in sorted(cluster.survey("room").items())]

    def remove_template(self, name: str) -> None:
        """Remove a template or a snapshot from the hosts that answer."""
        cluster.survey("remove_template", name)

    def drain(self, host: str) -> int:
        """Close a host, move its sandboxes and the templates that it alone has, and count the sandboxes.

        Each is paused once no call is using it. If some cannot be moved, the rest are, and this then raises.
        """
        cluster.repeat(host, "set_drained", True)
        moved, faults = 0, dict[str, Error]()

        def evict(id: str) -> bool:
            try:
                self._somewhere(Handle(id, host).move)
            except NotFoundError:
                return False
            except Error as error:
                faults[id] = error
            return id not in faults

        with ThreadPoolExecutor(_MOVES_AT_ONCE) as threads:
            while True:
                residents, arriving = cluster.repeat(host, "census")
                if ids := [id for id in residents if id not in faults]:
                    moved += sum(threads.map(evict, ids))
                elif arriving:
                    time.sleep(0.1)
                else:
                    break
        staying = {each.name for each in self.hosts() if not each.is_drained}
        safe = {
            name for other, names in cluster.survey("templates").items() if other in staying for name in names
        }
        for name in set(cluster.repeat(host, "templates")) - safe:
            self._somewhere(lambda target: cluster.repeat(target, "fetch_template", name))  # noqa: B023
        if faults:
            raise Error(f"{host} still has " + "; ".join(f"{id}: {error}" for id, error in faults.items()))
        return moved

    def undrain(self, host: str) -> None:
        """Open a host to new sandboxes again."""
        cluster.repeat(host, "set_drained", False)

    def _somewhere(self, work: Callable[[str], T]) -> T:
        refusal: Error = NoRoomError(
            507, "no_memory", f"no Ray node with the label {LABEL} is open and has a VMM"
        )
        for host in self._candidates():
            try:
                return work(host.name)
            except _LOCAL as error:
                refusal = error
        raise refusal

    def _candidates(self) -> Iterator[Host]:
        """Give the better of two random hosts first, which spreads a load without asking them all."""
        names, asked = builtins.list(cluster.hosts()), builtins.list[Host]()
        random.SystemRandom().shuffle(names)
        while names or asked:
            # One at which requests are waiting has no room, so it is worth looking further.
            while names and sum(not host.waiting for host in asked) < 2:
                name = names.pop()
                with contextlib.suppress(HostDownError, TransportError):
                    host = Host(name, **cluster.repeat(name, "room"))
                    asked += [host] if host.is_usable and not host.is_drained else []
            if asked:
                asked.sort(key=lambda host: (host.waiting, host.sandboxes / host.budget_bytes))
                yield asked.pop(0)
