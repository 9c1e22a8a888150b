"""One daemon for each tier, with both SDKs pointed at it."""

import os
import tempfile
from pathlib import Path

import certifi
import guests
import pytest
from served import Daemon


def pytest_collection_modifyitems(config, items):
    """On real guests, the tests that need the code interpreter's template are a long sweep."""
    if os.environ.get("TORPOR_MODEL_INTERPRETER"):
        return
    marked = [item for item in items if item.get_closest_marker("interpreter")]
    long = [item for item in marked if item.callspec.params["running"] != "stand_in"]
    config.hook.pytest_deselected(items=long)
    items[:] = [item for item in items if item not in long]


@pytest.fixture(scope="session", params=guests.TIERS)
def running(request):
    vmm = guests.vmm_of(request.param)
    with tempfile.TemporaryDirectory(prefix="torpor-sdk") as directory, pytest.MonkeyPatch.context() as patch:
        # Nothing inherited may send an SDK anywhere else.
        for name in list(os.environ):
            if name.startswith(("E2B_", "CUBE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        daemon = Daemon(Path(directory), vmm)
        guests.borrow_template(request.param, daemon.directory / "state")
        try:
            daemon.start()
            url = f"http://127.0.0.1:{daemon.port}"
            for name, value in {
                "E2B_API_URL": url,
                "E2B_SANDBOX_URL": url,
                "E2B_VOLUME_API_URL": url,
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
            if daemon.is_real:
                guests.need_template(daemon.cli)
            yield daemon
        finally:
            daemon.stop()


@pytest.fixture(autouse=True)
def daemon(running):
    yield running
    if left := running.sandboxes():
        running.cli("kill", *left)


@pytest.fixture
def short_timeout(running):
    """Seconds in which a command has certainly begun, even under emulation."""
    return 10 if running.is_real else 2


@pytest.fixture
def other_user(running):
    if not running.is_real and os.geteuid() != 0:
        pytest.skip("the stand-in can change user only when it runs as root")
    return "nobody"
