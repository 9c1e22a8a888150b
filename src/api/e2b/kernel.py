"""Runs cells of Python in one namespace, in a guest. It needs Python 3.7, and nothing else.

A line of input is a cell to run, or a run to cancel. A line of output is a run's id, a mark, and a piece of a
JSON event. The mark is `+` if the event goes on, `=` at its end, and `.` at the end of the run's last.
"""

from __future__ import annotations

import ast
import base64
import codecs
import contextlib
import io
import json
import linecache
import os
import queue
import select
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Iterator
from typing import Any

PIECE = 32 << 10
FORMATS = ("html", "markdown", "svg", "png", "jpeg", "latex", "json", "javascript")


class Kernel:
    def __init__(self) -> None:
        self.requests, self.events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.run, self.is_running, self.count = "", False, 0
        self.cells: queue.Queue[dict[str, Any]] = queue.Queue()
        self.outbox: queue.Queue[tuple[str, str, str]] = queue.Queue(64)
        self.wanted: set[str] = set()
        self.draining = threading.Lock()
        self.pipes = {self.capture(1): "stdout", self.capture(2): "stderr"}
        self.decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in self.pipes}
        self.module = types.ModuleType("__main__")
        self.sandbox = os.environ["E2B_SANDBOX_ID"]

    @staticmethod
    def capture(descriptor: int) -> int:
        reader, writer = os.pipe()
        os.dup2(writer, descriptor)
        os.close(writer)
        os.set_blocking(reader, False)
        return reader

    def emit(self, kind: str, mark: str = "=", **fields: object) -> None:
        self.outbox.put((self.run, mark, json.dumps({"type": kind, **fields}, default=repr)))

    def send(self) -> None:
        """Has a thread of its own, so that no interrupt cuts a line."""
        while True:
            run, mark, text = self.outbox.get()
            for at in range(0, len(text), PIECE):
                more = at + PIECE < len(text)
                self.events.write(f"\n{run}{'+' if more else mark}{text[at : at + PIECE]}\n")
            self.events.flush()

    def drain(self) -> None:
        with self.draining:
            for pipe, name in self.pipes.items():
                with contextlib.suppress(BlockingIOError):
                    text = self.decoders[pipe].decode(os.read(pipe, 1 << 20))
                    if text:
                        self.emit(name, text=text, timestamp=time.time_ns())

    def pump(self) -> None:
        while select.select(list(self.pipes), [], []):
            self.drain()

    def listen(self) -> None:
        for line in self.requests:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                request = json.loads(line)
                if "cancel" not in request:
                    self.wanted.add(request["run"])
                    self.cells.put(request)
                    continue
                self.wanted.discard(request["cancel"])
                if request["cancel"] == self.run:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        os._exit(0)

    def interrupt(self, *_: object) -> None:
        if self.is_running:
            self.is_running = False
            raise KeyboardInterrupt

    def evaluate(self, code: str) -> None:
        name = f"<cell {self.count}>"
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        tree = compile(code, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, name, "exec", dont_inherit=True), vars(self.module))
        if isinstance(last, ast.Expr):
            value = eval(
                compile(ast.Expression(last.value), name, "eval", dont_inherit=True), vars(self.module)
            )
            if value is not None:
                self.emit("result", "=", text=repr(value), is_main_result=True, **dict(renderings(value)))

    def execute(self, cell: dict[str, Any]) -> None:
        self.count += 1
        self.emit("number_of_executions", execution_count=self.count)
        given = cell["env_vars"] or {}
        before = {name: os.environ.get(name) for name in given}
        try:
            try:
                self.is_running = True
                os.environ.update(given)
                if self.run in self.wanted:
                    self.evaluate(cell["code"])
            finally:
                self.is_running = False
        except BaseException as error:
            frames = error.__traceback__
            while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
                frames = frames.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames))
            self.emit("error", name=type(error).__name__, value=str(error), traceback=text)
        for name, value in before.items():
            with contextlib.suppress(ValueError, OSError, KeyError):
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.drain()
        self.emit("end_of_execution", ".")

    def serve(self) -> None:
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(os.fdopen(number, "wb", closefd=False), "utf-8", "replace", line_buffering=True)
            for number in (1, 2)
        )
        self.own, sys.modules["__main__"] = sys.modules["__main__"], self.module
        signal.signal(signal.SIGINT, self.interrupt)
        for job in (self.send, self.pump, self.listen):
            threading.Thread(target=job, daemon=True).start()
        while True:
            request = self.cells.get()
            self.run = request["run"]
            if request["sandbox"] != self.sandbox:
                self.sandbox = os.environ["E2B_SANDBOX_ID"] = request["sandbox"]
                reseed()
            self.execute(request["cell"])
            self.wanted.discard(self.run)


def reseed() -> None:
    """Copies of one kernel would all give the same numbers."""
    for name in ("random", "numpy.random", "torch"):
        with contextlib.suppress(Exception):
            sys.modules[name].seed()


def renderings(value: object) -> Iterator[tuple[str, object]]:
    """What an object offers to a notebook."""
    for kind in FORMATS:
        with contextlib.suppress(Exception):
            shown = getattr(value, f"_repr_{kind}_")()
            if shown is not None:
                yield kind, base64.b64encode(shown).decode() if isinstance(shown, bytes) else shown


Kernel().serve()
