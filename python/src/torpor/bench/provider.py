"""Implements the bench's provider interface with the daemon's API."""

from __future__ import annotations

import logging
import resource
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from ..client import Client
from ..errors import ApiError, Error
from ..models import Sandbox
from . import _ids
from ._contract import CommandResult, EnvironmentProvider, SandboxInstance, SandboxStatus
from ._ready import await_ready
from ._retry import worded_for_retry
from ._settings import Settings, texts
from ._sizes import SizeLog, Sizes

log = logging.getLogger("torpor.bench")

#: Holds the template that the bench asked for, so that a later process can echo it too.
TEMPLATE_LABEL = "torpor.bench.template"
#: Kills, or checks of detected sandboxes, in flight.
AT_ONCE = 32
COMMAND_NOT_FOUND = 127
EDITOR = "str_replace_editor"

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass
class _Tracked:
    id: str
    sizes: SizeLog = field(default_factory=SizeLog)


class TorporProvider(EnvironmentProvider):
    """Runs the bench's sandboxes on this host's daemon. Make one with `build_provider`.

    Sandboxes are found by `inst.index`, never by `inst.id`: in `exec_ephemeral` mode the bench passes a
    placeholder with a made-up id. Calls for different indices may come from different threads.
    """

    name = "torpor"
    default_replay_mode = "lifecycle"
    #: The bench's own vm-monitor knows no type for torpor's VMMs. `monitor.watching` gives it one.
    vmm_type: str | None = None

    def __init__(self, config: Any, raw_config: Mapping[str, Any] | None = None) -> None:
        self._config, self._settings = config, Settings.read(raw_config)
        self._client = Client(self._settings.socket, self._settings.request_timeout)
        self._tracked: dict[int, _Tracked] = {}
        #: Every id not yet killed. One stays here if its index is used again after a failed kill.
        self._owned: set[str] = set()
        self._stop = Event()
        self._editor_missed = False
        if self._settings.passed_on.get("backend") == "cape":
            # CAPE's sandboxes cannot be paused.
            self.default_replay_mode = "exec_only"

    def prepare_env(self) -> None:
        """Check that the daemon can be reached, and raise this process's limit on open files."""
        health = self._client.health()
        log.info("torpor %s at %s, on %s", health["version"], self._client.socket, health["vmm"])
        if health["warning"]:
            log.warning("%s", health["warning"])
        # Each sandbox's thread may hold a connection, and fleets outgrow the usual 1024 files.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def prepare(self, inst: SandboxInstance) -> None:
        """Do nothing: a template is a snapshot, so its services are running already."""

    def create_all(self, *, templates: Mapping[int, str | None] | None = None) -> dict[int, SandboxInstance]:
        """Create all of the run's sandboxes, in the configured batches, and return them by index.

        A failed create does not raise: it is reported in that instance's `creation_metrics`. Indices start
        at 1, but the keys of `templates` start at 0.
        """
        total, wanted = self._config.total_count, templates or {}
        batch = max(self._config.create_batch_size or 0, 0) or max(total, 1)
        made: list[SandboxInstance] = []
        try:
            for first in range(0, total, batch):
                if first:
                    time.sleep(self._config.create_batch_interval or 0)
                keys = range(first, min(first + batch, total))
                made += self._each(lambda key: self._create(key + 1, wanted.get(key), {}), keys, batch)
        finally:
            # The bench cleans up neither after an interruption here, nor when none is ready.
            if len(made) < total or not any(inst.ready for inst in made):
                self.cleanup_all()
        return {inst.index: inst for inst in made}

    def create_one(
        self, index: int, *, template: str | None = None, metadata: Mapping[str, str] | None = None
    ) -> SandboxInstance:
        """Create one sandbox, and wait until it is ready. If it never is, kill it and raise `Error`."""
        inst = self._create(index, template, texts("metadata", metadata or {}))
        if not inst.ready:
            self.kill_one(inst)
            raise Error(inst.creation_metrics.error or inst.creation_metrics.ready_check_error)
        return inst

    def detect_existing(self) -> dict[int, SandboxInstance]:
        """Adopt the existing sandboxes that have the configured labels. Paused ones are resumed."""
        return self._adopt({found.id: found.metadata.get(TEMPLATE_LABEL) for found in self._in_scope()})

    def detect_from_ids(self, ids_file: str | None = None) -> dict[int, SandboxInstance] | None:
        """Adopt the sandboxes that an ids file lists, skipping any that no longer exist.

        Return None if no file is given or configured.
        """
        path = ids_file or self._settings.sandbox_ids_file
        if not path:
            return None
        # Falling back to `detect_existing` would run commands in sandboxes that nobody named.
        named = _ids.read(path)
        labels = {found.id: found.metadata.get(TEMPLATE_LABEL) for found in self._client.list()}
        if gone := [id for id in named if id not in labels]:
            log.warning("%s names sandboxes that are gone: %s", path, " ".join(gone))
        return self._adopt({id: template or labels[id] for id, template in named.items() if id in labels})

    def save_ids(self, instances: Mapping[int, SandboxInstance], ids_file: str | None = None) -> None:
        """Write the ready sandboxes' ids to the ids file. Do nothing if no file is set, or none is ready."""
        path = ids_file or self._settings.sandbox_ids_file
        ready = [index for index in sorted(instances) if instances[index].ready and index in self._tracked]
        if path and ready:
            _ids.write(path, (self._tracked[index].id for index in ready))

    def check_alive(self, inst: SandboxInstance) -> bool:
        """Return whether the sandbox exists and has not failed. A paused one is alive, and stays paused."""
        tracked = self._tracked.get(inst.index)
        try:
            return tracked is not None and self._client.inspect(tracked.id).state != "failed"
        except ApiError as error:
            if error.code == "sandbox_not_found":
                return False
            raise

    def list_sandbox_states(self) -> dict[str, int] | None:
        """Count the sandboxes with the configured labels, by state. Return None if the request fails."""
        try:
            return {"running": 0, "paused": 0, **Counter(found.state for found in self._in_scope())}
        except Error as error:
            log.debug("cannot count the sandboxes: %s", error)
            return None

    def exec(
        self,
        inst: SandboxInstance,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        """Run a shell command as root, and return its exit code and output.

        A timeout returns exit code 124. `Error` is raised only if the daemon or the guest fails.
        """
        id, env = self._find(inst).id, texts("env", env or {})
        prelude = _with_editor() if EDITOR in command else ""
        result = self._client.exec(id, prelude + command, timeout=timeout, cwd=cwd, env=env, user="root")
        missed = result.exit_code == COMMAND_NOT_FOUND and command.lstrip().startswith(EDITOR)
        if missed and not self._editor_missed:
            self._editor_missed = True
            log.warning(
                "the template has neither %s nor python3, so the steps that call it do no work", EDITOR
            )
        return CommandResult(exit_code=result.exit_code, stdout=result.stdout, stderr=result.stderr)

    def pause(self, inst: SandboxInstance) -> None:
        """Save the sandbox to disk and stop its VMM. Pausing a paused sandbox does nothing."""
        tracked = self._find(inst)
        with worded_for_retry():
            recorded = self._client.pause(tracked.id).snapshot_sizes
        tracked.sizes.paused(lambda: self._complete(tracked.id, recorded))

    def resume(self, inst: SandboxInstance) -> None:
        """Resume the sandbox, and wait until it can run commands. Resuming a running one does nothing."""
        tracked = self._find(inst)
        with worded_for_retry():
            self._client.resume(tracked.id)
        tracked.sizes.resumed()

    def snapshot_sizes(self, inst: SandboxInstance) -> dict[str, Any] | None:
        """Return the snapshot sizes of the oldest step that has not been reported yet.

        Once every step has been reported, return the sizes of the latest pause.
        """
        tracked = self._tracked.get(inst.index)
        return tracked.sizes.take() if tracked else None

    def kill_one(self, inst: SandboxInstance) -> None:
        """Kill the sandbox at an index, if there is one."""
        inst.is_alive = False
        if tracked := self._tracked.get(inst.index):
            self._kill(tracked.id)
            self._tracked.pop(inst.index, None)

    def cleanup_all(self) -> None:
        """Kill what this provider created or detected, in any state.

        A failure is logged and not raised, since the bench has yet to write its report.
        """
        try:
            self._each(self._kill, list(self._owned), AT_ONCE)
            self._tracked.clear()
        except Error as error:
            log.error("sandboxes may be left: %s; remove them with --cleanup", error)

    def cleanup_existing(self) -> int:
        """Kill every sandbox that has the configured labels, whoever created it, and return the count."""
        return len(self._each(self._kill, [found.id for found in self._in_scope()], AT_ONCE))

    def _complete(self, id: str, recorded: Sizes | None) -> Sizes | None:
        """Add `exclusive_bytes`, which a pause does not record, as it is now."""
        try:
            now = self._client.snapshot_sizes(id) or {}
        except Error:
            now = {}
        return recorded and {**recorded, "exclusive_bytes": now.get("exclusive_bytes")}

    def _create(self, index: int, template: str | None, labels: Mapping[str, str]) -> SandboxInstance:
        # The bench gives a sandbox the trajectories whose template equals `inst.template`, and without a
        # manifest theirs is None. So that is the template that was asked for, not the one that was used.
        settings, inst = self._settings, SandboxInstance(id="", index=index, template=template)
        metrics, start = inst.creation_metrics, time.monotonic()
        metrics.submit_time = time.time()
        self._tracked.pop(index, None)
        try:
            inst.id = self._client.create(
                template or settings.template,
                metadata={**labels, **settings.metadata, **({TEMPLATE_LABEL: template} if template else {})},
                env=settings.env,
                # The daemon's idle TTL would pause or kill a sandbox during a long think.
                idle_ttl_s=0,
                **settings.passed_on,
            ).id
        except Error as error:
            log.error("cannot create sandbox %d: %s", index, error)
            inst.is_alive, metrics.status, metrics.error = False, SandboxStatus.FAILED, str(error)
            return inst
        metrics.create_elapsed = time.monotonic() - start
        return self._check_in(inst)

    def _adopt(self, templates: Mapping[str, str | None]) -> dict[int, SandboxInstance]:
        found = [
            SandboxInstance(id=id, index=at, template=templates[id]) for at, id in enumerate(templates, 1)
        ]
        return {inst.index: inst for inst in self._each(self._check_in, found, AT_ONCE)}

    def _check_in(self, inst: SandboxInstance) -> SandboxInstance:
        """Track a sandbox, and wait until it is ready for the workflow."""
        self._owned.add(inst.id)
        self._tracked[inst.index] = _Tracked(inst.id)
        metrics, start = inst.creation_metrics, time.monotonic()
        workflow = self._config.workflow_type
        obstacle = await_ready(self._client, inst.id, workflow, self._settings.ready_timeout, self._stop)
        metrics.ready_check_elapsed = time.monotonic() - start
        metrics.total_elapsed = metrics.create_elapsed + metrics.ready_check_elapsed
        if obstacle is None:
            inst.ready, metrics.status, metrics.ready_time = True, SandboxStatus.READY, time.time()
        else:
            log.error("sandbox %d is not ready: %s", inst.index, obstacle)
            metrics.status, metrics.ready_check_error = SandboxStatus.READY_FAILED, obstacle
        return inst

    def _find(self, inst: SandboxInstance) -> _Tracked:
        if tracked := self._tracked.get(inst.index):
            return tracked
        # The index is left out, since the bench would retry for number 429 or 500.
        raise Error("there is no sandbox at this index: it was never created, or has been killed")

    def _in_scope(self) -> list[Sandbox]:
        labels = self._settings.metadata.items()
        return [found for found in self._client.list() if labels <= found.metadata.items()]

    def _kill(self, id: str) -> None:
        self._client.kill(id)
        self._owned.discard(id)

    def _each(self, work: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int) -> list[_Result]:
        """Work on threads. One item's error is raised only after the rest have had their turn."""
        pool = ThreadPoolExecutor(at_once)
        try:
            futures = [pool.submit(work, item) for item in items]
            for future in futures:
                future.exception()
        except BaseException:
            self._stop.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            self._stop.clear()
        return [future.result() for future in futures]


@cache
def _with_editor() -> str:
    """Gives a shell the editor, unless its guest has one. Nothing is installed, so no snapshot grows."""
    source = shlex.quote(Path(__file__).with_name("_editor.py").read_text(encoding="utf-8"))
    return f'command -v {EDITOR} >/dev/null || {EDITOR}() {{ python3 -I -c {source} "$@"; }}\n'


def build_provider(config: Any, raw_config: Mapping[str, Any] | None = None) -> TorporProvider:
    """Make a provider from the two results of the bench's `load_config`. A bad setting raises ValueError."""
    return TorporProvider(config, raw_config)
