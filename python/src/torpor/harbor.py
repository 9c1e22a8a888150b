"""An environment for Harbor: `harbor run --env torpor.harbor:Environment`."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy

from ._harness import CUT, LABEL, Leased, Options, built
from .errors import ApiError


class HarborOptions(EnvironmentOptions, Options):
    """What `--ek` takes. Each overrides what the task says."""


class Environment(BaseEnvironment):
    options_model = HarborOptions
    _leased: Leased | None = None

    @staticmethod
    def type() -> str:
        return "torpor"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    def _allowed(self, policy: NetworkPolicy) -> list[str]:
        if isinstance(self.options, Options) and self.options.allow is not None:
            return self.options.allow
        return ["*"] if policy.network_mode == NetworkMode.PUBLIC else policy.allowed_hosts

    def _options(self, force_build: bool) -> Options:
        task, memory, disk = self.task_env_config, self._effective_memory_mb, self._effective_storage_mb
        asked: dict[str, Any] = {
            "cpu": self._effective_cpus,
            "memory": memory and f"{memory}M",
            "disk": disk and f"{disk}M",
            "cwd": task.workdir,
            "env": self._startup_env(),
            "allow": self._allowed(self.network_policy),
            "mounts": [
                {
                    "volume" if each["type"] == "volume" else "host_path": each["source"],
                    "path": each["target"],
                    "read_only": bool(each.get("read_only")),
                }
                for each in self._host_mounts
            ],
        }
        if should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=task.docker_image, force_build=force_build
        ):
            asked["image"] = task.docker_image
        else:
            asked["dockerfile"] = str(self.environment_dir / "Dockerfile")
        given = (
            self.options.model_dump(include=set(Options.model_fields), exclude_unset=True)
            if self.options
            else {}
        )
        if "dockerfile" in given:
            asked.pop("image", None)
        return Options(**asked | given)

    async def start(self, force_build: bool) -> None:
        # An error here fails one trial. In `_validate_definition` it would end the whole job.
        if (compose := self.environment_dir / "docker-compose.yaml").exists():
            raise ValueError(f"torpor runs a task of one container, and does not support {compose}")
        try:
            options = await built(self._options(force_build), afresh=force_build)
        except ApiError as error:
            raise SandboxBuildFailedError(str(error)) from error
        self._leased = await Leased.create(options, {LABEL: "harbor", "harbor.session": self.session_id})
        # This lets everyone write to them, which is not for us to do to a volume or a host's directory.
        mounted = {each["path"] for each in options.mounts}
        await self.ensure_dirs(
            [path for path in self._mount_targets(writable_only=True) if path not in mounted]
        )
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._leased:
            await asyncio.to_thread(self._leased.end if delete else self._leased.keep)

    @property
    def _started(self) -> Leased:
        if not self._leased:
            raise RuntimeError("the environment has not been started")
        return self._leased

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await (await self._started.awake()).set_gateway(allow=self._allowed(network_policy))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        result = await self._started.run(
            command,
            cwd=cwd,
            env=self._merge_env(env),
            timeout=timeout_sec,
            user=None if user is None else str(user),
        )
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        stderr = result.stderr + (CUT if result.truncated else "")
        return ExecResult(stdout=result.stdout, stderr=stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await (await self._started.awake()).copy_in(source_path, target_path, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        for name in await (await self._started.awake()).copy_out(source_path, target_path):
            self.logger.warning("%r in %r was not downloaded, since it leads outside", name, source_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)
