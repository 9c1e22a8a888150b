"""Random operations from several threads, and a crash that is aimed into one of them.

The seed fixes each thread's choices, but not how the threads interleave, so the ledger is the record.
"""

import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from itertools import count
from random import Random
from statistics import median
from typing import TextIO

from benchmark.wire import Api

from .guests import BLANK, SEEDS, UNSYNCED, Breach, Content, run
from .model import Fate, Host, Model, Sandbox, Snapshot

WEIGHTS = {"write": 5, "read": 2, "pause": 6, "merge": 1, "resume": 2, "create": 2, "fork": 1, "kill": 1}
WEIGHTS |= {"snapshot": 1, "rollback": 1, "forget": 1, "work": 1}
"""`merge` waits for the merge after a pause, `forget` removes a snapshot, and `work` starts a job."""


@dataclass(frozen=True)
class Aim:
    kind: str
    part: float | None
    """Of the operation's usual time. The crash comes at its reply if that is sooner, or with None."""
    crash: Callable[[], None]


class Workload:
    def __init__(self, model: Model, host: Host, size: int, workers: int, seed: int, ledger: TextIO) -> None:
        self.model, self.host, self.size, self.ledger = model, host, size, ledger
        self.workers = [Worker(self, index, Random(f"{seed} {index}")) for index in range(workers)]
        self.lock = threading.RLock()
        self.names = (f"s{number}" for number in count())
        self.taken: set[Sandbox | Snapshot] = set()
        self.open: dict[int, str] = {}
        self.times: defaultdict[str, list[float]] = defaultdict(list)
        self.landings: Counter[str] = Counter()
        self.left = 0
        self.aim: Aim | None = None
        self.aiming: Worker | None = None
        self.over = self.crashed = False

    def note(self, **facts: object) -> None:
        with self.lock:
            print(json.dumps({"time": round(time.time(), 3)} | facts), file=self.ledger, flush=True)

    def run(self, operations: int, aim: Aim | None = None) -> None:
        """Starts that many operations. With an aim, goes on until one of its kind can be crashed."""
        self.left, self.aim, self.aiming, self.over = operations, aim, None, False
        self.taken.clear()
        for worker in self.workers:
            worker.api = self.host.connect(worker.index)
        with ThreadPoolExecutor(len(self.workers)) as pool:
            try:
                for work in [pool.submit(worker.work) for worker in self.workers]:
                    work.result()
            finally:
                self.over = True
        self.crashed = False

    def crash(self, aim: Aim, after: str | None = None) -> None:
        with self.lock:
            if self.over or self.aim is not aim:
                return
            self.over = self.crashed = True
            aim.crash()
            places = {f"inside {kind}" for kind in self.open.values()} | (
                {f"after {after}"} if after else set()
            )
            self.landings.update(places)
            self.note(crash=sorted(places))
            self.open.clear()

    @contextmanager
    def alone(self) -> Iterator["Worker"]:
        """A worker for the steps between runs."""
        worker, self.aiming = self.workers[0], None
        with closing(self.host.connect(0)) as worker.api:
            yield worker

    def figures(self) -> str:
        counts = {"Operations answered": Counter({kind: len(times) for kind, times in self.times.items()})}
        counts |= {"Where the crashes landed (one may be in several)": self.landings}
        counts |= {"Checked after them": self.model.tally}
        return "\n".join(
            f"{title}:\n" + "".join(f"{number:8} {what}\n" for what, number in sorted(counter.items()))
            for title, counter in counts.items()
        )


class Worker:
    """Has its sandbox and its snapshot to itself for the length of an operation."""

    api: Api

    def __init__(self, load: Workload, index: int, random: Random) -> None:
        self.load, self.model, self.index, self.random = load, load.model, index, random

    def work(self) -> None:
        load = self.load
        try:
            with closing(self.api):
                while not load.over and (load.left > 0 or load.aim):
                    self.step()
        except (OSError, HTTPException) as error:
            if not load.crashed:
                load.over = True
                raise Breach(f"no answer to {load.open.get(self.index)}: {error!r}") from error
        except BaseException:
            load.over = True
            raise

    def step(self) -> None:
        load, model = self.load, self.model
        with load.lock:
            kind = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
            aimed = load.aim.kind if load.aim and load.left <= 0 and not load.aiming else None
            if aimed and self.random.random() < 0.9:
                kind = aimed
            sandboxes = [each for each in model.sandboxes.values() if each not in load.taken]
            sandbox = self.random.choice([each for each in sandboxes if suits(each, kind)] or [None])
            snapshots = [each for each in model.snapshots.values() if each not in load.taken]
            wanted = kind in ("rollback", "forget") or (kind == "create" and self.random.random() < 0.5)
            snapshot = self.random.choice([*snapshots] or [None]) if wanted else None
            if operation := self.plan(kind, sandbox, snapshot):
                held = {each for each in (sandbox, snapshot) if each}
                load.taken |= held
                load.left -= 1
                load.aiming = self if kind == aimed else load.aiming
        if operation:
            operation()
            with load.lock:
                load.taken -= held
        else:
            time.sleep(0.001)

    def plan(
        self, kind: str, sandbox: Sandbox | None, snapshot: Snapshot | None
    ) -> Callable[[], object] | None:
        """Gives the operation, if it is possible now, and reserves room for what it makes."""
        load, model = self.load, self.model
        room = load.size - len(model.sandboxes) - len(model.births)
        if kind == "create" and room > 0:
            model.births.append(snapshot.content if snapshot else BLANK)
            return lambda: self.create(snapshot)
        if kind == "forget" and snapshot and len(model.snapshots) > 1:
            return lambda: self.forget(snapshot)
        if not sandbox:
            return None
        if kind == "fork" and room > 0:
            model.births.append(sandbox.content)
            return lambda: self.fork(sandbox)
        if kind == "snapshot" and len(model.snapshots) < 2 + load.size // 10:
            new = Snapshot(next(load.names), sandbox.content)
            model.snapshots[new.name] = new
            load.taken.add(new)
            return lambda: self.snapshot(sandbox, new)
        if kind == "rollback" and snapshot:
            return lambda: self.rollback(sandbox, snapshot)
        if kind == "work":
            return lambda: self.start_job(sandbox)
        if kind in ("write", "read", "pause", "merge", "resume") or (
            kind == "kill" and room <= load.size // 10
        ):
            return lambda: getattr(self, kind)(sandbox)
        return None

    @contextmanager
    def asking(self, kind: str, sandbox: Sandbox | None = None, *doubt: Fate) -> Iterator[None]:
        """If the body is cut short, the doubt stays in the model."""
        load, start, timer = self.load, time.monotonic(), None
        aim = load.aim if load.aiming is self and load.aim and load.aim.kind == kind else None
        with load.lock:
            if load.crashed:
                raise ConnectionAbortedError
            load.open[self.index] = kind
            load.note(asked=kind, worker=self.index, sandbox=sandbox and sandbox.id)
        if sandbox:
            sandbox.doubt = [(sandbox.state, sandbox.content), *doubt]
        if aim and aim.part is not None:
            timer = threading.Timer(aim.part * median(load.times[kind] or [1]), load.crash, [aim])
            timer.start()
        try:
            yield
        finally:
            if timer:
                timer.cancel()
        with load.lock:
            load.open.pop(self.index, None)
            load.times[kind].append(time.monotonic() - start)
            if sandbox:
                sandbox.doubt = []
            load.note(answered=kind, worker=self.index, sandbox=sandbox and vars(sandbox))
            if aim:
                load.crash(aim, after=kind)

    def expect(self, view: dict[str, str], state: str) -> str:
        if view["state"] != state:
            raise Breach(f"this reply should say {state}: {view}")
        return state

    def born(self, view: dict[str, str], content: Content) -> Sandbox:
        with self.load.lock:
            self.model.births.remove(content)
            sandbox = self.model.sandboxes[view["id"]] = Sandbox(
                view["id"], self.expect(view, "running"), content
            )
        return sandbox

    def create(self, snapshot: Snapshot | None) -> Sandbox:
        name, content = (snapshot.name, snapshot.content) if snapshot else ("default", BLANK)
        with self.asking("create"):
            return self.born(self.api.call("POST", "/v1/sandboxes", {"template": name}), content)

    def fork(self, sandbox: Sandbox) -> None:
        with self.asking("fork", sandbox):
            sandbox.shares_base = True
            self.born(self.api.call("POST", sandbox.route + "/fork")[0], sandbox.content)
            sandbox.is_flushed = True

    def write(self, sandbox: Sandbox) -> None:
        first, old = self.random.randrange(2), sandbox.content
        seed = self.random.choice([seed for seed in SEEDS if seed != old[first]])
        half = (*old[:first], seed, *old[first + 1 :])
        new = (*half[: first + 2], seed, *half[first + 3 :])
        with self.asking("write", sandbox, ("running", old), ("running", half), ("running", new)):
            sandbox.is_flushed &= first + 2 != UNSYNCED
            self.model.guest.write(self.api, sandbox.route, (first, first + 2), seed)
            sandbox.state, sandbox.content = "running", new

    def read(self, sandbox: Sandbox) -> None:
        with self.asking("read", sandbox, ("running", sandbox.content)):
            self.model.read(self.api, sandbox, [sandbox.content])

    def start_job(self, sandbox: Sandbox) -> None:
        """In a crowded daemon the job may be evicted and woken, and the sandbox then sleeps."""
        with self.asking("work", sandbox, ("running", sandbox.content)):
            self.api.call("POST", sandbox.route + "/resume")
            if self.model.guest.files:
                run(self.api, sandbox.route, "sleep 1 &>/dev/null &")
            if self.model.crowded:
                self.api.call("PUT", sandbox.route + "/idle", {"idle_ttl_s": 2})
            sandbox.state = "running"

    def pause(self, sandbox: Sandbox) -> None:
        with self.asking("pause", sandbox, ("paused", sandbox.content)):
            sandbox.state = self.expect(self.api.call("POST", sandbox.route + "/pause"), "paused")
            sandbox.is_flushed, sandbox.shares_base = True, False

    def merge(self, sandbox: Sandbox) -> None:
        self.pause(sandbox)
        with self.asking("merge", sandbox, ("paused", sandbox.content)):
            while self.api.call("GET", sandbox.route + "/snapshot-sizes")["is_compacting"]:
                time.sleep(0.002)

    def resume(self, sandbox: Sandbox) -> None:
        with self.asking("resume", sandbox, ("running", sandbox.content)):
            sandbox.state = self.expect(self.api.call("POST", sandbox.route + "/resume"), "running")

    def snapshot(self, sandbox: Sandbox, snapshot: Snapshot) -> None:
        with self.asking("snapshot", sandbox):
            self.api.call("POST", sandbox.route + "/snapshots", {"name": snapshot.name})
            sandbox.is_flushed, sandbox.shares_base, snapshot.in_doubt = True, True, False
        with self.load.lock:
            self.load.taken.discard(snapshot)

    def rollback(self, sandbox: Sandbox, snapshot: Snapshot) -> None:
        with self.asking(
            "rollback", sandbox, ("paused", snapshot.content), (sandbox.state, snapshot.content)
        ):
            view = self.api.call("POST", sandbox.route + "/rollback", {"snapshot": snapshot.name})
            evicted = self.model.crowded and view["state"] == "paused"
            sandbox.state = self.expect(view, "paused" if evicted else sandbox.state)
            sandbox.content, sandbox.is_flushed, sandbox.shares_base = snapshot.content, True, True

    def forget(self, snapshot: Snapshot) -> None:
        with self.asking("forget"):
            snapshot.in_doubt = True
            self.api.call("DELETE", f"/v1/templates/{snapshot.name}")
            with self.load.lock:
                del self.model.snapshots[snapshot.name]

    def kill(self, sandbox: Sandbox) -> None:
        with self.asking("kill", sandbox, ("gone", sandbox.content)):
            self.api.call("DELETE", sandbox.route)
            with self.load.lock:
                self.model.bury(sandbox)

    def add(self, snapshot: Snapshot | None = None) -> Sandbox:
        self.model.births.append(snapshot.content if snapshot else BLANK)
        return self.create(snapshot)

    def try_snapshots(self) -> None:
        for snapshot in self.model.snapshots.values():
            self.read(sandbox := self.add(snapshot))
            self.model.tally["snapshots started and read"] += 1
            if len(self.model.sandboxes) > self.load.size:
                self.kill(sandbox)

    def clear(self, keep: int = 0) -> None:
        """Removes every snapshot, and all but `keep` sandboxes."""
        for snapshot in list(self.model.snapshots.values()):
            self.forget(snapshot)
        for sandbox in list(self.model.sandboxes.values())[keep:]:
            self.kill(sandbox)


def suits(sandbox: Sandbox, kind: str) -> bool:
    if kind == "merge" and not sandbox.shares_base:
        return False
    return sandbox.state == {"pause": "running", "merge": "running", "resume": "paused"}.get(
        kind, sandbox.state
    )
