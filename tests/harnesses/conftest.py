"""One daemon for each kind of real guest, and a scripted model. `scripts/test-harnesses` runs these."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

import guests
import manual
import pytest
from scripted import Model
from served import Daemon


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("TORPOR_MODEL_LONG"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.fixture(scope="session", params=guests.TIERS[1:])
def running(request):
    vmm = guests.vmm_of(request.param)
    assert socket.if_nameindex() == [(1, "lo")] or not subprocess.check_output(["ip", "route"]), (
        "harnesses call out, so they must have no route"
    )
    with tempfile.TemporaryDirectory(prefix="torpor-harness") as name, pytest.MonkeyPatch.context() as patch:
        directory = Path(name)
        for variable in list(os.environ):
            if variable.startswith(("E2B_", "OPENAI_")) or variable.lower().endswith("_proxy"):
                patch.delenv(variable)
        # The adapter is set up with the manual's own lines.
        start, variables = (
            block.replace("/etc/torpor", name) for block in manual.blocks("e2b", "Start it", "sh")[:2]
        )
        subprocess.run(["bash", "-ec", start], check=True, capture_output=True)
        daemon = Daemon(
            directory, vmm, manual.blocks("e2b", "Start it", "toml")[0].replace("/etc/torpor", name)
        )
        daemon.key = (directory / "e2b.key").read_text().strip()
        listed = subprocess.check_output(["bash", "-ec", f"{variables}\nenv -0"], cwd=name, text=True)
        for variable, value in (
            pair.split("=", 1) for pair in listed.split("\0") if pair.startswith(("E2B_", "SSL_"))
        ):
            patch.setenv(variable, value)
        for variable in ["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"]:
            patch.setenv(variable, name)
        patch.setenv("TORPOR_SOCKET", str(directory / "socket"))
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        patch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
        (directory / "torpor").symlink_to(os.environ["TORPOR"])
        guests.borrow_template(request.param, directory / "state")
        try:
            daemon.start()
            guests.need_template(daemon.cli)
            yield daemon
            assert daemon.sandboxes() == {}
        finally:
            daemon.cli("kill", "--all")
            daemon.stop()


@pytest.fixture
def daemon(running, tmp_path, monkeypatch):
    """The test runs in a directory of its own, and must leave no sandbox."""
    monkeypatch.chdir(tmp_path)
    before = running.sandboxes().keys()
    yield running
    if left := running.sandboxes().keys() - before:
        running.cli("kill", *left)
    assert not left


@pytest.fixture
def model(daemon, monkeypatch):
    """It gives no reply until a sandbox is asleep, so a harness finishes only if its sandbox sleeps."""
    with Model(
        lambda: daemon.until(
            lambda: any(
                view["vmm_pid"] is None and view["state"] == "paused" for view in daemon.sandboxes().values()
            )
        )
    ) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", "scripted")
        yield model
