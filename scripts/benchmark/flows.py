"""The ways to pause and resume a probe guest that are compared.

In each, a pause ends when the snapshot is durable and the VMM is gone, and a resume or a create
ends when the guest has answered.
"""

import os
import pty
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from .daemon import Daemon, Sandbox, Setup
from .wire import Api, Probe


class Guest(ABC):
    """A running or paused guest. `probe` works while it runs."""

    probe: Probe
    dir: Path

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def settle(self) -> None:
        """Finishes whatever a pause leaves for later."""

    @abstractmethod
    def kill(self) -> None: ...

    def attach(self, probe: Probe) -> None:
        self.probe = probe
        probe.hash(range(0))


class TorporGuest(Sandbox, Guest):
    def __init__(self, daemon: Daemon, template: str, network: str = "none") -> None:
        super().__init__(daemon, template, network)
        self.attach(Probe(Path(self.created["console_socket"])))

    def pause(self) -> None:
        super().pause()
        self.probe.close()

    def resume(self) -> None:
        self.attach(Probe(Path(self.post("resume")["console_socket"])))


class UnpausedGuest(TorporGuest):
    """Never pauses, so its cycle is the step alone. That is the floor for every other flow."""

    def pause(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def settle(self) -> None:
        pass


class StockGuest(Guest):
    """Shared memory, a full snapshot, and a restore that copies it."""

    def __init__(self, setup: Setup, binary: str, memory: int) -> None:
        self.binary = binary
        self.dir = setup.scratch()
        self.generation = 0
        self.spawn()
        config = {
            "cpus": {"boot_vcpus": 1, "max_vcpus": 1},
            "payload": {"kernel": str(setup.probe)},
            "console": {"mode": "Off"},
        }
        self.put("vm.create", config | self.devices(memory))
        self.put("vm.boot")
        time.sleep(0.3)
        self.attach(self.console())

    def devices(self, memory: int) -> dict[str, Any]:
        return {"memory": {"size": memory, "shared": True}, "serial": {"mode": "Socket", "socket": "console"}}

    def console(self) -> Probe:
        return Probe(self.dir / "console")

    def spawn(self, terminal: int = subprocess.DEVNULL) -> None:
        for name in ("api", "console"):
            (self.dir / name).unlink(missing_ok=True)
        command = [self.binary, "--api-socket", "api", "--log-file", "/dev/null"]
        self.process = subprocess.Popen(command, cwd=self.dir, stdin=terminal, stdout=terminal, env={})
        self.api = Api(self.dir / "api")

    def put(self, route: str, body: object = None) -> None:
        self.api.call("PUT", f"/api/v1/{route}", body)

    def save(self, new: Path) -> None:
        self.put("vm.snapshot", {"destination_url": f"file://{new}"})

    def pause(self) -> None:
        self.put("vm.pause")
        new = self.dir / str(self.generation + 1)
        new.mkdir()
        self.save(new)
        for path in [*new.iterdir(), new, self.dir]:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        self.generation += 1
        self.stop()

    def resume(self) -> None:
        self.restore(Path(str(self.generation)))

    def restore(self, snapshot: Path) -> None:
        self.spawn()
        self.put("vm.restore", {"source_url": f"file://{snapshot}", "resume": True})
        self.attach(self.console())

    def settle(self) -> None:
        shutil.rmtree(self.dir / str(self.generation - 1), ignore_errors=True)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.api.close()
        self.probe.close()

    def kill(self) -> None:
        self.stop()
        shutil.rmtree(self.dir)


class StockFork(StockGuest):
    """Restores the last snapshot of a paused guest."""

    def __init__(self, setup: Setup, origin: StockGuest) -> None:
        self.binary = origin.binary
        self.dir = setup.scratch()
        self.generation = 0
        self.restore(origin.dir / str(origin.generation))


class TerminalProbe(Probe):
    def __init__(self, terminal: int) -> None:
        self.terminal = os.fdopen(terminal, "r+b", buffering=0)

    def ask(self, line: str) -> int:
        self.terminal.write(line.encode() + b"\n")
        return int(self.terminal.readline(), 16)

    def close(self) -> None:
        self.terminal.close()


class CubeGuest(StockGuest):
    """cube-hypervisor's incremental snapshot, onto a copy of the last one, as CubeSandbox takes it."""

    def devices(self, memory: int) -> dict[str, Any]:
        return {"memory": {"size": memory}, "serial": {"mode": "Tty"}}

    def spawn(self, terminal: int = subprocess.DEVNULL) -> None:
        # It has no socket console.
        self.terminal, terminal = pty.openpty()
        super().spawn(terminal)
        os.close(terminal)

    def console(self) -> Probe:
        return TerminalProbe(self.terminal)

    def save(self, new: Path) -> None:
        if self.generation == 0:
            super().save(new)
            subprocess.run(["fallocate", "--dig-holes", new / "memory-ranges"], check=True)
            return
        subprocess.run(
            ["cp", "--reflink=auto", self.dir / str(self.generation) / "memory-ranges", new], check=True
        )
        self.put("vm.snapshot", {"destination_url": f"file://{new}", "snapshot_type": "incremental"})
