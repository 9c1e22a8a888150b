"""Models, secrets and outbound rules."""

from __future__ import annotations

from collections.abc import Sequence

from .._exchange import Call
from .._methods import call
from ..models import (
    Model,
    ModelCall,
    Sandbox,
    Secret,
)
from .requests import (
    Ref,
    done,
    many,
    one,
    path_of,
    route_of,
)


class GatewayCalls:
    @call
    def set_gateway(self, /, id: Ref, **changes: object) -> Call[Sandbox]:
        """Change what a sandbox may reach, without waking it.

        The keywords are `models`, `secrets`, `allow`, `deny`, `rules` and `keep_calls`. One that is omitted
        is not changed.
        """
        return one(Sandbox, "PUT", route_of(id, "gateway"), changes)

    @call
    def calls(self, id: Ref, *, bodies: bool = False) -> Call[list[ModelCall]]:
        """List a sandbox's calls to models. With `bodies`, kept calls have their requests and replies."""
        return many(ModelCall, "GET", route_of(id, "calls", bodies=bodies))

    @call
    def models(self) -> Call[list[Model]]:
        """List the models that sandboxes may be given."""
        return many(Model, "GET", "/v1/models")

    @call
    def add_model(self, name: str, url: str, *, api: str = "openai", key: str | None = None) -> Call[Model]:
        """Add a model, or replace the one of that name. `url` is the base URL that its SDK would take."""
        return one(Model, "PUT", path_of("models", name), {"url": url, "api": api, "key": key})

    @call
    def remove_model(self, name: str) -> Call[None]:
        """Remove a model. Calls to it are refused from now on."""
        return done("DELETE", path_of("models", name))

    @call
    def secrets(self) -> Call[list[Secret]]:
        """List the secrets that sandboxes may be given, without their values."""
        return many(Secret, "GET", "/v1/secrets")

    @call
    def add_secret(self, name: str, value: str, *, hosts: Sequence[str]) -> Call[Secret]:
        """Add a secret, or replace the one of that name. Only `hosts` are ever sent it."""
        return one(Secret, "PUT", path_of("secrets", name), {"value": value, "hosts": hosts})

    @call
    def remove_secret(self, name: str) -> Call[None]:
        """Remove a secret. Its placeholder is sent as it is from now on."""
        return done("DELETE", path_of("secrets", name))
