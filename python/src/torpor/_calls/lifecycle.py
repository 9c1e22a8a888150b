"""Making, saving, copying and ending sandboxes."""

from __future__ import annotations

import builtins
from typing import Any

from .. import _replies as replies
from .._exchange import Call
from .._methods import call
from ..models import (
    FileChange,
    Sandbox,
    Template,
)
from .requests import (
    Env,
    Ref,
    done,
    id_of,
    json_call,
    many,
    one,
    route_of,
)


class LifecycleCalls:
    @call
    def create(self, /, template: str | None = None, **options: object) -> Call[Sandbox]:
        """Create a sandbox from a template or a snapshot, and return once it can run commands.

        `template` defaults to the one named `default`. `options` are the other fields of the API's request,
        such as `metadata`, `env`, `idle_ttl_s` and `gateway`.
        """
        return one(Sandbox, "POST", "/v1/sandboxes", {"template": template, **options})

    @call
    def list(self, *, metadata: Env | None = None) -> Call[builtins.list[Sandbox]]:
        """List sandboxes, whatever their state, oldest first. Each has all the labels in `metadata`."""

        def read(all: Any) -> builtins.list[Sandbox]:
            return replies.sandboxes(
                each for each in all if (metadata or {}).items() <= each["metadata"].items()
            )

        return json_call(read, "GET", "/v1/sandboxes")

    @call
    def inspect(self, id: Ref) -> Call[Sandbox]:
        """Return a sandbox's current state and settings. A paused sandbox stays paused."""
        return one(Sandbox, "GET", route_of(id))

    @call
    def pause(self, id: Ref) -> Call[Sandbox]:
        """Save a sandbox to disk and stop its VMM, which frees its memory.

        Returns once the saved state is durable. Pausing a paused sandbox does nothing.
        """
        return one(Sandbox, "POST", route_of(id, "pause", sizes=True))

    @call
    def resume(self, id: Ref) -> Call[Sandbox]:
        """Resume a paused sandbox, and return once it can run commands.

        Resuming a running sandbox does nothing.
        """
        return one(Sandbox, "POST", route_of(id, "resume"))

    @call
    def reboot(
        self,
        id: Ref,
        *,
        force: bool = False,
        cpu: float | None = None,
        memory: int | str | None = None,
        disk: int | str | None = None,
    ) -> Call[Sandbox]:
        """Boot a sandbox again from its own disk. Its files are kept, and its processes are lost.

        The reboot is refused if the disk is damaged, or if the latest writes to it exist only in saved memory
        that cannot be restored. Pass `force=True` to accept that loss.

        `cpu`, `memory` and `disk` give it another size. The last two are bytes, or text such as `"4G"`.
        """
        body = {"force": force, "cpu": cpu, "memory": memory, "disk": disk}
        return one(Sandbox, "POST", route_of(id, "reboot"), body)

    @call
    def kill(self, id: Ref) -> Call[None]:
        """Destroy a sandbox in any state, and delete its files. An unknown id is not an error."""
        return done("DELETE", route_of(id))

    @call
    def set_idle(self, id: Ref, ttl: float, action: str | None = None) -> Call[Sandbox]:
        """Pause a sandbox whenever no request has used it for `ttl` seconds. 0 turns the timer off.

        With `action="kill"` the sandbox is killed instead. If `action` is omitted, it is not changed.
        """
        return one(Sandbox, "PUT", route_of(id, "idle"), {"idle_ttl_s": ttl, "idle_action": action})

    @call
    def set_kill(self, id: Ref, *, after: float | None = None, unused: float | None = None) -> Call[Sandbox]:
        """Set the timers that kill a sandbox, in seconds. They are independent of the idle timer.

        `after` counts from now, and kills the sandbox even if it is in use. `unused` kills it once no request
        has used it for that long. 0 turns a timer off, and an omitted timer is not changed.
        """
        body = {"kill_after_s": after, "kill_unused_s": unused}
        return one(Sandbox, "PUT", route_of(id, "idle"), body)

    @call
    def pin(self, id: Ref, pinned: bool = True) -> Call[Sandbox]:
        """Keep a sandbox awake whatever its guest does, or with `pinned=False` let it sleep again."""
        return one(Sandbox, "PUT", route_of(id, "idle"), {"pinned": pinned})

    @call
    def set_labels(self, id: Ref, metadata: Env) -> Call[Sandbox]:
        """Replace all of a sandbox's labels with `metadata`. A paused sandbox stays paused."""
        return one(Sandbox, "PUT", route_of(id, "metadata"), {"metadata": metadata})

    @call
    def snapshot(self, id: Ref, name: str | None = None, *, replace: bool = False) -> Call[Template]:
        """Save a sandbox's memory and disk as a snapshot, which `create` and `rollback` accept.

        `name` defaults to the snapshot's id. With `replace`, an existing snapshot of that name is replaced.
        """
        return one(Template, "POST", route_of(id, "snapshots"), {"name": name, "replace": replace or None})

    @call
    def rollback(self, id: Ref, snapshot: str | None = None, *, call: int | None = None) -> Call[Sandbox]:
        """Restore a sandbox's memory and disk from a snapshot, given by name or id.

        With `call`, it goes back to that kept call to a model, and sends it again. With neither, it goes back
        to its last pause.
        """
        return one(Sandbox, "POST", route_of(id, "rollback"), {"snapshot": snapshot, "call": call})

    @call
    def diff(self, id: Ref, other: Ref | None = None) -> Call[builtins.list[FileChange]]:
        """List the files that a sandbox has added, changed and removed, sorted by path.

        `other` is a template, a snapshot or another sandbox. The default is the sandbox's own template.
        """
        return many(FileChange, "GET", route_of(id, "diff", other=id_of(other) if other else None))

    @call
    def fork(
        self, id: Ref, count: int = 1, *, metadata: Env | None = None, call: int | None = None
    ) -> Call[builtins.list[Sandbox]]:
        """Fork the sandbox `count` times. If any fork fails, none is kept.

        Each fork starts with a copy of the sandbox's memory and disk. `metadata` adds to its labels.
        A `with` block on the result kills the forks when it ends.
        With `call`, the forks go on from that kept call to a model, and each sends it again.
        """
        return json_call(
            replies.sandboxes,
            "POST",
            route_of(id, "fork"),
            {"count": count, "metadata": metadata, "call": call},
        )
