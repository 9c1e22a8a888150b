"""Running the manual's own lines."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, heading, language):
    parts = re.split(r"^##+ (.*)\n", (ROOT / f"docs/{page}.md").read_text(), flags=re.M)
    return re.findall(
        rf"```{language}\n(.*?)```", dict(zip(parts[1::2], parts[2::2], strict=True))[heading], re.S
    )


def run(*command, **variables):
    done = subprocess.run(
        command, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def shell(heading, number=0, **variables):
    """Everything is installed already, so a line that installs is only checked."""
    lines = blocks("harnesses", heading, "sh")[number]
    for extra in re.findall(r"\./python\[(.*)\]", lines):
        assert f"\n{extra} = [" in (ROOT / "python/pyproject.toml").read_text()
    return run("bash", "-ec", f"pip() {{ :; }}\n{lines}", **variables)


def python(heading, environment="main", **variables):
    shell(heading)
    return run(interpreter(environment), "-c", blocks("harnesses", heading, "python")[0], **variables)


def interpreter(environment):
    return Path(sys.prefix).with_name(environment) / "bin/python"
