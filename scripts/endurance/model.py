"""What torpor has acknowledged, what it was still being asked, and what a crash may make of both."""

import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from benchmark.wire import Api

from .guests import SYNCED, UNSYNCED, Breach, Content, Guest

Fate = tuple[str, Content]
"""A state, or `gone`, and what the guest then holds."""

SETTLING = 120  # seconds
DEBRIS = re.compile(r"^scratch/(?!proof\.json$)|\.(tentative|next|draft)$")


class Client(Api):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Once closed, it would otherwise try TCP.
        self.http.auto_open = 0


class Host(Protocol):
    def connect(self, worker: int) -> Api: ...

    def shell(self, command: str) -> str:
        """Runs one line in the state directory, and gives its output."""


@dataclass(eq=False)
class Sandbox:
    id: str
    state: str
    content: Content
    doubt: list[Fate] = field(default_factory=list)
    """Where else an unanswered request may have left it."""
    is_flushed: bool = True
    """Whether its unsynced file is as it was at the last pause, snapshot or fork."""
    shares_base: bool = True

    @property
    def route(self) -> str:
        return f"/v1/sandboxes/{self.id}"

    def fates(self, power_cut: bool) -> list[Fate]:
        fates = [(self.state, self.content), *self.doubt]
        if not power_cut:
            return fates
        return [("failed" if state == "running" else state, content) for state, content in fates]


@dataclass(eq=False)
class Snapshot:
    name: str
    content: Content
    in_doubt: bool = True


@dataclass
class Model:
    guest: Guest
    crowded: bool = False
    """Whether a running sandbox may be paused at any time, to make room."""
    sandboxes: dict[str, Sandbox] = field(default_factory=dict)
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    births: list[Content] = field(default_factory=list)
    """One for each unanswered create or fork."""
    gone: set[str] = field(default_factory=set)
    tally: Counter[str] = field(default_factory=Counter)

    def bury(self, sandbox: Sandbox) -> None:
        self.gone.add(self.sandboxes.pop(sandbox.id).id)

    def read(self, api: Api, sandbox: Sandbox, allowed: list[Content]) -> None:
        found = self.guest.read(api, sandbox.route)
        matches = [content for content in allowed if self.guest.digests(content) == found]
        if not matches:
            expected = [self.guest.digests(content) for content in allowed]
            raise Breach(f"{sandbox.id} holds {found}, and should hold one of {expected}")
        sandbox.state, sandbox.content = "running", matches[0]

    def recover(self, api: Api, power_cut: bool) -> None:
        """Holds a new daemon's lists to the model, and settles every doubt."""

        def adopted() -> str | None:
            states = {view["state"] for view in api.call("GET", "/v1/sandboxes")}
            return "a sandbox is still being adopted" if states - {"running", "paused", "failed"} else None

        eventually(adopted)
        listed = {view["id"]: view for view in api.call("GET", "/v1/sandboxes")}
        strangers = listed.keys() - self.sandboxes.keys()
        if strangers & self.gone or len(strangers) > len(self.births):
            raise Breach(f"these were killed, or never asked for: {[listed[name] for name in strangers]}")
        for name in strangers:
            fates = [("running", content) for content in self.births]
            self.sandboxes[name] = Sandbox(name, *fates[0], doubt=fates)
        self.births.clear()
        for sandbox in list(self.sandboxes.values()):
            self.settle(api, sandbox, listed.get(sandbox.id, {"state": "gone"}), power_cut)

        names = {template["name"] for template in api.call("GET", "/v1/templates")}
        for snapshot in list(self.snapshots.values()):
            if snapshot.in_doubt and snapshot.name not in names:
                del self.snapshots[snapshot.name]
            snapshot.in_doubt = False
        if differing := names ^ {"default", *self.snapshots}:
            raise Breach(f"these snapshots were lost, or came back: {differing}")

    def settle(self, api: Api, sandbox: Sandbox, view: dict[str, Any], power_cut: bool) -> None:
        state, fates = view["state"], sandbox.fates(power_cut)
        fates += [("paused", content) for fate, content in fates if self.crowded and fate == "running"]
        allowed = [content for fate, content in fates if fate == state]
        if not allowed:
            raise Breach(f"{sandbox.id} is {state} ({view.get('error')}), and should be one of {fates}")
        self.tally[f"{sandbox.state}{' with a request open' * bool(sandbox.doubt)}, found {state}"] += 1
        if state == "failed":
            allowed = self.reboot(api, sandbox, allowed)
        if state == "gone":
            self.bury(sandbox)
        elif power_cut or sandbox.doubt:
            self.read(api, sandbox, allowed)
            sandbox.doubt = []

    def reboot(self, api: Api, sandbox: Sandbox, allowed: list[Content]) -> list[Content]:
        """For a Linux guest that lost its RAM. Gives what it may hold afterwards."""
        api.call("POST", sandbox.route + "/reboot")
        self.tally["rebooted, and its synced file read"] += 1
        if sandbox.is_flushed:
            self.tally["rebooted, and the file that only a pause or a copy had flushed read"] += 1
        else:
            # Nothing was promised of it.
            self.guest.write(api, sandbox.route, (UNSYNCED,), 0)
        return [(0, 0, content[SYNCED], content[UNSYNCED] * sandbox.is_flushed) for content in allowed]

    def check_leaks(self, api: Api, host: Host) -> None:
        """The processes and directories must be those of the sandboxes and templates that are listed."""

        def leak() -> str | None:
            views, templates = api.call("GET", "/v1/sandboxes"), api.call("GET", "/v1/templates")
            paths = host.shell("find . -maxdepth 5 -printf '%P\\n'").split()
            working = host.shell('find /proc/[0-9]*/cwd -maxdepth 0 -lname "$PWD/*"').split()
            found = {path for path in paths if re.fullmatch(r"(sandboxes|templates)/\w+(/vm/run)?", path)}
            found |= {*working, *filter(DEBRIS.search, paths)}
            expected = {f"templates/{template['id']}" for template in templates}
            for view in views:
                expected.add(f"sandboxes/{view['id']}")
                if view["state"] == "running":
                    expected |= {f"sandboxes/{view['id']}/vm/run", f"/proc/{view['vmm_pid']}/cwd"}
            return f"leaked {found - expected}; missing {expected - found}" if found != expected else None

        eventually(leak)


def eventually(complaint: Callable[[], str | None]) -> None:
    deadline = time.monotonic() + SETTLING
    while found := complaint():
        if time.monotonic() > deadline:
            raise Breach(found)
        time.sleep(0.05)
