"""The other harnesses, on the manual's lines and a scripted model."""

import json
import os
from pathlib import Path

import manual
import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from torpor.deepagents import Sandbox

pytestmark = pytest.mark.long


def test_mini_swe_agent(model):
    manual.shell(
        "mini-swe-agent", MODEL="openai/scripted", MSWEA_CONFIGURED="1", MSWEA_COST_TRACKING="ignore_errors"
    )
    (saved,) = Path(os.environ["HOME"]).glob("**/last_mini_run.traj.json")
    info = json.loads(saved.read_text())["info"]
    assert (info["exit_status"], info["submission"][:13]) == ("Submitted", "kernel-Linux-")


def test_deepagents(model):
    assert "kernel-Linux-" in manual.python("deepagents", MODEL="openai:scripted")


class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, running):
        with Sandbox(user="user") as sandbox:
            yield sandbox


def test_the_openai_agents_sdk(model):
    output = manual.python("OpenAI Agents SDK", "openai", MODEL="scripted", OPENAI_AGENTS_DISABLE_TRACING="1")
    assert "kernel-Linux-" in output


def test_verifiers(daemon):
    assert manual.python("verifiers", "verifiers").strip() == "Linux"
