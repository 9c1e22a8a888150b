"""The actor beside a host's daemon.

A move is a two-phase commit, whose log is the label `torpor.pool.move` and whose coordinator is the source:

    source: pause, label `asked` ──▶ target: import, label and all ──▶ source: label `decided`
                                      ──▶ target: drop the label ──▶ source: kill

A source that finds `asked` with no move under way drops the label, and the target then kills its copy. One
that finds `decided` repeats the last two steps. So exactly one copy ever loses its label.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import random
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

from ray.experimental import internal_kv

from ..aio import AsyncClient
from ..errors import BusyError, ConflictError, Error, NotFoundError
from ..models import Sandbox
from ._cluster import NAMESPACE, Cluster
from ._labels import KEY, Move, key_of, marked, public
from ._transfers import Transfers

log = logging.getLogger("torpor.pool")

#: Seconds between looks for what a cut move has left.
_TIDY_EVERY = 30


class Elsewhere(Exception):
    """The sandbox is not on this host, so nothing was done. The argument is its new host, if known."""


@dataclass
class _Resident:
    #: On the daemon.
    id: str
    #: Whether its label must be read before it is used.
    may_be_moving: bool = False
    calls: int = 0
    #: A move holds its lock.
    turn: asyncio.Condition = field(default_factory=asyncio.Condition)


class Agent(Transfers):
    def __init__(self, name: str) -> None:
        super().__init__(name, AsyncClient(), cluster)
        self._residents: dict[str, _Resident] = {}
        self._went_to: dict[str, str] = {}
        self._tidier: asyncio.Task[None] | None = None
        self._loading, self._landing = asyncio.Lock(), asyncio.Lock()
        self._fetching: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._arriving = 0
        self._is_drained = internal_kv._internal_kv_exists(name, namespace=NAMESPACE)

    async def ping(self) -> None:
        pass

    async def room(self) -> dict[str, Any]:
        health = await self._client.health()
        return {
            "is_drained": self._is_drained,
            "is_usable": health["status"] == "ok",
            "sandboxes": sum(health["sandboxes"].values()) + self._arriving,
            "budget_bytes": health["memory"]["budget_bytes"],
            "charged_bytes": health["memory"]["charged_bytes"],
            "waiting": health["memory"]["waiting"],
        }

    async def set_drained(self, is_drained: bool) -> None:
        if is_drained:
            internal_kv._internal_kv_put(self.name, b"drained", namespace=NAMESPACE)
        else:
            internal_kv._internal_kv_del(self.name, namespace=NAMESPACE)
        self._is_drained = is_drained

    async def census(self) -> tuple[list[str], int]:
        """Give the sandboxes that are this host's, and how many more are on their way."""
        await self._load()
        arriving = self._arriving
        return [key_of(copy) for copy in await self._recount() if self._is_own(copy)], arriving

    async def holds(self, key: str) -> bool:
        await self._load()
        return key in self._residents

    async def templates(self) -> list[str]:
        return [template.name for template in await self._client.templates()]

    async def remove_template(self, name: str) -> None:
        with contextlib.suppress(NotFoundError):
            await self._client.remove_template(name)

    async def fetch_template(self, name: str) -> None:
        """Copy it from another host, unless it is here."""
        async with self._fetching[name]:
            if name in await self.templates():
                return
            everyones = await asyncio.to_thread(cluster.survey, "templates")
            sources = [host for host, names in everyones.items() if name in names]
            if not sources:
                raise NotFoundError(404, "template_not_found", f"no host has a template {name!r}")
            with contextlib.suppress(ConflictError):
                await cluster.call_async(random.choice(sources), "send_template", name, self.name)

    async def create(self, template: str, options: dict[str, Any]) -> str:
        await self._load()
        options = {**options, "metadata": {**(options.get("metadata") or {}), KEY: ""}}
        with self._arrival():
            try:
                made = await self._client.create(template, **options)
            except NotFoundError:
                await self.fetch_template(template)
                made = await self._client.create(template, **options)
            return self._admit(made)

    async def call(self, key: str, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        async with self._using(key) as id:
            answer = getattr(self._client, method)(id, *arguments, **options)
            result = [item async for item in answer] if isinstance(answer, AsyncIterator) else await answer
            if method == "fork":
                return [self._admit(fork) for fork in result]
            if method == "kill":
                self._residents.pop(key, None)
            return public(result) if isinstance(result, Sandbox) else result

    async def move(self, key: str, target: str) -> None:
        """Pause it once no call is using it, and hand it over."""
        async with self._turn(key, alone=True) as resident:
            if target == self.name:
                return
            copy = await self._client.pause(resident.id)
            with contextlib.suppress(NotFoundError):
                await cluster.call_async(target, "fetch_template", copy.template)
            move, resident.may_be_moving = Move(uuid.uuid4().hex, self.name, target), True
            try:
                await self._client.set_labels(copy.id, marked(copy, move))
                await self._send(target, lambda thin: self._client.export(copy.id, thin=thin))
                await self._client.set_labels(copy.id, marked(copy, move._replace(stage="decided")))
            finally:
                await self._settle(key, resident)

    async def receive(self, source: str, ticket: str) -> None:
        await self._load()
        with self._arrival():
            await super().receive(source, ticket)

    async def is_pending(self, move: Move) -> bool:
        """Say whether a move from this host may yet be decided, or has yet to be completed."""
        return await self._copy_for(move) is not None

    async def conclude(self, move: Move, happens: bool) -> None:
        """Take up or kill this host's copy, if it still waits for the move's outcome."""
        await self._load()
        async with self._landing:
            copy = await self._copy_for(move)
            if copy and happens:
                # If the reply is lost, the label may be gone all the same.
                self._residents[key_of(copy)] = _Resident(copy.id, may_be_moving=True)
                await self._client.set_labels(copy.id, marked(copy, None))
            elif copy:
                await self._client.kill(copy.id)

    async def tidy(self) -> None:
        """Finish or undo the moves that were cut, as far as the other hosts answer."""
        await self._load()
        for copy in await self._recount():
            move, key = Move.of(copy), key_of(copy)
            with contextlib.suppress(Error):
                if move and move.source == self.name:
                    resident = self._residents.get(key)
                    # It may have come back since it left this copy behind.
                    resident = resident if resident and resident.id == copy.id else _Resident(copy.id)
                    async with resident.turn:
                        await self._settle(key, resident)
                elif move and not await cluster.call_async(move.source, "is_pending", move):
                    await self.conclude(move, False)

    def _is_own(self, copy: Sandbox) -> bool:
        move = Move.of(copy)
        return KEY in copy.metadata and (not move or move.source == self.name)

    def _admit(self, copy: Sandbox, *, may_be_moving: bool = False) -> str:
        self._residents.setdefault(key_of(copy), _Resident(copy.id, may_be_moving))
        return key_of(copy)

    def _forget(self, key: str, resident: _Resident) -> None:
        if self._residents.get(key) is resident:
            del self._residents[key]

    async def _recount(self) -> list[Sandbox]:
        """Hold the residents to the daemon's list, which idle TTLs and its other clients change too."""
        known, copies = list(self._residents.items()), await self._client.list()
        listed = {copy.id for copy in copies}
        for key, resident in known:
            if resident.id not in listed:
                self._forget(key, resident)
        # Of two copies the newer is the live one. A label that the last actor asked for may still be landing.
        for copy in filter(self._is_own, reversed(copies)):
            self._admit(copy, may_be_moving=True)
        return [*copies]

    async def _copy_for(self, move: Move) -> Sandbox | None:
        copies = await self._client.list()
        return next((copy for copy in copies if (own := Move.of(copy)) and own.id == move.id), None)

    async def _load(self) -> None:
        async with self._loading:
            if not self._tidier:
                await self._recount()
                self._tidier = asyncio.create_task(self._keep_tidy())

    async def _keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_EVERY)
            try:
                await self.tidy()
            except Error as error:
                log.warning("cannot look for unfinished moves: %s", error)

    async def _settle(self, key: str, resident: _Resident) -> None:
        """Bring a move to its end, one way or the other. The caller has the resident's turn."""
        try:
            copy = await self._client.inspect(resident.id)
        except NotFoundError:
            return self._forget(key, resident)
        move = Move.of(copy)
        if move and move.stage == "decided":
            await cluster.call_async(move.target, "conclude", move, True)
            self._went_to[key] = move.target
            await self._client.kill(copy.id)
            self._forget(key, resident)
        elif move:
            await self._client.set_labels(copy.id, marked(copy, None))
            if move.source == self.name:
                with contextlib.suppress(Error):
                    await cluster.call_async(move.target, "conclude", move, False)
        resident.may_be_moving = False

    @contextlib.asynccontextmanager
    async def _turn(self, key: str, *, alone: bool) -> AsyncIterator[_Resident]:
        await self._load()
        while resident := self._residents.get(key):
            async with resident.turn:
                if alone:
                    await resident.turn.wait_for(lambda: not resident.calls)
                if resident.may_be_moving and self._residents.get(key) is resident:
                    await self._settle(key, resident)
                if self._residents.get(key) is resident:
                    yield resident
                    return
        raise Elsewhere(self._went_to.get(key))

    @contextlib.asynccontextmanager
    async def _using(self, key: str) -> AsyncIterator[str]:
        async with self._turn(key, alone=False) as resident:
            resident.calls += 1
        try:
            yield resident.id
        finally:
            async with resident.turn:
                resident.calls -= 1
                resident.turn.notify_all()

    @contextlib.contextmanager
    def _arrival(self) -> Iterator[None]:
        if self._is_drained:
            raise BusyError(503, "busy", f"the host {self.name} is drained")
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1


#: How this process reaches the actors, whether it is a user of the pool or an actor itself.
cluster = Cluster(Agent)
