"""Sandboxes as objects, and the calls that a harness needs of them."""

import asyncio
import dataclasses
import io
import os
import pickle
import tarfile
from inspect import getmembers, signature

import pytest

from torpor import AsyncClient, Client, ConflictError, Sandbox, SandboxHandle
from torpor._trees import Spool, pack


def test_a_sandbox_has_each_call_that_takes_its_id():
    takes_id = {
        name
        for name, method in getmembers(Client, callable)
        if name[0] != "_" and "id" in signature(method).parameters
    }
    # The first takes Cube's id, and the second is the name of a field.
    assert takes_id - set(vars(SandboxHandle.__mro__[1])) == {"cube_sizes", "snapshot_sizes"}


def test_a_sandbox_is_an_object_that_stands_for_its_id(daemon):
    client = daemon.client
    with client.create(metadata={"team": "a", "run": "1"}) as sandbox, client.create(metadata={"team": "b"}):
        sandbox.write_file("note", "kept")
        assert client.read_file(sandbox, "note") == b"".join(sandbox.read_stream("note")) == b"kept"
        assert client.list(metadata={"team": "a"}) == [sandbox] == [pickle.loads(pickle.dumps(sandbox))]
        assert Sandbox(**dataclasses.asdict(sandbox)) == sandbox
        assert client.list(metadata={"team": "a", "run": "2"}) == []
        with pytest.raises(KeyError), sandbox.fork(2) as forks:
            assert [fork.pause().exec("cat note").stdout for fork in forks] == ["kept"] * 2
            raise KeyError
        assert len(client.list()) == 2

        async def fork_again():
            async with await (await AsyncClient(daemon.socket).inspect(sandbox)).fork() as (fork,):
                return (await fork.exec(["cat"], stdin="fed")).stdout

        assert asyncio.run(fork_again()) == "fed"
    assert daemon.states() == {}


def test_exec_takes_input_an_argument_list_and_a_long_command(daemon):
    with daemon.client.create(env={"NAME": "value"}) as sandbox:
        words = ["", "a b", "$NAME", "'", "*", "\n"]
        for session in [None, "named"]:
            assert sandbox.exec(["printf", "%s|", *words], session=session).stdout == "|".join(words) + "|"
        assert sandbox.exec(["printenv", "NAME"]).stdout == "value\n"
        assert sandbox.exec("wc -c", stdin=iter([b"x" * 300_000] * 3)).stdout == "900000\n"
        assert sandbox.exec("exit 4", stdin=bytes(3 << 20)).exit_code == 4
        with pytest.raises(FileNotFoundError, match="no-such-program"):
            sandbox.exec(["no-such-program"])
        text = 'a "line" of $text\n' * 60_000
        assert sandbox.exec(f"wc -c <<'END'\n{text}END").stdout == f"{len(text)}\n"


def test_a_directory_is_copied_in_and_out(daemon, tmp_path):
    def contents(top):
        def describe(path):
            found = path.lstat()
            return (
                os.readlink(path)
                if path.is_symlink()
                else path.is_dir() or (path.read_bytes(), found.st_mode, int(found.st_mtime))
            )

        return {path.relative_to(top): describe(path) for path in top.rglob("*")}

    source = tmp_path / "source"
    (source / "deep" / ("long" * 40) / "empty").mkdir(parents=True)
    for name in ["run", "deep/new\nline", os.fsdecode(b"latin\xe9")]:
        (source / name).write_bytes(os.urandom(300_001))
    (source / "run").chmod(0o755)
    os.utime(source / "run", (5, 5))
    os.link(source / "run", source / "twin")
    (source / "deep/up").symlink_to("../run")
    with daemon.client.create() as sandbox:
        assert sandbox.copy_in(source, "new/place").kind == "directory"
        assert sandbox.copy_out("new/place", tmp_path / "back") == []
        assert contents(tmp_path / "back") == contents(source)
        assert sandbox.copy_in(source / "run", "one").mode == 0o755
        sandbox.copy_out("one", tmp_path / "made/one")
        assert (tmp_path / "made/one").read_bytes() == (source / "run").read_bytes()
        sandbox.symlink("new/place/out", "/etc")
        assert sandbox.copy_out("new/place", tmp_path / "back") == ["out"]
        with pytest.raises(FileNotFoundError):
            sandbox.copy_out("missing", tmp_path / "none")
        with pytest.raises(FileNotFoundError):
            sandbox.copy_in(tmp_path / "none", "none")


def test_a_guests_archive_reaches_nothing_outside(tmp_path):
    (tmp_path / "secret").write_text("as it was")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/old").symlink_to("..")
    (tmp_path / "in/file").symlink_to("../secret")
    file, link, hard = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
    refused = [
        ("../secret", file, ""),
        (f"{tmp_path}/secret", file, ""),
        ("a", link, "../secret"),
        ("b", link, "here/../secret"),
        ("c", hard, "../secret"),
        ("d", tarfile.CHRTYPE, ""),
        (".", link, "x"),
    ]
    placed = [("here", link, "."), ("here/up", link, ".."), ("old/secret", file, ""), ("file", file, "")]
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as writer:
        for name, kind, target in placed + refused:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, target, 0o6777
            writer.addfile(member)
    spool = Spool(tmp_path / "in")
    spool.write(archive.getvalue())
    assert spool.unpack() == [name for name, *_ in refused]
    assert (tmp_path / "secret").read_text() == "as it was"
    assert all(path.resolve().is_relative_to(tmp_path / "in") for path in (tmp_path / "in").rglob("*"))
    assert (tmp_path / "in/file").stat().st_mode & 0o7777 == 0o755


def test_a_context_is_packed_without_what_is_surely_ignored(tmp_path):
    for name in ["logs/a", "d/b.log", "d/logs", "c.log", "back/kept", "#d"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    packed = b"".join(pack(tmp_path, "back\n!back/kept\r\n#d\n\n /logs/ \r\n*.log"))
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert archive.getnames() == ["#d", "back", "back/kept", "d", "d/b.log", "d/logs"]


def test_volumes(daemon):
    client = daemon.client
    volume = client.create_volume("data", size="1G")
    assert client.volumes() == [client.volume(volume.id)] and volume.size_bytes == 1 << 30
    with pytest.raises(ConflictError):
        client.create_volume("data")
    client.remove_volume("data")
    assert client.volumes() == []
