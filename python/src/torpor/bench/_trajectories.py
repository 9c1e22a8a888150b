"""Checks the trajectory files up front. The bench reads them late, and skips those that it cannot parse."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any


def vet(config: Any, scratch: Path) -> None:
    """Raise ValueError, naming every broken file. If any has a BOM, give the bench copies in `scratch`."""
    replay = config.workflow_config
    if config.workflow_type != "replay" or not replay.replay_trajectory_dir:
        return
    dir, pattern = Path(replay.replay_trajectory_dir), replay.replay_trajectory_glob
    paths = sorted(path for path in dir.glob(pattern) if path.suffix in (".json", ".traj") and path.is_file())
    if not paths:
        raise ValueError(f"{dir} has no trajectory files that match {pattern}")
    broken, has_bom = [], False
    for path in paths:
        contents = path.read_bytes()
        has_bom |= contents.startswith(codecs.BOM_UTF8)
        try:
            _check(json.loads(contents.decode("utf-8-sig")))
        except (ValueError, RecursionError) as cause:
            broken.append(f"cannot use {path}: {cause}")
    if broken:
        raise ValueError("\n".join(broken))
    if has_bom:
        for path in paths:
            copy = scratch / path.relative_to(dir)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        replay.replay_trajectory_dir = str(scratch)


def _check(recording: Any) -> None:
    """Refuse only what the bench would trip over."""
    steps = (recording.get("trajectory") or []) if isinstance(recording, dict) else None
    if not isinstance(steps, list):
        raise ValueError("expected a JSON object with a `trajectory` list")
    for index, step in enumerate(steps):
        try:
            if (step.get("action") or "").split()[:1] in (["submit"], ["finish"], ["done"]):
                return
            float(step.get("delay_time") or 0)
        except (AttributeError, TypeError, ValueError) as cause:
            why = "needs text for `action` and a number of seconds for `delay_time`"
            raise ValueError(f"trajectory[{index}] {why}") from cause
