"""An environment for mini-swe-agent: `mini --environment-class torpor.minisweagent.Environment`."""

from __future__ import annotations

from typing import Any

from minisweagent.exceptions import Submitted

from ._harness import LABEL, Leased, Options, blocking
from .errors import BadRequestError

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class Config(Options):
    #: For each command, in seconds.
    timeout: float = 30


class Environment:
    """Its keywords are the keys of `environment` in the agent's configuration."""

    def __init__(self, **options: Any) -> None:
        # The bundled configurations name the login shell that torpor runs in any case.
        if options.pop("interpreter", ["bash"])[0] != "bash":
            raise ValueError("torpor runs each command in a login shell, and takes no other `interpreter`")
        self.config = Config(**options)
        self.leased = blocking(Leased.create(self.config, {LABEL: "mini-swe-agent"}))
        facts = blocking(
            self.leased.run("uname -s; uname -n; uname -r; uname -v; uname -m")
        ).stdout.splitlines()
        self._uname = dict(zip(["system", "node", "release", "version", "machine"], facts[-5:], strict=True))

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        timeout = timeout or self.config.timeout
        try:
            output, result = blocking(
                self.leased.run_as_one_stream(action.get("command", ""), timeout=timeout, cwd=cwd)
            )
        except BadRequestError as error:
            # The model is told if its command cannot start, as when it has removed its own directory.
            return {"output": "", "returncode": -1, "exception_info": str(error)}
        first, _, rest = output.lstrip().partition("\n")
        if first.strip() == _SUBMIT and result.exit_code == 0 and not result.truncated:
            raise Submitted(
                {"role": "exit", "content": rest, "extra": {"exit_status": "Submitted", "submission": rest}}
            )
        return {"output": output, "returncode": result.exit_code, "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return self.config.model_dump() | self._uname | more

    def serialize(self) -> dict[str, Any]:
        config = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": f"{__name__}.Environment",
        }
        return {"info": {"config": config}}

    def cleanup(self) -> None:
        self.leased.end()
