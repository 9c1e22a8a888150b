"""Runs cells in one of the guest's Jupyter kernels."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

from torpor_events import Events

# How often a kernel that is silent is checked for its death, and a cell for an interrupt, in seconds.
LOOK = 0.25
HELPER = "__import__('torpor_python')"
SCRIPTS = ("javascript", "typescript")
# V8 cannot be given a new seed, so a copy gets another generator: sfc32.
NEW_MATH_RANDOM = """Math.random = ((a, b, c, d) => () => {
    const sum = (a + b | 0) + d | 0;
    d = d + 1 | 0; a = b ^ b >>> 9; b = c + (c << 3) | 0; c = (c << 21 | c >>> 11) + sum | 0;
    return (sum >>> 0) / 2 ** 32;
})"""


class Jupyter:
    def __init__(self, events: Events, language: str, kernel_name: str) -> None:
        self.events, self.language, self.kernel_name = events, language, kernel_name
        self.manager: Any = None
        self.client: Any = None
        self.is_interrupted = threading.Event()

    @classmethod
    def find(cls, events: Events, language: str) -> Jupyter | None:
        if not importlib.util.find_spec("ipykernel" if language == "python" else "jupyter_client"):
            return None
        if language == "python":
            return cls(events, language, "python3")
        names = SCRIPTS if language in SCRIPTS else (language,)
        specs = importlib.import_module("jupyter_client.kernelspec").KernelSpecManager().get_all_specs()
        for name, found in specs.items():
            if name in names or found["spec"]["language"].lower() in names:
                return cls(events, language, name)
        return None

    def start(self) -> None:
        if self.manager:
            return
        # /dev/shm is in RAM, so a full disk stops no kernel.
        directory = tempfile.mkdtemp(prefix=".torpor", dir="/dev/shm")
        # Other kernels than Python's know only TCP.
        address = {"transport": "ipc", "ip": f"{directory}/port"} if self.language == "python" else {}
        manager = importlib.import_module("jupyter_client").KernelManager(
            kernel_name=self.kernel_name, connection_file=f"{directory}/kernel.json", **address
        )
        arguments = ["--HistoryManager.hist_file=:memory:"] if self.language == "python" else []
        manager.start_kernel(stdout=subprocess.DEVNULL, extra_arguments=arguments)
        self.manager, self.client = manager, manager.client()
        # ZeroMQ would drop the output of a cell that prints faster than it is passed on.
        self.client.context.rcvhwm = 0
        self.client.start_channels(stdin=False, hb=False)
        try:
            self.client.wait_for_ready()
        except RuntimeError:
            self.exit_if_dead()
            raise
        finally:
            shutil.rmtree(directory)
        if self.language == "python":
            source = vars(sys.modules["torpor_python"])["SOURCE"]
            empty = "__import__('types').ModuleType('torpor_python')"
            module = f"__import__('sys').modules.setdefault('torpor_python', {empty})"
            self.run_unseen(f"exec({source!r}, vars({module})); {HELPER}.prepare_ipython()")

    def set_variables(self, values: Mapping[str, str | None]) -> None:
        if not values:
            return
        if self.language == "python":
            self.run_unseen(f"{HELPER}.set_variables({values!r})")
        elif self.language in SCRIPTS:
            change = "value === null ? delete process.env[name] : process.env[name] = value"
            self.run_unseen(f"Object.entries({json.dumps(values)}).forEach(([name, value]) => {change})")
        elif self.language == "bash":
            words = (
                ("unset", name) if value is None else ("export", f"{name}={value}")
                for name, value in values.items()
            )
            self.run_unseen("; ".join(f"{verb} {in_one_line(word)}" for verb, word in words))
        elif not all(name.startswith("E2B_") for name in values):
            raise ValueError(f"torpor cannot set a variable in a kernel of {self.language} that is running")

    def change_directory(self, path: str) -> None:
        if self.language == "python":
            self.run_unseen(f"__import__('os').chdir({path!r})")
        elif self.language in SCRIPTS:
            self.run_unseen(f"process.chdir({json.dumps(path)})")

    def reseed(self) -> None:
        seeds = [int.from_bytes(os.urandom(4), "little") for _ in range(4)]
        if self.language == "python":
            self.run_unseen(f"{HELPER}.reseed()")
        elif self.language in SCRIPTS:
            self.run_unseen(f"{NEW_MATH_RANDOM}(...{seeds})")
        elif self.language == "bash":
            self.run_unseen(f"RANDOM={seeds[0]}")
        elif self.language == "r":
            self.run_unseen(f"set.seed({seeds[0] >> 1})")

    def interrupt(self) -> None:
        self.is_interrupted.set()

    def forget_interrupt(self) -> None:
        self.is_interrupted.clear()

    def exit_if_dead(self) -> None:
        if not self.manager.is_alive():
            status = self.manager.provisioner.process.returncode
            sys.exit(status if status >= 0 else 128 - status)

    def run_unseen(self, code: str) -> None:
        for kind, content in self.messages(code, is_seen=False):
            if kind == "error":
                raise ValueError(f"cannot prepare the kernel: {content['ename']}: {content['evalue']}")

    def execute(self, code: str) -> None:
        for kind, content in self.messages(code, is_seen=True):
            if kind == "stream":
                self.events.stream(content["name"], content["text"])
            elif kind in ("execute_result", "display_data"):
                self.events.result(content["data"], is_main=kind == "execute_result")
            elif kind == "error":
                self.events.error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
            elif kind == "execute_input":
                self.events.emit("number_of_executions", execution_count=content["execution_count"])

    def messages(self, code: str, is_seen: bool) -> Any:
        """Runs code, and yields the kind and the content of each message about it."""
        options = {
            "silent": not is_seen,
            "store_history": is_seen,
            "allow_stdin": False,
            "stop_on_error": False,
        }
        request, has_begun = self.client.execute(code, **options), False
        while True:
            # A kernel that has not begun would ignore it.
            if is_seen and has_begun and self.is_interrupted.is_set():
                self.is_interrupted.clear()
                self.manager.interrupt_kernel()
            try:
                message = self.client.get_iopub_msg(timeout=LOOK)
            except queue.Empty:
                self.exit_if_dead()
                continue
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            has_begun = has_begun or message["msg_type"] != "status"
            yield message["msg_type"], message["content"]
        with contextlib.suppress(queue.Empty):
            while True:
                self.client.get_shell_msg(timeout=0)


def in_one_line(word: str) -> str:
    """Quotes a word for bash_kernel, which types each line into a terminal."""
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode()) + "'"
