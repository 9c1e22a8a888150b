"""Evals under Inspect's own command."""

import signal
import subprocess
from pathlib import Path

import manual
import pytest
from inspect_ai.log import read_eval_log

pytestmark = pytest.mark.long
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from torpor.inspect import Options

def spec(**options):
    return SandboxEnvironmentSpec("torpor", Options(**options))

@solver
def runs(command):
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "-c", command])).stdout
        return state
    return solve

@task
def example():
    sample = Sample("Say which kernel this is", target=%r, files={"given": "by the sample"})
    return Task([sample], scorer=includes(), %s)
"""
EVAL = ["inspect", "eval", "task.py", "--model", "mockllm/model", "--display", "plain"]


def write_task(target, settings):
    Path("task.py").write_text(TASK % (target, settings))


def result():
    (path,) = Path("logs").iterdir()
    log = read_eval_log(path)
    path.unlink()
    assert log.status == "success", log.error
    return log.results.scores[0].metrics["accuracy"].value, log.samples[0].output.completion


def test_the_manuals_eval_sleeps_while_its_model_thinks(model):
    write_task("kernel-Linux", "solver=[use_tools(bash()), generate()]")
    manual.shell("Inspect", MODEL="openai-api/openai/scripted")
    assert result()[0] == 1


def test_a_sandbox_comes_from_a_dockerfile_a_compose_file_or_an_image(daemon):
    Path("Dockerfile").write_text("FROM default\nWORKDIR /task\nCOPY . .\n")
    Path(".dockerignore").write_text("*\n!kept\n")
    Path("kept").touch()
    service = "{build: ., mem_limit: 256m, environment: [NAME=compose], command: 'touch started'}"
    for settings, files, output in [
        (
            "sandbox=spec(dockerfile='Dockerfile', memory='256m')",
            {},
            "/task given kept",
        ),
        (
            "sandbox='torpor'",
            {"compose.yaml": f"services: {{default: {service}}}"},
            "compose /task given kept started",
        ),
        (
            "sandbox=spec(image='default:latest', memory='256M', cwd='/new')",
            {},
            "/new given",
        ),
        ("sandbox=('torpor', 'default')", {}, "/root given"),
    ]:
        for name, text in files.items():
            Path(name).write_text(text)
        write_task(output, f"solver=runs('echo $NAME $PWD $(ls)'), {settings}")
        manual.run(*EVAL)
        assert result() == (1, output + "\n")

    write_task("", "solver=runs('true'), sandbox='torpor'")
    for services, words in [
        ("a: {image: x}, b: {image: y}", "has a, b"),
        ("a: {image: x, ports: [80]}", "support ports"),
    ]:
        Path("compose.yaml").write_text(f"services: {{{services}}}")
        refused = subprocess.run(EVAL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert words in " ".join(refused.stdout.split())


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl_c", "crash"])
def test_an_eval_that_is_cut_short_leaves_nothing(daemon, how):
    write_task(
        "",
        "solver=runs('touch /begun; sleep 1000'), sandbox=spec(lease_s=15)",
    )
    # A shell ignores SIGINT in its background jobs, and these tests may be one.
    with subprocess.Popen(["env", "--default-signal", *EVAL], stdin=subprocess.DEVNULL) as harness:
        (id,) = daemon.until(daemon.sandboxes)
        daemon.cli("exec", id, "until test -e /begun; do sleep 0.1; done")
        first = daemon.sandboxes()[id]["kill_at"]
        daemon.until(lambda: daemon.sandboxes()[id]["kill_at"] > first)
        harness.send_signal(how)
    assert list(daemon.sandboxes()) == ([] if how == signal.SIGINT else [id])
    daemon.until(lambda: not daemon.sandboxes())


def test_sandboxes_can_be_kept_and_then_cleaned_up(daemon):
    write_task("", "solver=runs('true'), sandbox='torpor'")
    manual.run(*EVAL, "--no-sandbox-cleanup")
    assert [view["kill_at"] for view in daemon.sandboxes().values()] == [None]
    manual.run("inspect", "sandbox", "cleanup", "torpor")
