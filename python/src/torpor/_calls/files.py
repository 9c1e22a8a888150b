"""A guest's files."""

from __future__ import annotations

import os
from stat import S_IFIFO

from .. import _replies as replies
from .. import _trees as trees
from .._exchange import Call, Contents, Request, Stream, parse
from .._methods import call, stream
from .._trees import LocalPath
from ..models import (
    File,
)
from .requests import (
    Ref,
    done,
    many,
    one,
    route_of,
)


class FileCalls:
    @call
    def read_file(self, id: Ref, path: str, *, user: str | None = None) -> Call[bytes]:
        """Return the contents of a file in the sandbox."""
        return Call([Request("GET", route_of(id, "files", path=path, user=user))], bytes)

    @stream
    def read_stream(self, id: Ref, path: str, *, user: str | None = None) -> Stream[bytes]:
        """Yield the contents of a file in the sandbox in pieces, so that it need not fit in memory."""
        return Stream(Request("GET", route_of(id, "files", path=path, user=user)), lambda piece: [piece])

    @call
    def write_file(
        self,
        id: Ref,
        path: str,
        contents: Contents | str,
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> Call[File]:
        """Write a file in the sandbox, creating it and its parent directories if necessary.

        An existing file keeps its old contents until all of the new ones have arrived.
        """
        route = route_of(id, "files", path=path, user=user, mode=None if mode is None else f"{mode:o}")
        return Call(
            [Request("PUT", route, contents.encode() if isinstance(contents, str) else contents)],
            lambda text: replies.one(File)(parse(text)),
        )

    @call
    def copy_in(self, id: Ref, local: LocalPath, path: str, *, user: str | None = None) -> Call[File]:
        """Copy a local file to `path` in the sandbox, or a local directory's contents into `path`."""
        if os.path.isdir(local):
            request = Request("PUT", route_of(id, "files", "tar", path=path, user=user), trees.pack(local))
        else:
            route = route_of(id, "files", path=path, user=user, mode=f"{os.stat(local).st_mode & 0o777:o}")
            request = Request("PUT", route, trees.pieces(local))
        return Call([request], lambda text: replies.one(File)(parse(text)))

    @call
    def copy_out(self, id: Ref, path: str, local: LocalPath, *, user: str | None = None) -> Call[list[str]]:
        """Copy a file in the sandbox to `local`, or a directory's contents into the directory `local`.

        Returns the names of the symbolic links that were left out because they could lead out of `local`.
        """
        spool = trees.Spool(local)
        request = Request("GET", route_of(id, "files", "tar", path=path, user=user))
        return Call([request], lambda _: spool.unpack(), sink=spool.write)

    @call
    def stat(self, id: Ref, path: str, *, user: str | None = None) -> Call[File]:
        """Return a file's type, size, owner and mode. A symbolic link is not followed."""
        return one(File, "GET", route_of(id, "files", "stat", path=path, user=user))

    @call
    def list_dir(self, id: Ref, path: str, *, user: str | None = None) -> Call[list[File]]:
        """List a directory's entries, in no particular order."""
        return many(File, "GET", route_of(id, "files", "list", path=path, user=user))

    @call
    def make_dir(self, id: Ref, path: str, *, user: str | None = None) -> Call[File]:
        """Create a directory and any missing parents. It is not an error if the directory exists."""
        return one(File, "POST", route_of(id, "files", "mkdir", path=path, user=user))

    @call
    def symlink(self, id: Ref, path: str, target: str, *, user: str | None = None) -> Call[File]:
        """Create a symbolic link at `path` that points to `target`."""
        return one(File, "POST", route_of(id, "files", "symlink", path=path, to=target, user=user))

    @call
    def link(self, id: Ref, path: str, original: str, *, user: str | None = None) -> Call[File]:
        """Create a hard link at `path` to the file `original`, replacing any file at `path`."""
        return one(File, "POST", route_of(id, "files", "link", path=path, to=original, user=user))

    @call
    def mknod(
        self, id: Ref, path: str, mode: int = S_IFIFO | 0o644, device: int = 0, *, user: str | None = None
    ) -> Call[File]:
        """Create a FIFO or a device file. `mode` and `device` mean what they do in `os.mknod`."""
        route = route_of(id, "files", "mknod", path=path, mode=f"{mode:o}", device=device, user=user)
        return one(File, "POST", route)

    @call
    def set_attributes(
        self,
        id: Ref,
        path: str,
        *,
        mode: int | None = None,
        modified_ns: int | None = None,
        capabilities: bytes | None = None,
        user: str | None = None,
    ) -> Call[File]:
        """Change a file's mode, modification time or capabilities. A symbolic link is not followed.

        Omitted attributes are not changed. `modified_ns` is in nanoseconds since 1970, and `capabilities` is
        the raw value of the extended attribute `security.capability`.
        """
        seconds, nanos = (None, None) if modified_ns is None else divmod(modified_ns, 10**9)
        route = route_of(
            id,
            "files",
            "attributes",
            path=path,
            user=user,
            modified=seconds,
            modified_nanos=nanos,
            mode=None if mode is None else f"{mode:o}",
            capabilities=None if capabilities is None else capabilities.hex(),
        )
        return one(File, "POST", route)

    @call
    def rename(self, id: Ref, path: str, to: str, *, user: str | None = None) -> Call[File]:
        """Move the file or directory at `path` to the path `to`."""
        return one(File, "POST", route_of(id, "files", "rename", path=path, to=to, user=user))

    @call
    def remove_file(self, id: Ref, path: str, *, user: str | None = None) -> Call[None]:
        """Remove a file, or a directory with all of its contents. A missing path is not an error."""
        return done("DELETE", route_of(id, "files", path=path, user=user))
