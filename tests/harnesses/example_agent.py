"""An installed agent for Harbor. Harbor's own need the internet to install themselves."""

import shlex
from pathlib import Path

from harbor.agents.installed.base import BaseInstalledAgent


class Agent(BaseInstalledAgent):
    @staticmethod
    def name():
        return "example"

    async def install(self, environment):
        await environment.upload_file(
            Path(__file__).parents[2] / "scripts/example/agent.py", "/installed-agent/agent"
        )

    async def run(self, instruction, environment, context):
        env = {
            name: value for name in ["OPENAI_API_KEY", "OPENAI_BASE_URL"] if (value := self._get_env(name))
        }
        command = (
            f"env >/logs/agent/env; /installed-agent/agent {shlex.quote(instruction)} >/logs/agent/output"
        )
        await self.exec_as_agent(environment, command, env=env)
