"""The other harnesses, on the manual's lines and a scripted model."""

import json
import os
from importlib.metadata import version
from pathlib import Path

import manual
import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from torpor.deepagents import Sandbox
from torpor.minisweagent import Environment

pytestmark = pytest.mark.long


def test_mini_swe_agent(model):
    manual.shell(
        "mini-swe-agent", MODEL="openai/scripted", MSWEA_CONFIGURED="1", MSWEA_COST_TRACKING="ignore_errors"
    )
    (saved,) = Path(os.environ["HOME"]).glob("**/last_mini_run.traj.json")
    info = json.loads(saved.read_text())["info"]
    assert (info["exit_status"], info["submission"][:13]) == ("Submitted", "kernel-Linux-")


def test_mini_swe_agent_is_told_what_went_wrong_and_gets_an_edited_dockerfile(daemon):
    Path("Dockerfile").write_text("FROM default\nCOPY given /\n")
    for text in ["first", "second"]:
        Path("given").write_text(text)
        environment = Environment(dockerfile="Dockerfile", memory="256M", cwd="/new")
        assert environment.execute({"command": "pwd; cat /given"})["output"] == f"/new\n{text}"
    long = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; head -c 9M /dev/zero; rmdir /new"
    assert environment.execute({"command": long})["output"].endswith("cut at 8 MiB.")
    assert "/new" in environment.execute({"command": "true"})["exception_info"]
    environment.cleanup()


def test_deepagents(model):
    assert "kernel-Linux-" in manual.python("deepagents", MODEL="openai:scripted")


class TestLangChainsSuite(SandboxIntegrationTests):
    #: These expect what the base class of every backend did before deepagents 0.7: relative paths and
    #: directories from `glob`, and a `write` that replaces no file.
    OUTDATED = frozenset(
        [
            "glob",
            "glob_basic_pattern",
            "glob_with_directories",
            "glob_hidden_files_explicitly",
            "glob_with_character_class",
            "glob_with_question_mark",
            "write_existing_file_fails",
        ]
    )

    @pytest.fixture(autouse=True)
    def expect_outdated(self, request):
        if (
            request.node.originalname.removeprefix("test_") in self.OUTDATED
            and version("deepagents") >= "0.7"
        ):
            request.applymarker(pytest.mark.xfail(strict=True, raises=AssertionError))

    @pytest.fixture(scope="class")
    def sandbox(self, running):
        with Sandbox(user="user") as sandbox:
            yield sandbox


def test_the_openai_agents_sdk(model):
    output = manual.python("OpenAI Agents SDK", "openai", MODEL="scripted", OPENAI_AGENTS_DISABLE_TRACING="1")
    assert "kernel-Linux-" in output


def test_verifiers(daemon):
    assert manual.python("verifiers", "verifiers").strip() == "Linux"
