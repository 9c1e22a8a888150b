"""The published cubesandbox package, unchanged."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from cubesandbox import (
    NEVER_TIMEOUT,
    ApiError,
    Config,
    Sandbox,
    SandboxNotFoundError,
    Template,
    TemplateNotFoundError,
)
from cubesandbox._exceptions import AuthenticationError

AWKWARD = "$(id) `id` 'é\" %22 &+=\\;"


@pytest.fixture
def sandbox():
    return Sandbox.create()


def test_create_list_inspect_and_kill(daemon):
    sandbox = Sandbox.create("default", timeout=600, metadata={"task": AWKWARD}, envs={"A": AWKWARD})
    view, info = daemon.sandboxes()[sandbox.sandbox_id], sandbox.get_info()
    assert (info.state, info.template_id, info.metadata) == ("running", "default", {"task": AWKWARD})
    assert (info.cpu_count, info.memory_mb << 20) == (view["vcpus"], view["memory_bytes"])
    assert (info.end_at - info.started_at).total_seconds() >= 600
    assert (view["idle_ttl_s"], view["idle_action"]) == (600, "kill")
    assert sandbox.commands.run('printf %s "$A"').stdout == AWKWARD
    for listed in (Sandbox.list(), Sandbox.list_v2()):
        assert [item["sandboxID"] for item in listed] == [sandbox.sandbox_id]
    assert Sandbox.health() == {"status": "ok", "sandboxes": 1}

    sandbox.kill()
    assert daemon.sandboxes() == {}
    for call in (sandbox.get_info, sandbox.kill, sandbox.pause, lambda: Sandbox.connect(sandbox.sandbox_id)):
        with pytest.raises(SandboxNotFoundError):
            call()
    with pytest.raises(OSError, match="was not found"):
        sandbox.files.exists("anything")
    with pytest.raises(TemplateNotFoundError):
        Sandbox.create("nonesuch")


def test_a_wrong_key_is_refused_on_both_planes(sandbox):
    with pytest.raises(AuthenticationError):
        Sandbox.list(Config(api_key="wrong"))
    keyless = Sandbox({"sandboxID": sandbox.sandbox_id, "domain": sandbox.domain}, Config(api_key=None))
    with pytest.raises(RuntimeError, match="401"):
        keyless.commands.run("true")


def test_pause_needs_no_poll_and_connect_resumes(daemon, sandbox, monkeypatch):
    sandbox.files.write("kept", "still here")
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda _: pytest.fail("the SDK had to poll"))
        sandbox.pause(wait=True)
        sandbox.pause(wait=True)
    assert daemon.sandboxes()[sandbox.sandbox_id]["vmm_pid"] is None
    assert [item["state"] for item in Sandbox.list()] == ["paused"]

    again = Sandbox.connect(sandbox.sandbox_id)
    assert (again.get_info().state, again.files.read("kept")) == ("running", "still here")
    with pytest.raises(ApiError, match="running already"):
        again.resume()
    again.pause()
    again.resume(timeout=700)
    view = daemon.sandboxes()[sandbox.sandbox_id]
    assert (view["state"], view["idle_ttl_s"]) == ("running", 700)


def test_timeouts(daemon):
    sandbox = Sandbox.create(timeout=600)

    def ttl():
        return daemon.sandboxes()[sandbox.sandbox_id]["idle_ttl_s"]

    for asked, expected in [(None, 600), (300, 600), (900, 900), (NEVER_TIMEOUT, None), (300, None)]:
        Sandbox.connect(sandbox.sandbox_id, asked)
        assert ttl() == expected
    sandbox.set_timeout(500)
    assert ttl() == 500
    sandbox.pause()
    assert ttl() is None
    Sandbox.connect(sandbox.sandbox_id, 400)
    assert ttl() == 400
    sandbox.set_timeout(0)
    daemon.until(lambda: not daemon.sandboxes())

    sleeper = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    daemon.until(lambda: sleeper.get_info().state == "paused")
    assert sleeper.commands.run("echo awake").stdout == "awake\n"


def test_commands(sandbox):
    result = sandbox.commands.run('echo "$PWD $A"; echo no >&2; exit 3', cwd="/usr", envs={"A": AWKWARD})
    assert (result.stdout, result.stderr, result.exit_code) == (f"/usr {AWKWARD}\n", "no\n", 3)
    assert sandbox.commands.run("yes €𝄞 | head -n 100000").stdout == "€𝄞\n" * 100000
    with pytest.raises(RuntimeError, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")
    with pytest.raises(RuntimeError, match="nonesuch"):
        sandbox.commands.run("true", user="nonesuch")


def test_a_command_runs_as_its_user(sandbox, other_user):
    assert sandbox.commands.run("id -un", user=other_user, cwd="/").stdout == f"{other_user}\n"


def test_a_timeout_gives_124_and_the_output_so_far(sandbox, short_timeout):
    result = sandbox.commands.run("echo so far; sleep 1000", timeout=short_timeout)
    assert (result.exit_code, result.stdout) == (124, "so far\n")


def test_a_command_waits_out_a_pause(daemon, sandbox):
    script = "touch begun; until [ -e go ]; do sleep 0.05; done; echo done"
    with ThreadPoolExecutor() as pool:
        result = pool.submit(Sandbox.connect(sandbox.sandbox_id).commands.run, script)
        daemon.until(lambda: sandbox.files.exists("begun"))
        sandbox.pause()
        assert not result.done()
        sandbox.files.write("go", "")
        if daemon.is_real:
            assert result.result().stdout == "done\n"
        else:
            # The stand-in keeps no process through a pause.
            with pytest.raises(RuntimeError, match="lost this command"):
                result.result()


def test_files(sandbox):
    files = sandbox.files
    files.write(f"a/{AWKWARD}", "é\r\n")
    assert files.read(f"a/{AWKWARD}") == "é\r\n"
    assert files.make_dir("a/b") == files.make_dir("a/b")
    assert [(entry["name"], entry["type"]) for entry in files.list("a")] == [
        (AWKWARD, "FILE_TYPE_FILE"),
        ("b", "FILE_TYPE_DIRECTORY"),
    ]
    assert files.rename(f"a/{AWKWARD}", "a/b/c")["name"] == "c"
    assert (files.exists(f"a/{AWKWARD}"), int(files.stat("a/b/c")["size"])) == (False, 4)
    with pytest.raises(OSError, match="not a regular file"):
        files.write("a", "x" * (4 << 20))
    files.remove("a")
    assert not files.exists("a")
    with pytest.raises(OSError, match="No such file"):
        files.read("a/b/c")


def test_snapshots_and_rollback(sandbox):
    sandbox.files.write("step", "one")
    first = sandbox.create_snapshot("cube-first")
    sandbox.files.write("step", "two")
    second = sandbox.create_snapshot()
    assert (first.names, second.names) == (["cube-first"], [])
    page, token = Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id, limit=1)
    assert page == [second]
    assert Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id, next_token=token) == ([first], None)

    assert sandbox.rollback(first.snapshot_id)["snapshotID"] == first.snapshot_id
    assert sandbox.files.read("step") == "one"
    assert Sandbox.create(second.snapshot_id).files.read("step") == "two"
    for snapshot in (first, second):
        Sandbox.delete_snapshot(snapshot.snapshot_id)
    with pytest.raises(TemplateNotFoundError):
        sandbox.rollback(first.snapshot_id)


def test_clones_start_alike_and_then_part(sandbox):
    sandbox.files.write("name", "parent")
    one, other = sandbox.clone(2, concurrency=2)
    one.files.write("name", "one")
    assert [each.files.read("name") for each in (sandbox, one, other)] == ["parent", "one", "parent"]
    one.kill()
    other.kill()
    assert Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id) == ([], None)


def test_templates_are_described():
    assert "default" in [template.name for template in Template.list()]
    assert Template.get("default").status == "READY"


def test_code_keeps_its_state_and_reports_each_outcome(daemon, sandbox):
    first = sandbox.run_code(
        "import os, sys\nx = 41\nprint('é' * 50_000)\nos.system('echo child >&2')\nx + 1"
    )
    assert (first.text, "".join(first.logs.stdout), first.logs.stderr) == (
        "42",
        "é" * 50_000 + "\n",
        ["child\n"],
    )
    for code, name in [
        ("1 / 0", "ZeroDivisionError"),
        ("def broken(:", "SyntaxError"),
        ("input()", "EOFError"),
    ]:
        assert sandbox.run_code(code).error.name == name
    assert sandbox.run_code("os.environ['ONCE']", envs={"ONCE": AWKWARD}).text == repr(AWKWARD)[1:-1]
    assert sandbox.run_code("'ONCE' in os.environ").text == "False"
    shown = sandbox.run_code("class Page:\n    def _repr_html_(self): return '<p>'\nPage()")
    assert shown.results[0].html == "<p>"
    with pytest.raises(httpx.ReadTimeout):
        headers = {"host": sandbox.get_host(49999), "x-api-key": daemon.key}
        httpx.post(
            f"http://127.0.0.1:{daemon.port}/execute",
            json={"code": "while 1: pass"},
            headers=headers,
            timeout=1,
        )
    if daemon.is_real:
        sandbox.pause()
    assert sandbox.run_code("x").text == "41"
    assert "status 3" in sandbox.run_code("os._exit(3)").error.value
    assert sandbox.run_code("x").error.name == "NameError"


def test_copies_of_a_kernel_have_their_own_random_numbers(daemon, sandbox):
    if not daemon.is_real:
        pytest.skip("the stand-in does not copy processes")
    sandbox.run_code("import os, random")
    copies = [Sandbox.connect(id) for id in daemon.cli("fork", "-n2", sandbox.sandbox_id).split()]
    assert len({each.run_code("random.random()").text for each in [sandbox, *copies]}) == 3
    assert copies[0].run_code("os.environ['E2B_SANDBOX_ID']").text == copies[0].sandbox_id


def test_a_watcher_sees_a_write(sandbox):
    with sandbox.files.watch_dir(".") as watcher:
        sandbox.files.write("seen", "x")
        assert next(watcher).name == "seen"


def test_the_rest_is_not_supported(daemon, sandbox):
    for call in (
        lambda: sandbox.update_network({"allow_public_traffic": False}),
        lambda: Sandbox.create(distribution_scope=["node"]),
    ):
        with pytest.raises(ApiError, match="is not supported by torpor"):
            call()
    # The SDK drops this one's message.
    with pytest.raises(ApiError, match="501"):
        sandbox.run_code("1", language="r")
    assert list(daemon.sandboxes()) == [sandbox.sandbox_id]


def test_what_is_missing_is_said_in_cubes_words():
    with pytest.raises(Exception, match="sandbox not found"):
        Sandbox.connect("nonesuch")
    with pytest.raises(Exception, match="template not found"):
        Sandbox.create("nonesuch")
