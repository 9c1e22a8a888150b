"""Runs one Harbor job twice in the same memory budget. `scripts/test-harnesses --bench` starts this.

The first run is on torpor as it ships. In the second, each sandbox is pinned awake, and Harbor runs only as
many trials at once as the budget has whole RAM for.
"""

import json
import os
import tempfile
import time
from datetime import datetime
from pathlib import Path

import guests
import manual
from jobs import rewards, task
from scripted import Model
from served import Daemon

BUDGET_MIB, RAM_MIB, TRIALS, THINK_S = 4096, 2048, 24, 15


def most_at_once():
    """A trial is in flight while its agent is running."""
    results = [json.loads(path.read_text()) for path in Path("jobs").glob("*/*/result.json")]
    spans = [
        [datetime.fromisoformat(result["agent_execution"][edge]) for edge in ("started_at", "finished_at")]
        for result in results
    ]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def job(name, trials, *arguments):
    os.chdir(tempfile.mkdtemp(dir=os.environ["HOME"]))
    # The tasks have one image, so that its template is built before anything is timed.
    environment = f'cpus = 1\nmemory_mb = {RAM_MIB}\ndocker_image = "default"'
    for number in range(trials):
        task(f"task-{number}", "", "grep 42 /tmp/answer", None, environment, files={"given": ""})
    began = time.monotonic()
    command = "harbor run --path tasks --agent example_agent:Agent --model openai/scripted"
    manual.run(*f"{command} --env torpor.harbor:Environment --ek models=gpt".split(), *arguments)
    wall = time.monotonic() - began
    assert list(rewards().values()) == [1] * trials, rewards()
    print(f"{name}: {trials} trials in {wall:.0f} s, at most {most_at_once()} in flight", flush=True)
    return wall, most_at_once()


with tempfile.TemporaryDirectory(prefix="torpor-bench") as name, Model(lambda: time.sleep(THINK_S)) as model:
    directory = Path(name)
    os.environ |= {
        "HOME": name,
        "TORPOR_SOCKET": str(directory / "socket"),
        "OPENAI_API_KEY": "unused",
        "OPENAI_BASE_URL": "http://gpt.torpor.internal/v1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "PYTHONPATH": str(Path(__file__).parent),
    }
    daemon = Daemon(directory, guests.vmm_of("qemu"), f'[admission]\nmemory_budget = "{BUDGET_MIB}M"')
    daemon.start()
    try:
        guests.need_template(daemon.cli)
        (directory / "key").write_text("key")
        daemon.cli("model", "add", "gpt", "--url", model.url, "--key-file", directory / "key")
        job("building the template", 1)
        shipped = job("as it ships", TRIALS, f"--n-concurrent={TRIALS}")
        pinned = job("pinned", TRIALS, f"--n-concurrent={BUDGET_MIB // RAM_MIB}", "--ek", "pinned=true")
        print(f"{shipped[1] / pinned[1]:.1f} times the trials, in {shipped[0] / pinned[0]:.2f} of the time")
    finally:
        daemon.cli("kill", "--all")
        daemon.stop()
