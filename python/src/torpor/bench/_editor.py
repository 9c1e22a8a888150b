"""`str_replace_editor`, the tool with which recorded agents view and edit files.

This runs in guests, by `python3 -c`, so it keeps to what Python 3.6 has.
"""

import argparse
import hashlib
import os
import sys
from pathlib import Path

#: The lines that are shown on each side of an edit.
CONTEXT = 4
LONGEST_OUTPUT = 16000


def read(path: Path) -> str:
    return os.fsdecode(path.read_bytes())


def show(text: str, first: int = 1, last: int = sys.maxsize) -> str:
    lines = enumerate(text.split("\n"), 1)
    return "\n".join(f"{number:6}\t{line}" for number, line in lines if first <= number <= last)


def history(path: Path) -> Path:
    """A directory of the file's earlier contents, numbered from 0."""
    kept = Path.home() / ".cache/str_replace_editor" / hashlib.sha256(bytes(path.resolve())).hexdigest()
    kept.mkdir(parents=True, exist_ok=True)
    return kept


def change(path: Path, text: str, line: int, added: str) -> str:
    kept = history(path)
    (kept / str(len(os.listdir(kept)))).write_bytes(path.read_bytes())
    path.write_bytes(os.fsencode(text))
    return f"Edited {path}:\n" + show(text, line - CONTEXT, line + added.count("\n") + CONTEXT)


def view(path: Path, given: argparse.Namespace) -> str:
    if path.is_dir():
        entries = sorted(found.relative_to(path) for depth in ("*", "*/*") for found in path.glob(depth))
        return "\n".join(str(path / entry) for entry in entries if "/." not in f"/{entry}")
    text, (first, last) = read(path), given.view_range
    count = text.count("\n") + 1
    if not 1 <= first <= (count if last == -1 else last) <= count:
        sys.exit(f"--view_range must lie within lines 1 to {count}")
    return show(text, first, count if last == -1 else last)


def create(path: Path, given: argparse.Namespace) -> str:
    if given.file_text is None:
        sys.exit("create needs --file_text")
    with path.open("xb") as file:
        file.write(os.fsencode(given.file_text))
    return f"Created {path}"


def str_replace(path: Path, given: argparse.Namespace) -> str:
    text, old, new = read(path), given.old_str, given.new_str or ""
    if not old:
        sys.exit("str_replace needs --old_str")
    # Agents are shown neither tabs nor carriage returns, so they do not quote them.
    if old not in text:
        text, old = text.replace("\r\n", "\n").expandtabs(), old.expandtabs()
    if text.count(old) != 1:
        sys.exit(
            f"nothing was replaced: --old_str is in {path} {text.count(old)} times, and must be there once"
        )
    return change(path, text.replace(old, new), text.partition(old)[0].count("\n") + 1, new)


def insert(path: Path, given: argparse.Namespace) -> str:
    lines, after = read(path).split("\n"), given.insert_line
    if given.new_str is None or after is None or not 0 <= after <= len(lines):
        sys.exit(f"insert needs --new_str, and --insert_line from 0 to {len(lines)}")
    lines.insert(after, given.new_str)
    return change(path, "\n".join(lines), after + 1, given.new_str)


def undo_edit(path: Path, _: argparse.Namespace) -> str:
    kept = history(path)
    last = kept / str(len(os.listdir(kept)) - 1)
    if not last.exists():
        sys.exit(f"{path} has no edit to undo")
    path.write_bytes(last.read_bytes())
    last.unlink()
    return f"Undid the last edit of {path}"


def main() -> None:
    commands = {command.__name__: command for command in (view, create, str_replace, insert, undo_edit)}
    parser = argparse.ArgumentParser(prog="str_replace_editor")
    parser.add_argument("command", choices=list(commands))
    parser.add_argument("path", type=Path)
    parser.add_argument("--view_range", type=int, nargs=2, default=[1, -1])
    parser.add_argument("--insert_line", type=int)
    texts = ["--file_text", "--old_str", "--new_str"]
    for flag in texts:
        parser.add_argument(flag)
    # Joined to its flag, a text that starts with a dash is not taken for another.
    words = iter(sys.argv[1:])
    given = parser.parse_args([word + "=" + next(words, "") if word in texts else word for word in words])
    try:
        said = commands[given.command](given.path, given)
    except OSError as error:
        sys.exit(str(error))
    clipped = "\n(clipped)" if len(said) > LONGEST_OUTPUT else ""
    sys.stdout.buffer.write(os.fsencode(said[:LONGEST_OUTPUT] + clipped + "\n"))


if __name__ == "__main__":
    main()
