"""The `torpor:` block of the bench's YAML file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from .._calls import DEFAULT_TIMEOUT

#: Sent with each create as they are written. The daemon judges them.
PASSED_ON = ("network", "backend", "image", "gpus", "cpu", "memory")
LONGEST_WAIT = 366 * 24 * 3600


@dataclass(frozen=True)
class Settings:
    socket: str | None = None
    template: str | None = None
    sandbox_ids_file: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    request_timeout: float = DEFAULT_TIMEOUT
    ready_timeout: float = 300.0
    passed_on: dict[str, object] = field(default_factory=dict)

    @classmethod
    def read(cls, raw_config: Mapping[str, Any] | None) -> Settings:
        """Raise ValueError, naming the key, for anything that is not understood."""
        block = (raw_config or {}).get("torpor") or {}
        if not isinstance(block, Mapping):
            raise ValueError(f"`torpor` must be a block of keys and values, not {block!r}")
        own = [each.name for each in fields(cls) if each.name != "passed_on"]
        for key in block:
            if key not in (*own, *PASSED_ON):
                raise ValueError(f"torpor.{key} is not a setting; there are {', '.join((*own, *PASSED_ON))}")
        given = {key: value for key, value in block.items() if value is not None}
        return cls(
            **{key: _check(key, given[key]) for key in own if key in given},
            passed_on={key: given[key] for key in PASSED_ON if key in given},
        )


def _check(key: str, value: object) -> Any:
    if key.endswith("_timeout"):
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= LONGEST_WAIT:
            raise ValueError(f"torpor.{key} must be seconds, above 0 and up to a year, not {value!r}")
        return value
    if key in ("metadata", "env"):
        if not isinstance(value, Mapping):
            raise ValueError(f"torpor.{key} must be a block of names and values, not {value!r}")
        return texts(f"torpor.{key}", value)
    return _text(f"torpor.{key}", value)


def texts(what: str, pairs: Mapping[Any, object]) -> dict[str, str]:
    """YAML makes a number of `THREADS: 4`, and the daemon takes only text."""
    return {_text(what, name): _text(f"{what}.{name}", value) for name, value in pairs.items()}


def _text(what: str, value: object) -> str:
    # What was typed cannot be told from a boolean or a float: `on` is True, and `3.10` is 3.1.
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"{what} must be text, not {value!r}; put it in quotes")
    return str(value)
