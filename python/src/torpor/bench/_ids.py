"""The ids file: a sandbox's id on each line, which a tab and a template may follow."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

LONGEST_FILE = 16 << 20


def read(path: str) -> dict[str, str | None]:
    """Give each id's template, in the file's order. Raise ValueError, naming the line, if one is no id."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(LONGEST_FILE + 1)
    except UnicodeDecodeError as cause:
        raise ValueError(f"cannot use {path}: save it as UTF-8") from cause
    if len(text) > LONGEST_FILE:
        raise ValueError(f"cannot use {path}: it is larger than the limit of 16 MiB")
    templates: dict[str, str | None] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if found := re.fullmatch(r"([0-9a-fA-F]{16})(?:\s+(\S+))?", line):
            templates.setdefault(found[1].lower(), found[2])
        elif line and not line.startswith("#"):
            why = f"{line[:80]!r} is not a sandbox's id, which is 16 hexadecimal digits"
            raise ValueError(f"cannot use {path}: line {number}: {why}")
    return templates


def write(path: str, ids: Iterable[str]) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{id}\n" for id in ids), encoding="utf-8")
