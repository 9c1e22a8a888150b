"""What a kernel tells the daemon.

A line of output is a run's id, a mark, and a piece of a JSON event. The mark is `+` if the event goes on,
`=` at its end, and `.` at the end of the run's last. The events are those that E2B's SDKs read.
"""

from __future__ import annotations

import json
import os
import queue
import threading
import time
from typing import Any

PIECE = 32 << 10
FORMATS = {
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}


class Events:
    def __init__(self) -> None:
        self.run = ""
        self.file = os.fdopen(os.dup(1), "w")
        self.outbox: queue.Queue[tuple[str, str, str]] = queue.Queue(64)
        threading.Thread(target=self.send, daemon=True).start()

    def send(self) -> None:
        """Has a thread of its own, so that no interrupt cuts a line."""
        while True:
            run, mark, text = self.outbox.get()
            for at in range(0, len(text), PIECE):
                more = at + PIECE < len(text)
                self.file.write(f"\n{run}{'+' if more else mark}{text[at : at + PIECE]}\n")
            self.file.flush()
            self.outbox.task_done()

    def emit(self, kind: str, mark: str = "=", **fields: object) -> None:
        self.outbox.put((self.run, mark, json.dumps({"type": kind, **fields}, default=repr)))

    def end(self) -> None:
        self.emit("end_of_execution", ".")

    def stream(self, name: str, text: str) -> None:
        self.emit(name, text=text, timestamp=time.time_ns())

    def error(self, name: str, value: str, traceback: str = "") -> None:
        self.emit("error", name=name, value=value, traceback=traceback)

    def result(self, by_media_type: dict[str, Any], is_main: bool) -> None:
        text = by_media_type.pop("text/plain", None)
        # E2B gives a string without its quotes.
        if text and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            text = text[1:-1]
        known = {name: by_media_type.pop(kind) for kind, name in FORMATS.items() if kind in by_media_type}
        self.emit("result", text=text, is_main_result=is_main, extra=by_media_type, **known)
