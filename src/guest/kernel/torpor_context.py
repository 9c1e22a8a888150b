"""One code context: it takes cells from the daemon, and has an engine run them one at a time.

A line of input is a cell to run, or a run to cancel. These modules need Python 3.7, and nothing else.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import sys
import threading
from typing import Any

from torpor_events import Events
from torpor_jupyter import Jupyter
from torpor_plain import Plain

NO_SUCH_LANGUAGE = 69


class Context:
    def __init__(self, events: Events, engine: Jupyter | Plain) -> None:
        self.events, self.engine = events, engine
        self.cells: queue.Queue[dict[str, Any]] = queue.Queue()
        self.wanted: set[str] = set()
        self.running: str | None = None
        self.changed = threading.Condition()
        self.given = dict(os.environ)
        self.is_new = True

    def listen(self, requests: int) -> None:
        for line in os.fdopen(requests, "rb"):
            with contextlib.suppress(ValueError, KeyError, TypeError), self.changed:
                request = json.loads(line)
                if "cancel" in request:
                    self.wanted.discard(request["cancel"])
                else:
                    self.wanted.add(request["run"])
                    self.cells.put(request)
                self.changed.notify()
        os._exit(0)

    def interrupt_unwanted(self) -> None:
        """Interrupts a cancelled cell once, and then each second for as long as it keeps another waiting."""
        interrupted = None
        with self.changed:
            while True:
                is_unwanted = self.running is not None and self.running not in self.wanted
                if is_unwanted and (interrupted != self.running or self.wanted):
                    interrupted = self.running
                    self.engine.interrupt()
                    self.changed.wait(1)
                else:
                    self.changed.wait()

    def move_in(self, request: dict[str, Any]) -> None:
        """A kernel may have been started in a template, or in the sandbox that this one is a fork of."""
        changes = {name: value for name, value in request["env"].items() if self.given.get(name) != value}
        if changes:
            self.engine.set_variables(changes)
            self.given.update(changes)
        if "E2B_SANDBOX_ID" in changes:
            self.engine.reseed()
        if self.is_new and request["cwd"] and os.path.isabs(request["cwd"]):
            self.engine.change_directory(request["cwd"])
        self.is_new = False

    def execute(self, request: dict[str, Any]) -> None:
        self.engine.start()
        self.move_in(request)
        own = request["cell"]["env_vars"] or {}
        self.engine.set_variables(own)
        with self.changed:
            self.running = request["run"]
            is_wanted = self.running in self.wanted
        if is_wanted:
            self.engine.execute(request["cell"]["code"])
        with self.changed:
            self.running = None
            self.engine.forget_interrupt()
        self.engine.set_variables({name: self.given.get(name) for name in own})

    def serve(self, requests: int) -> None:
        threading.Thread(target=self.listen, args=[requests], daemon=True).start()
        threading.Thread(target=self.interrupt_unwanted, daemon=True).start()
        self.events.run = "ready"
        while True:
            self.events.end()
            request = self.cells.get()
            self.events.run = request["run"]
            try:
                self.execute(request)
            except (ValueError, OSError) as error:
                self.events.error(type(error).__name__, str(error))
            self.wanted.discard(request["run"])


def main(language: str) -> None:
    # The user's own files must not stand in for the modules that are imported here.
    search_path = sys.path[:]
    sys.path[:] = [directory for directory in sys.path if directory]
    requests, events = os.dup(0), Events()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        engine: Jupyter | Plain | None = Jupyter.find(events, language)
        if engine is None and language == "python":
            sys.path[:] = search_path
            engine = Plain(events)
        if engine is None:
            sys.exit(NO_SUCH_LANGUAGE)
        # Others start at their first cell, since a template's copies would share their random numbers.
        if language == "python":
            engine.start()
        Context(events, engine).serve(requests)
    finally:
        events.outbox.join()
