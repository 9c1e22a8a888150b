"""Choosing a host for each sandbox, and draining hosts."""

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
from ._agent import cluster
from ._cluster import LABEL, HostDownError
from ._handle import Handle, locate

#: A daemon takes 16 exports and imports at once, and a target may be serving other drains.
_MOVES_AT_ONCE = 4
#: Errors that are specific to one host, so that another host is worth trying.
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

    A pool has no state of its own, so every process that makes one sees the same sandboxes.
    """

    def create(self, template: str = "default", *, host: str | None = None, **options: object) -> Handle:
        """Create a sandbox on `host`, or by default on a host that has room.

        If that host lacks the template, it is copied from another. `options` are those of `Client.create`.
        """

        def on(name: str) -> Handle:
            return Handle(cluster.call(name, "create", template, options), name)

        return on(host) if host else self._somewhere(on)

    def get(self, id: str) -> Handle:
        """Return a handle to the sandbox with this id. This asks every host, so prefer passing handles."""
        return Handle(id, locate(id))

    def list(self) -> builtins.list[Handle]:
        """List the pool's sandboxes. Hosts that cannot be reached are skipped."""
        found = {id: host for host, (ids, _) in cluster.survey("census").items() for id in ids}
        return [Handle(id, host) for id, host in found.items()]

    def hosts(self) -> builtins.list[Host]:
        """List the hosts that can be reached, sorted by name."""
        return [Host(name, **room) for name, room in sorted(cluster.survey("room").items())]

    def remove_template(self, name: str) -> None:
        """Remove a template or a snapshot from every host that can be reached."""
        cluster.survey("remove_template", name)

    def drain(self, host: str) -> int:
        """Move all sandboxes off a host, and stop placing new ones there. Return how many were moved.

        Each sandbox is paused and moved once no call is using it. Templates that only this host has are
        copied to another. If some sandboxes cannot be moved, the others still are, and `Error` is raised.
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
        """Allow new sandboxes on a drained host again."""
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
