"""A mock of what Agentix gives a provider. No release of Agentix has this module yet."""

from types import SimpleNamespace

Sandbox = SandboxConfig = SandboxInfo = SimpleNamespace
SandboxId = str


class SandboxProvider:
    pass
