"""A daemon that serves the E2B API too."""

import json
import os
import re
import secrets
import subprocess
import time
from pathlib import Path

TORPOR = os.environ.get("TORPOR") or Path(__file__).parents[1] / "target/debug/torpor"


class Daemon:
    def __init__(self, directory, vmm, config=""):
        (directory / "torpor.toml").write_text(config)
        self.vmm, self.is_real = vmm, vmm != "sim"
        self.directory = directory
        self.key = secrets.token_hex()
        self.port = 0
        self.process = None

    def start(self):
        log = self.directory / "log"
        command = [TORPOR, "serve", "--config", self.directory / "torpor.toml", "--vmm", self.vmm]
        command += ["--state-dir", self.directory / "state", "--socket", self.directory / "socket"]
        command += ["--e2b-listen", f"127.0.0.1:{self.port}"]
        env = {**os.environ, "TORPOR_E2B_API_KEY": self.key, "RUST_LOG": "info"}
        with log.open("w") as stderr:
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stderr=stderr)

        def announced():
            assert self.process.poll() is None, log.read_text()
            return re.search(r"E2B API on http://127\.0\.0\.1:(\d+)\n", log.read_text())

        self.port = int(self.until(announced)[1])

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0
        assert "panicked" not in (self.directory / "log").read_text()

    def cli(self, *arguments):
        command = [TORPOR, "--socket", self.directory / "socket", *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def sandboxes(self):
        """What torpor itself says, by id."""
        return {view["id"]: view for view in json.loads(self.cli("ls", "--json"))}

    @staticmethod
    def until(holds):
        deadline = time.monotonic() + 300
        while not (value := holds()):
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.02)
        return value
