"""Both SDKs' volumes."""

import json
import os
from pathlib import Path

import cubesandbox
import e2b
import pytest
from e2b.exceptions import NotFoundException, VolumeException


def test_a_volumes_files_need_no_sandbox(daemon):
    volume, other = e2b.Volume.create("files"), e2b.Volume.create("other")
    assert [each.name for each in e2b.Volume.list()] == ["files", "other"]
    volume.make_dir("/a/b", force=True)
    data = os.urandom(700_000)
    written = volume.write_file("/a/b/file", data, mode=0o600)
    assert (written.path, written.size, written.mode) == ("/a/b/file", len(data), 0o600)
    assert e2b.Volume.connect(volume.volume_id).read_file("a/b/file", format="bytes") == data
    assert volume.update_metadata("/a/b/file", mode=0o640).mode == 0o640
    with pytest.raises(VolumeException, match="exists"):
        volume.write_file("/a/b/file", "other")
    assert [entry.path for entry in volume.list("/", depth=9)] == ["/a", "/a/b", "/a/b/file"]

    top = Path(json.loads(daemon.cli("volume", "inspect", "files"))["path"])
    (top / "out").symlink_to("..")
    for path in ["/out/record.json", "/../record.json"]:
        with pytest.raises(VolumeException):
            volume.read_file(path)
    with pytest.raises(Exception, match="key is missing or wrong"):
        volume.read_file("/a/b/file", token=other.token)
    volume.remove("/a")
    with pytest.raises(NotFoundException):
        volume.get_info("/a")
    assert [e2b.Volume.destroy(each.volume_id) for each in (volume, other, other)] == [True, True, False]


def test_both_sdks_mount_a_volume(daemon):
    volume = cubesandbox.Volume.create()
    if not daemon.is_real:
        with pytest.raises(e2b.SandboxException, match="a real VMM"):
            e2b.Sandbox.create(volume_mounts={"/data": volume.name})
    else:
        with e2b.Sandbox.create(volume_mounts={"/data": volume.name}) as sandbox:
            sandbox.commands.run("echo shared >/data/file")
            assert sandbox.get_info().volume_mounts == [{"name": volume.name, "path": "/data"}]
        with cubesandbox.Sandbox.create(
            volume_mounts={"/v": cubesandbox.VolumeMount(volume, True)}
        ) as sandbox:
            assert sandbox.commands.run("cat /v/file; rm /v/file || echo kept").stdout == "shared\nkept\n"
    assert cubesandbox.Volume.destroy(volume.volume_id)


def test_a_host_mount_is_refused_by_default(daemon):
    for listed, words in [
        (
            '[{"hostPath": "/data", "mountPath": "/mnt"}]',
            "not within an allowed mount prefix" if daemon.is_real else "a real VMM",
        ),
        ('[{"hostPath": "data", "mountPath": "/mnt"}]', "must be an absolute path"),
        ("{}", "invalid host-mount"),
    ]:
        with pytest.raises(cubesandbox.ApiError, match=words):
            cubesandbox.Sandbox.create(metadata={"host-mount": listed})
