"""Local directories as tar archives, in both directions."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

LocalPath = str | os.PathLike[str]
_PIECE = 256 << 10


def pieces(path: LocalPath, length: int | None = None) -> Iterator[bytes]:
    """Yield a file's contents. If it has not the `length` that it had, it has changed, which is an error."""
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(_PIECE), b"")
        if length not in (None, file.tell()):
            raise ValueError(f"{os.fspath(path)} changed while it was being copied")


def _surely_ignored(dockerignore: str) -> list[tuple[str, ...]]:
    """Return the parts of each plain pattern that no later line makes an exception to."""
    lines = itertools.takewhile(lambda line: "!" not in line, reversed(dockerignore.splitlines()))
    plain = (line for line in lines if not re.search(r"[#[\\]|\.\.", line))
    return [Path(line.strip().lstrip("/")).parts for line in plain]


def pack(top: LocalPath, dockerignore: str = "") -> Iterator[bytes]:
    """Yield an archive of a directory's contents, without sockets and devices. No link is followed.

    Most of what `dockerignore` lists is not read. The daemon leaves out the rest of that.
    """
    ignored = _surely_ignored(dockerignore)
    with tarfile.open(fileobj=io.BytesIO(), mode="w") as describer:
        waiting = sorted(Path(top).iterdir(), reverse=True)
        while waiting:
            path = waiting.pop()
            name = path.relative_to(top)
            if any(
                len(each) == len(name.parts) and all(map(fnmatchcase, name.parts, each)) for each in ignored
            ):
                continue
            member = describer.gettarinfo(path, str(name))
            if member is None or member.ischr() or member.isblk():
                continue
            member.mtime, member.uid, member.gid = int(member.mtime), 0, 0
            yield member.tobuf(tarfile.GNU_FORMAT)
            if member.isfile():
                yield from pieces(path, member.size)
                yield bytes(-member.size % tarfile.BLOCKSIZE)
            elif member.isdir():
                waiting += sorted(path.iterdir(), reverse=True)
    yield bytes(2 * tarfile.BLOCKSIZE)


class Spool:
    """Holds a guest's archive until all of it has come, and then unpacks it at `to`.

    The guest is not trusted. `tarfile`'s own filters are missing or unsound in some of the Pythons in use.
    """

    def __init__(self, to: LocalPath) -> None:
        self._to, self._file = Path(to), tempfile.SpooledTemporaryFile(8 << 20)  # noqa: SIM115
        self.write = self._file.write

    def unpack(self) -> list[str]:
        """Return the names of what was left out."""
        self._file.seek(0)
        with self._file, tarfile.open(fileobj=self._file, mode="r:") as archive:
            return [member.name for member in archive if not self._place(archive, member)]

    def _place(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> bool:
        name = Path(member.name)
        if name.is_absolute() or ".." in name.parts or member.issparse():
            return False
        if member.isdir():
            self._enter(name.parts)
            return True
        if not (member.isfile() or (member.issym() and _stays_inside(name, Path(member.linkname)))):
            return False
        # An archive of one file has that under the name ".".
        path = self._enter(name.parts[:-1]) / name.name if name.parts else self._to
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if member.issym():
            path.symlink_to(member.linkname)
            return True
        with open(path, "xb") as file, archive.extractfile(member) or io.BytesIO() as contents:
            shutil.copyfileobj(contents, file)
        path.chmod(member.mode & 0o755 | 0o600)
        with contextlib.suppress(OverflowError, ValueError):
            os.utime(path, (member.mtime, member.mtime))
        return True

    def _enter(self, names: tuple[str, ...]) -> Path:
        """Make a directory and those above it. A link in the way is replaced, and not followed."""
        path = self._to
        path.mkdir(parents=True, exist_ok=True)
        for name in names:
            path /= name
            if path.is_symlink():
                path.unlink()
            path.mkdir(exist_ok=True)
        return path


def _stays_inside(link: Path, target: Path) -> bool:
    """It may go up only at its start, through the real directories that it is in, and then only down."""
    rest = [*itertools.dropwhile("..".__eq__, target.parts)]
    return not target.is_absolute() and ".." not in rest and len(target.parts) - len(rest) < len(link.parts)
