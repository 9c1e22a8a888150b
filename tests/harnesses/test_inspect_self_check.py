"""Inspect's own checks of a sandbox, as a user who is not root."""

import asyncio

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from torpor.inspect import Options, TorporSandbox


@pytest.fixture(scope="module")
def sandbox_env(running):
    config = Options(user="user")
    environments = asyncio.run(TorporSandbox.sample_init("self-check", config, {}))
    yield environments["default"]
    asyncio.run(TorporSandbox.sample_cleanup("self-check", config, environments, False))
