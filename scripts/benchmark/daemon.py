"""A torpor daemon of the benchmark's own, and its sandboxes."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .wire import Api

RECORDED = Path(__file__).with_name("trace.json")
EPISODE = Path(__file__).with_name("episode.txt")


@dataclass(frozen=True)
class Setup:
    torpor: Path
    vmm: str
    cube: str | None
    probe: Path
    dir: Path
    trace: Path = RECORDED
    episode: Path = EPISODE

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.dir))


class Daemon:
    def __init__(
        self,
        setup: Setup,
        vmm: str,
        state: Path | None = None,
        under: Sequence[str] = (),
        packs: bool = False,
        budget: str = "1T",
    ) -> None:
        """A daemon that `packs` does so as soon as a sandbox is paused."""
        self.dir = state or setup.scratch()
        self.socket = self.dir / "torpor.sock"
        self.setup = setup
        # Guests here touch a sixth of their RAM. The default budget is so large that none is evicted.
        config = f'log = "error"\nadmission.memory_budget = "{budget}"\n'
        (self.dir / "torpor.toml").write_text(config + ('snapshots.pack_after = "1ms"\n' if packs else ""))
        arguments = ["--config", "torpor.toml", "--state-dir", "state", "--socket", "torpor.sock"]
        command = [*under, str(setup.torpor), "serve", "--vmm", vmm, *arguments]
        self.process = subprocess.Popen(command, cwd=self.dir)
        self.api = Api(self.socket)
        self.health = self.api.call("GET", "/v1/health")
        if self.health["status"] != "ok":
            self.stop()
            raise SystemExit(f"bench: {self.health['warning']}")

    def build(self, memory: int) -> str:
        recipe = {
            "name": f"probe-{memory}",
            "kernel": str(self.setup.probe),
            "memory": memory,
            "replace": True,
        }
        return str(self.api.call("POST", "/v1/templates", recipe | {"boot_wait_s": 0.3})["name"])

    def build_debian(self, memory: str = "512M") -> None:
        """Makes the default template, from the Debian guest that `torpor template fetch` caches."""
        command = [str(self.setup.torpor), "--socket", str(self.socket), "template", "build"]
        subprocess.run([*command, "--memory", memory], check=True, stdout=subprocess.DEVNULL)

    def stop(self) -> None:
        self.api.close()
        self.process.terminate()
        self.process.wait()

    def close(self) -> None:
        api = Api(self.socket)
        for sandbox in api.call("GET", "/v1/sandboxes"):
            api.call("DELETE", f"/v1/sandboxes/{sandbox['id']}")
        api.close()
        self.stop()
        shutil.rmtree(self.dir)


class Sandbox:
    def __init__(
        self, daemon: Daemon, template: str = "default", network: str = "none", **options: object
    ) -> None:
        self.socket, self.api = daemon.socket, Api(daemon.socket)
        request = {"template": template, "network": network, **options}
        self.created = self.api.call("POST", "/v1/sandboxes", request)
        self.id = self.created["id"]
        self.route = f"/v1/sandboxes/{self.id}"
        self.dir = daemon.dir / "state" / "sandboxes" / self.id

    def post(self, action: str, body: object = None) -> Any:
        return self.api.call("POST", f"{self.route}/{action}", body)

    def sizes(self) -> Any:
        return self.api.call("GET", self.route + "/snapshot-sizes")

    def run(self, command: str) -> str:
        reply = self.post("exec", {"command": command})
        if reply["exit_code"] != 0:
            raise SystemExit(f"bench: {command}: {reply['stderr']}")
        return str(reply["stdout"])

    def pause(self) -> None:
        self.post("pause")

    def resume(self) -> None:
        self.post("resume")

    def settle(self) -> None:
        """Waits for the work that follows a pause's reply."""
        start = time.monotonic()
        while self.sizes()["is_compacting"]:
            # Polls grow rarer, since they count towards the CPU time of a cycle.
            time.sleep(0.005 + (time.monotonic() - start) / 10)

    def pause_until_packed(self) -> None:
        """Needs a daemon that packs. It follows events, since a request could interrupt the packing."""
        with closing(Api(self.socket)) as api:
            api.http.request("GET", "/v1/events")
            lines = api.http.getresponse()
            self.pause()
            events = (event for event in map(json.loads, lines) if event.get("id") == self.id)
            for awaited in ("pause", "pack"):
                if error := next(event for event in events if event["event"] == awaited).get("error"):
                    raise SystemExit(f"bench: the {awaited} failed: {error}")
        self.settle()

    def snapshot(self) -> str:
        return str(self.post("snapshots")["id"])

    def reconnect(self) -> None:
        """Follows a restart of the daemon."""
        self.api.close()
        self.api = Api(self.socket)

    def kill(self) -> None:
        self.api.call("DELETE", self.route)
        self.api.close()
