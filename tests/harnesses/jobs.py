"""Writing Harbor's tasks, and reading its results, in the current directory."""

import json
from pathlib import Path

SMALL = "cpus = 1\nmemory_mb = 256\nstorage_mb = 1024\n"


def task(name, solution, check, dockerfile="", environment=SMALL, more="", files=None):
    """`check` is a shell condition. With no `dockerfile`, the environment must name an image."""
    files = {
        "task.toml": f'version = "1.0"\n{more}\n[environment]\n{environment}',
        "instruction.md": "Write the answer to /tmp/answer",
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": f"#!/bin/bash\nset -x\n{check}\necho $((! $?)) >/logs/verifier/reward.txt\n",
        **({} if dockerfile is None else {"environment/Dockerfile": f"FROM default\n{dockerfile}\n"}),
        **{f"environment/{name}": text for name, text in (files or {}).items()},
    }
    for path, text in files.items():
        path = Path("tasks", name, path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def trials():
    """Each trial's directory and its reward, or else its error, by its task's name."""
    found = {}
    for path in Path("jobs").glob("*/*/result.json"):
        result = json.loads(path.read_text())
        error = result["exception_info"] and result["exception_info"]["exception_message"]
        found[result["task_name"]] = path.parent, error or result["verifier_result"]["rewards"]["reward"]
    return found


def rewards():
    return {name: reward for name, (_, reward) in trials().items()}
