"""torpor as a sandbox provider for the agent bench."""

from .cube import CubeSizesMixin
from .provider import TorporProvider, build_provider

__all__ = ["CubeSizesMixin", "TorporProvider", "build_provider"]
