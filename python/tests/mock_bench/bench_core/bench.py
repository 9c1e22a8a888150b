"""A mock of the bench's Python API, which runs one lifecycle step in each sandbox."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import env_provider
import yaml


def load_config(path, *, workflow_type_override=None, scenario=None):
    raw = yaml.safe_load(Path(path).read_text(encoding="utf-8"))
    config = SimpleNamespace(
        output_dir="results", filename_prefix="run", create_only=False, cleanup_only=False
    )
    config.total_count, config.monitor = raw["sandbox"]["total_count"], SimpleNamespace(enabled="auto")
    config.create_batch_size = config.create_batch_interval = None
    config.workflow_type, config.workflow_config = "coding", SimpleNamespace()
    config.chosen = [workflow_type_override, scenario]
    if "replay" in raw:
        config.workflow_type = "replay"
        config.workflow_config = SimpleNamespace(
            replay_trajectory_dir=raw["replay"]["trajectory_dir"], replay_trajectory_glob="*.replay.json"
        )
    return config, raw


def run_benchmark(config, provider):
    assert isinstance(provider, env_provider.EnvironmentProvider)
    provider.prepare_env()
    if config.cleanup_only:
        return {"report": provider.cleanup_existing()}
    fleet = provider.create_all(templates=None).values()
    ready = [each for each in fleet if each.creation_metrics.status is env_provider.SandboxStatus.READY]
    if not ready or config.create_only:
        return {"report": ""} if ready else {}
    if provider.vmm_type and config.monitor.enabled != "false":
        subprocess.run(["vm-monitor", "--vmm", provider.vmm_type, "--log-dir", config.output_dir], check=True)
    for each in ready:
        provider.pause(each)
        provider.resume(each)
        provider.pause(each)
    report = {"monitor": config.monitor.enabled, "sizes": [provider.snapshot_sizes(each) for each in ready]}
    report["chosen"] = config.chosen
    if config.workflow_type == "replay":
        paths = sorted(Path(config.workflow_config.replay_trajectory_dir).iterdir())
        report["trajectories"] = [json.loads(path.read_text(encoding="utf-8")) for path in paths]
    Path(config.output_dir, "report.json").write_text(json.dumps(report))
    provider.cleanup_all()
    return {"report": report}
