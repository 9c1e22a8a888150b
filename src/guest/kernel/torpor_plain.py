"""Runs cells of Python in this very process, for a guest that has no IPython kernel."""

from __future__ import annotations

import ast
import base64
import codecs
import contextlib
import importlib
import io
import linecache
import os
import select
import signal
import sys
import threading
import traceback
import types
from collections.abc import Mapping
from typing import Any

from torpor_events import FORMATS, Events
from torpor_python import reseed, set_variables


class Plain:
    set_variables = staticmethod(set_variables)
    reseed = staticmethod(reseed)

    def __init__(self, events: Events) -> None:
        self.events, self.is_running, self.count = events, False, 0
        self.draining = threading.Lock()
        self.pipes = {capture(1): "stdout", capture(2): "stderr"}
        self.decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in self.pipes}
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(os.fdopen(number, "wb", closefd=False), "utf-8", "replace", line_buffering=True)
            for number in (1, 2)
        )
        self.module = types.ModuleType("__main__")
        self.own, sys.modules["__main__"] = sys.modules["__main__"], self.module
        sys.meta_path.insert(0, self)
        signal.signal(signal.SIGINT, self.on_interrupt)
        threading.Thread(target=self.pump, daemon=True).start()

    def start(self) -> None:
        """There is no other process to start."""

    def change_directory(self, path: str) -> None:
        os.chdir(path)

    def drain(self) -> None:
        with self.draining:
            for pipe, name in self.pipes.items():
                with contextlib.suppress(BlockingIOError):
                    text = self.decoders[pipe].decode(os.read(pipe, 1 << 20))
                    if text:
                        self.events.stream(name, text)

    def pump(self) -> None:
        while select.select(list(self.pipes), [], []):
            self.drain()

    def interrupt(self) -> None:
        """As Ctrl-C does, this reaches the programs that the cell has started too."""
        os.killpg(0, signal.SIGINT)

    def forget_interrupt(self) -> None:
        """One that comes between cells is ignored."""

    def on_interrupt(self, *_: object) -> None:
        if self.is_running:
            raise KeyboardInterrupt

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        """Called at each import. Just before pyplot's, it makes `show` give the figures as results."""
        if name == "matplotlib.pyplot" and "torpor_charts" not in sys.modules:
            canvas = importlib.import_module("matplotlib.backends.backend_agg").FigureCanvasAgg
            sys.modules["torpor_charts"] = types.ModuleType("torpor_charts")
            vars(sys.modules["torpor_charts"]).update(FigureCanvas=canvas, show=self.show_figures)
            sys.modules["matplotlib"].use("module://torpor_charts")

    def show_figures(self, *_: object, **__: object) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot:
            for figure in map(pyplot.figure, pyplot.get_fignums()):
                picture = io.BytesIO()
                pyplot.close(figure)
                figure.savefig(picture, format="png", bbox_inches="tight")
                self.show({"text/plain": repr(figure), "image/png": picture.getvalue()}, is_main=False)

    def show(self, forms: Mapping[str, object], is_main: bool) -> None:
        def encode(form: object) -> object:
            return base64.b64encode(form).decode() if isinstance(form, bytes) else form

        self.events.result({kind: encode(form) for kind, form in forms.items() if form is not None}, is_main)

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
                forms = {"text/plain": repr(value)}
                for kind, method in FORMATS.items():
                    with contextlib.suppress(Exception):
                        forms[kind] = getattr(value, f"_repr_{method}_")()
                self.show(forms, is_main=True)
        self.show_figures()

    def execute(self, code: str) -> None:
        self.count += 1
        self.events.emit("number_of_executions", execution_count=self.count)
        try:
            try:
                self.is_running = True
                self.evaluate(code)
            finally:
                self.is_running = False
        except BaseException as error:
            frames = error.__traceback__
            while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
                frames = frames.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames))
            self.events.error(type(error).__name__, str(error), text)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.drain()


def capture(descriptor: int) -> int:
    reader, writer = os.pipe()
    os.dup2(writer, descriptor)
    os.close(writer)
    os.set_blocking(reader, False)
    return reader
