"""Finding the hosts, and calling the actor on each. A host is a Ray node with the label `torpor=NAME`."""

from __future__ import annotations

import asyncio
import time
from typing import Any

import ray
from ray.exceptions import (
    ActorUnschedulableError,
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import Error, TransportError

LABEL = NAMESPACE = "torpor"
#: Seconds for which Ray's list of nodes is taken to hold.
_FRESH = 5.0
#: Ray's memory monitor may kill an actor, and a large reply is lost with the node that holds it.
_LOST = (RayActorError, ActorUnschedulableError, OutOfMemoryError, ObjectLostError, NodeDiedError)


class HostDownError(Error):
    """The host is not in the Ray cluster. Its sandboxes become usable again if it rejoins with its disk."""


class Unanswered(TransportError):
    """An actor died, and has been replaced. What it was asked may have taken effect."""


class Cluster:
    """One process's cache of the live hosts and their actors.

    `actor_class` is what to start on a host that has no actor yet. It is given the host's name.
    """

    def __init__(self, actor_class: type[Any]) -> None:
        self._actor_class = actor_class
        self._nodes: dict[str, str] = {}
        self._listed = -_FRESH
        self._actors: dict[str, Any] = {}
        self._worker = ""

    def hosts(self, *, afresh: bool = False) -> dict[str, str]:
        """Give each live host's node id."""
        if self._has_rejoined() or afresh or time.monotonic() - self._listed > _FRESH:
            nodes: dict[str, str] = {}
            for node in ray.nodes():  # type: ignore[no-untyped-call]
                name = node["Labels"].get(LABEL)
                if name and node["Alive"] and nodes.setdefault(name, node["NodeID"]) != node["NodeID"]:
                    raise Error(f"two Ray nodes have the label {LABEL}={name}; each needs a name of its own")
            self._nodes, self._listed = nodes, time.monotonic()
        return self._nodes

    def begin(self, host: str, method: str, *arguments: object) -> Any:
        """Give a reference to the result, for `finish`."""
        if self._has_rejoined():
            self.hosts(afresh=True)
        return getattr(self._actors.get(host) or self._connect(host), method).remote(*arguments)

    def finish(self, host: str, result: Any) -> Any:
        try:
            return ray.get(result)
        except RayTaskError as failure:
            raise failure.cause from None
        except _LOST as cause:
            raise self._recover(host) from cause

    def call(self, host: str, method: str, *arguments: object) -> Any:
        return self.finish(host, self.begin(host, method, *arguments))

    async def call_async(self, host: str, method: str, *arguments: object) -> Any:
        actor = self._actors.get(host) or await asyncio.to_thread(self._connect, host)
        try:
            return await getattr(actor, method).remote(*arguments)
        except RayTaskError as failure:
            raise failure.cause from None
        except _LOST as cause:
            raise await asyncio.to_thread(self._recover, host) from cause

    def repeat(self, host: str, method: str, *arguments: object) -> Any:
        """For a call that may be made twice."""
        try:
            return self.call(host, method, *arguments)
        except Unanswered:
            return self.call(host, method, *arguments)

    def survey(self, method: str, *arguments: object) -> dict[str, Any]:
        """Ask every host a question at once. Those that cannot answer are left out."""
        asked, answers = {}, {}
        for host in self.hosts(afresh=True):
            try:
                asked[host] = self.begin(host, method, *arguments)
            except HostDownError:
                continue
        for host, result in asked.items():
            try:
                try:
                    answers[host] = self.finish(host, result)
                except Unanswered:
                    answers[host] = self.call(host, method, *arguments)
            except (HostDownError, TransportError):
                continue
        return answers

    def _has_rejoined(self) -> bool:
        """Nothing that was known holds after another `ray.init`."""
        last, self._worker = self._worker, ray.get_runtime_context().get_worker_id()
        if last != self._worker:
            self._actors = {}
        return last != self._worker

    def _connect(self, host: str) -> Any:
        node = self.hosts().get(host) or self.hosts(afresh=True).get(host)
        if not node:
            raise HostDownError(f"the host {host} is not in the cluster")
        made = ray.remote(self._actor_class).options(
            name=f"{host}/{node}",
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            # Calls that wait for a move must not keep out those that carry it.
            max_concurrency=100_000,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        return self._actors.setdefault(host, made.remote(host))

    def _recover(self, host: str) -> Error:
        """Wait until Ray has either restarted an actor or given its node up, and say which."""
        for _ in range(3):
            self._actors.pop(host, None)
            self.hosts(afresh=True)
            try:
                ray.get(self._connect(host).ping.options(max_task_retries=-1).remote())
            except HostDownError as error:
                return error
            except _LOST:
                continue
            return Unanswered(
                f"the actor on {host} was restarted during the call, which may have taken effect"
            )
        return HostDownError(f"no actor will start on the host {host}; is torpor[ray] installed there?")
