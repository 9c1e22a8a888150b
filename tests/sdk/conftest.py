"""One daemon for the run, with both SDKs pointed at it.

It is the stand-in, unless CLOUD_HYPERVISOR, TORPOR_TEST_KERNEL and TORPOR_TEST_ROOT are all set.
"""

import json
import os
import re
import secrets
import subprocess
import tempfile
import time
from pathlib import Path

import certifi
import pytest

TORPOR = os.environ.get("TORPOR") or Path(__file__).parents[2] / "target/debug/torpor"
VMM, KERNEL, ROOT = map(os.environ.get, ["CLOUD_HYPERVISOR", "TORPOR_TEST_KERNEL", "TORPOR_TEST_ROOT"])
IS_REAL = bool(VMM and KERNEL and ROOT)


def pytest_report_header():
    return f"torpor: {TORPOR}, on {VMM if IS_REAL else 'the stand-in'}"


class Daemon:
    is_real = IS_REAL

    def __init__(self, directory):
        self.directory = directory
        self.key = secrets.token_hex()
        self.port = 0
        self.process = None

    def start(self):
        log = self.directory / "log"
        command = [TORPOR, "serve", "--config", os.devnull, "--vmm", VMM if IS_REAL else "sim"]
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


@pytest.fixture(scope="session")
def running():
    with tempfile.TemporaryDirectory(prefix="torpor-sdk") as directory, pytest.MonkeyPatch.context() as patch:
        # Nothing inherited may send an SDK anywhere else.
        for name in list(os.environ):
            if name.startswith(("E2B_", "CUBE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        daemon = Daemon(Path(directory))
        try:
            daemon.start()
            url = f"http://127.0.0.1:{daemon.port}"
            for name, value in {
                "E2B_API_URL": url,
                "E2B_SANDBOX_URL": url,
                "E2B_API_KEY": daemon.key,
                "CUBE_API_URL": url,
                "CUBE_PROXY_NODE_IP": "127.0.0.1",
                "CUBE_PROXY_PORT_HTTP": str(daemon.port),
                "CUBE_API_KEY": daemon.key,
                "CUBE_TEMPLATE_ID": "default",
                # Both load certificates even for plain HTTP, and the lab's host has none.
                "SSL_CERT_FILE": certifi.where(),
            }.items():
                patch.setenv(name, value)
            if IS_REAL:
                daemon.cli("template", "build", "--kernel", KERNEL, "--root", ROOT, "--memory", "256M")
            yield daemon
        finally:
            daemon.stop()


@pytest.fixture(autouse=True)
def daemon(running):
    yield running
    if left := running.sandboxes():
        running.cli("kill", *left)


@pytest.fixture
def short_timeout():
    """Seconds in which a command has certainly begun, even under emulation."""
    return 10 if IS_REAL else 2


@pytest.fixture
def other_user():
    if not IS_REAL and os.geteuid() != 0:
        pytest.skip("the stand-in can change user only when it runs as root")
    return "nobody"
