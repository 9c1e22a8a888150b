"""The published e2b package, unchanged."""

import asyncio
import io
import random

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

AWKWARD = "$(id) `id` 'é\" %22 &+=\\;"


@pytest.fixture
def sandbox():
    return Sandbox.create()


def listed(**options):
    pages, ids = Sandbox.list(**options), []
    while pages.has_next:
        ids += [info.sandbox_id for info in pages.next_items()]
    return ids


def test_create_inspect_and_kill(daemon):
    sandbox = Sandbox.create(timeout=600, metadata={"task": AWKWARD}, envs={"A": AWKWARD})
    view, info = daemon.sandboxes()[sandbox.sandbox_id], sandbox.get_info()
    assert (info.state, info.template_id, info.metadata) == ("running", "default", {"task": AWKWARD})
    assert (info.cpu_count, info.memory_mb << 20) == (view["vcpus"], view["memory_bytes"])
    assert (view["idle_ttl_s"], info.lifecycle["on_timeout"]) == (600, "kill")
    assert sandbox.commands.run('printf %s "$A"').stdout == AWKWARD

    assert (sandbox.is_running(), sandbox.kill()) == (True, True)
    assert (sandbox.is_running(), sandbox.kill(), daemon.sandboxes()) == (False, False, {})
    for call in (sandbox.get_info, sandbox.pause, sandbox.connect):
        with pytest.raises(SandboxNotFoundException):
            call()
    for call in (sandbox.commands.run, sandbox.files.exists, sandbox.files.read):
        with pytest.raises(SandboxNotRunningException):
            call("true")
    with pytest.raises(SandboxException, match="no template"):
        Sandbox.create("nonesuch")


def test_a_wrong_key_is_refused():
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="wrong")


def test_list_filters_and_pages():
    made = [Sandbox.create(metadata={AWKWARD: value}) for value in ("a", AWKWARD, "a")]
    first, second, third = (sandbox.sandbox_id for sandbox in made)
    made[0].pause()
    assert listed() == listed(limit=1) == [third, second, first]
    assert listed(limit=2, order="asc", query=SandboxQuery(template="base")) == [first, second, third]
    assert listed(query=SandboxQuery(metadata={AWKWARD: AWKWARD})) == [second]
    assert listed(query=SandboxQuery(metadata={AWKWARD: "a"}, state=[SandboxState.RUNNING])) == [third]
    assert listed(query=SandboxQuery(started_after=made[1].get_info().started_at)) == [third, second]
    assert listed(query=SandboxQuery(template="nonesuch")) == []


def test_pause_and_connect_across_a_restart(daemon):
    sandbox = Sandbox.create(timeout=600)
    sandbox.files.write("kept", "still here")
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    view = daemon.sandboxes()[sandbox.sandbox_id]
    assert (sandbox.get_info().state, view["vmm_pid"], view["idle_ttl_s"]) == ("paused", None, None)

    daemon.stop()
    daemon.start()
    again = Sandbox.connect(sandbox.sandbox_id, timeout=500)
    assert (again.get_info().state, daemon.sandboxes()[sandbox.sandbox_id]["idle_ttl_s"]) == ("running", 500)
    assert again.files.read("kept") == sandbox.files.read("kept") == "still here"


def test_a_timeout_kills_or_pauses(daemon, sandbox):
    sleeper = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.set_timeout(1)
    daemon.until(lambda: listed() == [sleeper.sandbox_id] and sleeper.get_info().state == "paused")
    assert sleeper.commands.run("echo awake").stdout == "awake\n"


def test_commands(sandbox):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run('echo "$PWD $A"; echo no >&2; exit 3', cwd="/usr", envs={"A": AWKWARD})
    result = raised.value
    assert (result.stdout, result.stderr, result.exit_code) == (f"/usr {AWKWARD}\n", "no\n", 3)
    assert sandbox.commands.run(AWKWARD, shell=["printf", "%s"]).stdout == AWKWARD
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")


def test_output_arrives_while_the_command_runs(sandbox):
    # The command cannot end until its first line has been seen.
    command = "echo one; until [ -e seen ]; do sleep 0.05; done; echo two >&2"
    result = sandbox.commands.run(command, on_stdout=lambda text: sandbox.files.write("seen", text))
    assert (result.stderr, sandbox.files.read("seen")) == ("two\n", "one\n")


def test_commands_and_files_have_their_user(sandbox, other_user):
    assert sandbox.commands.run("id -un", user=other_user, cwd="/").stdout == f"{other_user}\n"
    theirs = sandbox.commands.run("mktemp -d -p /tmp", user=other_user, cwd="/").stdout.strip()
    path = sandbox.files.write(f"{theirs}/file", "", user=other_user).path
    assert sandbox.files.get_info(path).owner == other_user
    sandbox.commands.run(f"mkdir -m 700 {theirs}/hidden && touch {theirs}/hidden/key", user="root")
    for call, name in [(sandbox.files.read, "hidden/key"), (sandbox.files.watch_dir, "hidden")]:
        with pytest.raises(InvalidArgumentException, match="Permission denied"):
            call(f"{theirs}/{name}", user=other_user)
    sandbox.files.remove(theirs, user="root")


def is_alive(sandbox, pid):
    return bool(sandbox.commands.run(f"cat /proc/{pid}/cmdline; true").stdout)


def test_a_timeout_raises_and_kills_the_command(daemon, sandbox, short_timeout):
    command = sandbox.commands.run("sleep 1000", timeout=short_timeout, background=True)
    with pytest.raises(TimeoutException):
        command.wait()
    daemon.until(lambda: not is_alive(sandbox, command.pid))


def test_a_background_command_runs_on_until_it_is_killed(daemon, sandbox):
    script = "until [ -e go ]; do sleep 0.05; done; seq 200000; touch went; sleep 1000"
    left = sandbox.commands.run(script, background=True, timeout=0)
    left.disconnect()
    sandbox.files.write("go", "")
    daemon.until(lambda: sandbox.files.exists("went"))
    assert sandbox.commands.kill(left.pid)
    daemon.until(lambda: not is_alive(sandbox, left.pid))
    assert not sandbox.commands.kill(left.pid)

    followed = sandbox.commands.run("sleep 1000", background=True)
    assert followed.kill()
    with pytest.raises(CommandExitException) as raised:
        followed.wait()
    assert raised.value.exit_code == 137


def test_files_go_in_and_out_unchanged(sandbox):
    files, data = sandbox.files, random.Random(1).randbytes(3 << 20)
    for name, source in [
        (AWKWARD, data),
        ("opened", io.BytesIO(data)),
        ("pieces", iter([data[:9], data[9:]])),
    ]:
        assert files.write(name, source).name == name
        assert files.read(name, format="bytes") == data
    assert b"".join(files.read("opened", format="stream")) == data

    several = {"many/é; 100%.txt": "one", "many/empty": ""}
    files.write_files([{"path": path, "data": text} for path, text in several.items()])
    assert {path: files.read(path) for path in several} == several
    for name in ('a"b', "a\\b", "a\nb"):
        with pytest.raises(InvalidArgumentException, match="by itself"):
            files.write_files([{"path": name, "data": ""}, {"path": "other", "data": ""}])


def test_a_full_disk_has_its_own_error(daemon, sandbox):
    if not daemon.is_real:
        pytest.skip("the stand-in's disk is the host's")
    sandbox.commands.run("mount -t tmpfs -o size=4k none /mnt", user="root")
    with pytest.raises(NotEnoughSpaceException, match="--disk"):
        sandbox.files.write("/mnt/large", bytes(100_000))


def test_files_are_arranged(sandbox):
    files = sandbox.files
    assert (files.make_dir("a/b"), files.make_dir("a/b")) == (True, False)
    files.write("a/b/c", "four")
    sandbox.commands.run("ln -s b a/link; touch -d @86400 a/b/c")
    assert [(entry.name, entry.type) for entry in files.list("a")] == [
        ("b", FileType.DIR),
        ("link", FileType.SYMLINK),
    ]
    assert [entry.name for entry in files.list("a", depth=2)] == ["b", "c", "link"]
    with pytest.raises(InvalidArgumentException, match="exists"):
        files.make_dir("a/b/c")

    moved = files.rename("a/b/c", "a/d")
    assert (moved.name, moved.size, moved.permissions) == ("d", 4, "-rw-r--r--")
    assert moved.modified_time.timestamp() == 86400
    assert (files.exists("a/b/c"), files.exists("a/d")) == (False, True)
    files.remove("a")
    for call in (files.read, files.list, files.get_info):
        with pytest.raises(FileNotFoundException):
            call("a")


def test_snapshots_and_forks(daemon, sandbox):
    sandbox.files.write("step", "one")
    snapshot = sandbox.create_snapshot("e2b-first")
    sandbox.files.write("step", "two")
    assert sandbox.list_snapshots().next_items() == [snapshot]
    assert Sandbox.list_snapshots(name="nonesuch").next_items() == []
    assert Sandbox.create(snapshot.snapshot_id).files.read("step") == "one"
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]

    one, other = sandbox.fork(count=2, timeout=700)
    one.files.write("step", "three")
    assert [each.files.read("step") for each in (sandbox, one, other)] == ["two", "three", "two"]
    assert daemon.sandboxes()[other.sandbox_id]["idle_ttl_s"] == 700


def test_the_async_client():
    async def use():
        async with await AsyncSandbox.create() as sandbox:
            await sandbox.files.write("note", "hello")
            await sandbox.pause()
            await sandbox.connect()
            return await asyncio.gather(*(sandbox.commands.run(f"cat note; echo {n}") for n in range(3)))

    assert [result.stdout for result in asyncio.run(use())] == ["hello0\n", "hello1\n", "hello2\n"]


def test_the_rest_is_not_supported(daemon, sandbox):
    for call in (
        lambda: Sandbox.create(idempotency_key="once"),
        lambda: sandbox.pause(mode="filesystem"),
        lambda: sandbox.connect(on_resume="reboot"),
    ):
        with pytest.raises(SandboxException, match="is not supported by torpor"):
            call()
    assert [view["state"] for view in daemon.sandboxes().values()] == ["running"]


def test_the_stock_guest_has_e2bs_account(daemon):
    if not daemon.is_real:
        pytest.skip("the stand-in has the host's accounts")
    sandbox = Sandbox.create()
    assert sandbox.files.write("note", "x").path == "/home/user/note"
    said = sandbox.commands.run("whoami; pwd; stat -c %U note; sudo whoami; python -m pip --version")
    assert (said.stdout.split()[:5], said.stderr) == (["user", "/home/user", "user", "root", "pip"], "")
    assert sandbox.commands.run("whoami", user="root").stdout == "root\n"
    assert daemon.cli("exec", daemon.cli("create").strip(), "whoami") == "root\n"


def test_a_sandbox_sleeps_before_its_timeout_and_the_sdk_does_not_notice(daemon):
    with Sandbox.create(timeout=600) as sandbox:

        def falls_asleep():
            daemon.until(lambda: daemon.sandboxes()[sandbox.sandbox_id]["state"] == "paused")

        if not daemon.is_real:
            # The stand-in's processes would end at a pause.
            record = daemon.directory / "state/sandboxes" / sandbox.sandbox_id / "record.json"
            assert "nap_after" not in record.read_text()
            return
        waiting = sandbox.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)
        falls_asleep()
        assert sandbox.is_running() and sandbox.get_info().state == "running"
        assert len(sandbox.get_metrics()) == 1
        falls_asleep()
        waiting.send_stdin("it\n")
        assert waiting.wait().stdout == "got it\n"
        falls_asleep()
        assert sandbox.pause() and not sandbox.is_running()
