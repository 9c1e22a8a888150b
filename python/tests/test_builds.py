import io
import tarfile

import pytest

from torpor import BadRequestError


def test_a_dockerfile_is_built_from_text_and_an_archive(daemon):
    client = daemon.client
    with pytest.raises(BadRequestError, match="line 2: torpor does not support ONBUILD"):
        client.build_dockerfile("task", "FROM default\nONBUILD RUN true")
    if daemon.vmm == "sim":
        pytest.skip("the stand-in would run a build's steps on the host")
    files, note = io.BytesIO(), tarfile.TarInfo("note")
    note.size = 5
    with tarfile.open(fileobj=files, mode="w:gz") as archive:
        archive.addfile(note, io.BytesIO(b"hello"))
    start = "FROM default\nCOPY note /\n"
    with pytest.raises(BadRequestError, match=r"line 3: RUN .* status 4\nhello"):
        client.build_dockerfile("task", start + "RUN cat /note; exit 4", [files.getvalue()])
    assert client.build_dockerfile("task", start, files.getvalue()).name == "task"
    assert client.exec(client.create("task").id, "cat /note").stdout == "hello"
    client.remove_template("task")
    client.prune_cache()
