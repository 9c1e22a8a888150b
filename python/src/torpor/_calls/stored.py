"""What outlives sandboxes: templates, archives and volumes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .. import _replies as replies
from .. import _trees as trees
from .._exchange import Call, Contents, Request, Stream, parse
from .._methods import call, stream
from ..models import (
    Template,
    Volume,
)
from .requests import (
    Ref,
    done,
    ignore,
    json_call,
    many,
    one,
    path_of,
    route_of,
    with_head,
)


class StoredCalls:
    @call
    def templates(self) -> Call[list[Template]]:
        """List the templates and snapshots, sorted by name."""
        return many(Template, "GET", "/v1/templates")

    @call
    def template(self, name: str) -> Call[Template]:
        """Return the template or snapshot that has this name or id."""
        return one(Template, "GET", path_of("templates", name))

    @call
    def template_sizes(self, name: str) -> Call[dict[str, Any]]:
        """Return the sizes of a template's or a snapshot's files."""
        return json_call(dict, "GET", path_of("templates", name, "snapshot-sizes"))

    @call
    def build_template(
        self, /, name: str, kernel: str | os.PathLike[str], **options: object
    ) -> Call[Template]:
        """Build a template: boot `kernel`, run any set-up commands, and save the VM.

        `options` are the other fields of the API's request, such as `root` and `setup`. All paths must be
        absolute, and refer to the daemon's host.
        """
        return one(
            Template, "POST", "/v1/templates", {"name": name, "kernel": os.fspath(kernel), **options}, None
        )

    @call
    def build_dockerfile(
        self, /, name: str, dockerfile: str, files: Contents | os.PathLike[str] = b"", **options: object
    ) -> Call[Template]:
        """Build a template from a Dockerfile's text.

        `files` has what it copies, and is a tar archive or a directory's `Path`.
        `options` are the other fields of the API's request, such as `build_args` and `memory`.
        """
        if isinstance(files, os.PathLike):
            ignored = Path(files, ".dockerignore")
            options = {"ignore": ignored.read_text("utf-8") if ignored.exists() else None, **options}
            files = trees.pack(files, str(options["ignore"] or ""))
        body = with_head({"name": name, "dockerfile": dockerfile, **options}, files)
        return Call(
            [Request("POST", "/v1/builds", body, wait=None)],
            lambda text: replies.built([parse(line) for line in text.splitlines()]),
        )

    @call
    def prune_cache(self) -> Call[None]:
        """Remove the cached steps of builds, and the cached sizes of templates."""
        return Call([Request("DELETE", "/v1/builds/cache", wait=None)], ignore)

    @call
    def remove_template(self, name: str) -> Call[None]:
        """Remove a template or a snapshot. Sandboxes that were created from it are not affected."""
        return done("DELETE", path_of("templates", name))

    @stream
    def export(self, id: Ref, *, thin: bool = False) -> Stream[bytes]:
        """Yield an archive of a sandbox, in pieces, for `import_archive`.

        A `thin` archive omits the sandbox's template, which the importing host must already have.
        """
        return Stream(Request("GET", route_of(id, "export", thin=thin)), lambda piece: [piece])

    @stream
    def export_template(self, name: str, *, thin: bool = False) -> Stream[bytes]:
        """Yield an archive of a template or a snapshot, in pieces, for `import_archive`.

        A `thin` archive of a snapshot omits its template, which the importing host must already have.
        """
        return Stream(Request("GET", path_of("templates", name, "export", thin=thin)), lambda piece: [piece])

    @call
    def import_archive(
        self,
        archive: Contents,
        *,
        name: str | None = None,
        keep_keys: bool = False,
        keep_mounts: bool = False,
    ) -> Call[str]:
        """Import an archive from `export` or `export_template`, and return the id of what it held.

        The id is a new one. `name` renames an imported template or snapshot. With `keep_keys`, it may use
        the models and secrets of this host that have the names of those that it had. `keep_mounts` does the
        same for volumes and host directories.
        """
        return Call(
            [
                Request(
                    "POST",
                    path_of("import", name=name, keep_keys=keep_keys, keep_mounts=keep_mounts),
                    archive,
                )
            ],
            lambda text: str(parse(text)["id"]),
        )

    @call
    def create_volume(self, name: str | None = None, *, size: int | str | None = None) -> Call[Volume]:
        """Create an empty volume, for the `mounts` of `create`. `size` is bytes, or text such as `"20G"`."""
        return one(Volume, "POST", "/v1/volumes", {"name": name, "size": size})

    @call
    def volumes(self) -> Call[list[Volume]]:
        """List the volumes, sorted by name."""
        return many(Volume, "GET", "/v1/volumes")

    @call
    def volume(self, name: str) -> Call[Volume]:
        """Return the volume that has this name or id."""
        return one(Volume, "GET", path_of("volumes", name))

    @call
    def remove_volume(self, name: str) -> Call[None]:
        """Remove a volume and its files. This is refused while a sandbox mounts it."""
        return Call([Request("DELETE", path_of("volumes", name), wait=None)], ignore)
