"""What each of the bench's workflows needs of a sandbox before it counts as ready."""

from __future__ import annotations

import time
from dataclasses import dataclass
from threading import Event

from ..client import Client
from ..errors import Error
from ._retry import is_transient

#: A service is often up within moments, so the waits start short and grow to the bench's own.
FIRST_WAIT, LONGEST_WAIT = 0.05, 5.0


@dataclass(frozen=True)
class Probe:
    command: str
    timeout: float = 10.0
    #: Whether a non-zero exit says that the image is wrong, rather than not ready yet.
    is_verdict: bool = False


_ANSWERS = Probe('test -n "$(uname -a)"')
PROBES = {
    "coding": _ANSWERS,
    "replay": _ANSWERS,
    "document": Probe("document-bench-validate >/dev/null", timeout=60.0, is_verdict=True),
    "browser": Probe(
        "sockets=$(ss -tln 2>/dev/null || netstat -tln); for port in 18789 11436; do "
        'echo "$sockets" | grep -q ":$port " || { echo "nothing listens on port $port" >&2; exit 1; }; done'
    ),
}


def await_ready(client: Client, id: str, workflow: str, timeout: float, stop: Event) -> str | None:
    """Give None once the sandbox is ready, or else why it is not."""
    probe = PROBES.get(workflow, _ANSWERS)
    deadline, wait = time.monotonic() + timeout, FIRST_WAIT
    while True:
        try:
            result = client.exec(id, probe.command, timeout=probe.timeout, user="root")
        except Error as error:
            why, final = str(error), not is_transient(error)
        else:
            if result.exit_code == 0:
                return None
            why = f"the {workflow} check exited with {result.exit_code}: {result.stderr.strip()[-200:]!r}"
            final = probe.is_verdict and not result.timed_out
        left = deadline - time.monotonic()
        if final or left <= 0 or stop.wait(min(wait, left)):
            return why
        wait = min(wait * 2, LONGEST_WAIT)
