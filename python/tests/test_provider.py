import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from conftest import running, until

from torpor import ApiError, Client, Error, TransportError
from torpor.bench import build_provider

SIZE_KEYS = {"logical_bytes", "disk_bytes", "inherited_bytes", "cumulative_bytes", "generations", "files"}
RETRY_WORDS = ["500", "502", "503", "504", "429", "timeout", "timed out", "temporarily unavailable"]


def is_retried(error):
    return any(word in str(error).lower() for word in RETRY_WORDS)


def placeholder(index):
    """What the bench passes in `exec_ephemeral` mode."""
    return SimpleNamespace(id=f"traj-shell-{index}", index=index, is_alive=True)


def test_create_all_maps_templates_from_zero_and_reports_a_failure_in_the_status(daemon):
    provider, before = daemon.provider(count=3, batch=2), time.time()
    fleet = provider.create_all(templates={0: "other", 1: "missing", 2: None})
    seen = {i: (each.ready, each.creation_metrics.status.value, each.template) for i, each in fleet.items()}
    assert seen == {1: (True, "ready", "other"), 2: (False, "failed", "missing"), 3: (True, "ready", None)}
    assert "missing" in fleet[2].creation_metrics.error and not provider.check_alive(fleet[2])
    assert [provider.exec(fleet[i], "cat origin").stdout for i in (1, 3)] == ["other\n", ""]

    first, last = fleet[1].creation_metrics, fleet[3].creation_metrics
    assert before <= first.submit_time < first.ready_time <= last.submit_time
    assert first.create_elapsed > 0 and first.ready_check_elapsed > 0
    assert first.total_elapsed == first.create_elapsed + first.ready_check_elapsed


def test_the_configured_template_is_used_but_not_echoed(daemon):
    provider = daemon.provider(template="other", env={"THREADS": 4})
    inst = provider.create_all(templates=None)[1]
    assert provider.exec(inst, "cat origin; echo $THREADS").stdout == "other\n4\n"
    assert inst.template is None


def test_a_cape_order_is_sent_as_it_is_written(daemon, monkeypatch):
    order = {"backend": "cape", "image": "ubuntu:24.04", "gpus": 1, "cpu": 1.5, "memory": "16G"}
    sent, request = [], Client.request
    monkeypatch.setattr(Client, "request", lambda *call: sent.append(call[-1]) or request(*call))
    provider = daemon.provider(**order)
    # This daemon has no pool, so the create is refused, and no microVM takes its place.
    assert not provider.create_all()[1].ready and daemon.states() == {}
    assert order.items() <= sent[0].items()
    assert (provider.default_replay_mode, daemon.provider().default_replay_mode) == ("exec_only", "lifecycle")


def test_exec_gives_exit_codes_and_timeouts_as_results(daemon):
    provider = daemon.provider()
    inst = provider.create_one(1)
    result = provider.exec(inst, 'pwd; echo "$WORD" >&2; exit 3', cwd="/tmp", env={"WORD": "a '$b'"})
    assert (result.exit_code, result.stdout, result.stderr) == (3, "/tmp\n", "a '$b'\n")
    assert provider.exec(inst, "sleep 600", timeout=1).exit_code == 124


def test_a_paused_sandbox_is_alive_and_both_moves_can_be_repeated(daemon):
    provider = daemon.provider(count=2)
    inst = provider.create_all()[1]
    provider.pause(inst)
    provider.pause(inst)
    assert provider.check_alive(inst)
    assert provider.list_sandbox_states() == {"running": 1, "paused": 1}
    provider.resume(inst)
    provider.resume(inst)
    assert provider.list_sandbox_states() == {"running": 2, "paused": 0}
    daemon.client.kill(inst.id)
    assert not provider.check_alive(inst)


def test_sizes_that_are_asked_for_late_belong_to_their_own_pause(daemon):
    provider = daemon.provider()
    inst = provider.create_one(1)
    assert provider.snapshot_sizes(inst) is None
    provider.pause(inst)
    recorded = []
    for step in range(3):
        provider.resume(inst)
        provider.exec(inst, f"head -c 1048576 /dev/urandom >{step}; sync")
        provider.pause(inst)
        recorded.append(daemon.client.snapshot_sizes(inst.id)["written_bytes"])
    provider.resume(inst)
    sizes = [provider.snapshot_sizes(inst) for _ in range(4)]
    assert [each["written_bytes"] for each in sizes] == [*recorded, recorded[-1]]
    assert 0 < sizes[0]["disk_bytes"] < sizes[1]["disk_bytes"] < sizes[2]["disk_bytes"]
    assert sizes[0].keys() >= SIZE_KEYS and "pause_seq" not in sizes[0]


def test_a_pause_is_one_request(stand_in, monkeypatch):
    provider = stand_in.provider(network="none")
    inst, sent, exchange = provider.create_one(1), [], Client._exchange
    monkeypatch.setattr(
        Client, "_exchange", lambda self, request: sent.append(request) or exchange(self, request)
    )
    provider.pause(inst)
    assert [request.path for request in sent] == [f"/v1/sandboxes/{inst.id}/pause?sizes=true"]
    assert provider.snapshot_sizes(inst)["exclusive_bytes"] > 0


def test_the_network_setting_reaches_the_daemon(stand_in):
    with pytest.raises(Error, match="expected `none` or `outbound`"):
        stand_in.provider(network="inbound").create_one(1)


def test_recorded_steps_have_their_editor(daemon):
    provider = daemon.provider()
    steps = "create f --file_text 'a\tb\n' && str_replace_editor str_replace f --old_str a --new_str \\'"
    assert provider.exec(provider.create_one(1), f"str_replace_editor {steps} && cat f").stdout.endswith(
        "\n'\tb\n"
    )


def test_ephemeral_sandboxes_are_found_by_index(daemon):
    provider, shell = daemon.provider(), placeholder(7)
    provider.kill_one(placeholder(8))
    for _ in range(2):
        made = provider.create_one(7, template="other", metadata={"trajectory_id": "demo"})
        assert daemon.client.inspect(made.id).metadata["trajectory_id"] == "demo"
        assert provider.exec(shell, "echo x >>origin; cat origin").stdout == "other\nx\n"
        provider.kill_one(shell)
        assert not shell.is_alive and daemon.states() == {}
    with pytest.raises(Error, match="missing"):
        provider.create_one(7, template="missing")


def test_cleanup_all_kills_this_runs_sandboxes_and_cleanup_existing_any(daemon):
    stranger, provider = daemon.client.create().id, daemon.provider(count=2)
    provider.pause(provider.create_all()[1])
    provider.create_one(2)
    provider.cleanup_all()
    assert daemon.states() == {stranger: "running"}
    provider.pause(provider.create_all()[1])
    assert daemon.provider().cleanup_existing() == 3
    assert daemon.states() == {}


def test_labels_keep_a_run_to_its_own_sandboxes(daemon):
    stranger = daemon.client.create().id
    mine = daemon.provider(metadata={"run": "a"}).create_all()[1].id
    later = daemon.provider(metadata={"run": "a"})
    assert [each.id for each in later.detect_existing().values()] == [mine]
    assert later.list_sandbox_states()["running"] == 1
    assert later.cleanup_existing() == 1
    assert daemon.states() == {stranger: "running"}


def test_a_later_process_detects_sandboxes_with_their_templates(daemon, tmp_path):
    ids = str(tmp_path / "new" / "ids.txt")
    first = daemon.provider(count=2, batch=1, sandbox_ids_file=ids)
    fleet = first.create_all(templates={1: "other"})
    first.pause(fleet[2])
    first.save_ids(fleet)
    expected = {1: (fleet[1].id, None, True), 2: (fleet[2].id, "other", True)}
    later = daemon.provider()
    assert later.detect_from_ids() is None
    for found in later.detect_existing(), later.detect_from_ids(ids):
        assert {i: (each.id, each.template, each.ready) for i, each in found.items()} == expected
    assert later.exec(placeholder(2), "cat origin").stdout == "other\n"


def test_an_untidy_ids_file_reads_as_a_clean_one(daemon, tmp_path, caplog):
    a, b = (daemon.client.create().id for _ in range(2))
    ids, gone = tmp_path / "ids.txt", "0" * 16
    ids.write_bytes(f"\ufeff{b}\tother\r\n\r\n {gone}\r\n{a} \r\n{a}".encode())
    found = daemon.provider().detect_from_ids(str(ids))
    assert {i: (each.id, each.template) for i, each in found.items()} == {1: (b, "other"), 2: (a, None)}
    assert gone in caplog.text


@pytest.mark.parametrize(
    ("contents", "words"),
    [(b"\nsandbox-1\n", "ids.txt: line 2: 'sandbox-1'"), ("0".encode("utf-16"), "ids.txt: save it as UTF-8")],
)
def test_a_broken_ids_file_is_named(daemon, tmp_path, contents, words):
    (tmp_path / "ids.txt").write_bytes(contents)
    with pytest.raises(ValueError, match=words):
        daemon.provider().detect_from_ids(str(tmp_path / "ids.txt"))


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"tempalte": "a"}, "torpor.tempalte is not a setting"),
        ({"env": {"PYTHON": 3.10}}, "torpor.env.PYTHON must be text"),
        ({"metadata": ["a"]}, "torpor.metadata must be a block"),
        ({"request_timeout": "soon"}, "torpor.request_timeout must be seconds"),
        ("default", "must be a block"),
    ],
)
def test_a_bad_setting_is_named(block, words):
    with pytest.raises(ValueError, match=words):
        build_provider(SimpleNamespace(), {"torpor": block})


@pytest.mark.parametrize(
    ("workflow", "words"), [("document", "document-bench-validate"), ("browser", "exited")]
)
def test_a_sandbox_that_fails_its_workflows_check_is_not_ready_and_not_left(daemon, workflow, words):
    provider = daemon.provider(workflow=workflow, ready_timeout=600 if workflow == "document" else 0.2)
    metrics = provider.create_all()[1].creation_metrics
    assert metrics.status.value == "ready_failed" and words in metrics.ready_check_error
    with pytest.raises(Error, match=words):
        provider.create_one(1)
    assert daemon.states() == {}


def test_the_browser_check_waits_for_both_ports(stand_in, tmp_path):
    ss = tmp_path / "ss"
    ss.write_text(
        f"#!/bin/sh\necho '*:18789 *'; cat {tmp_path}/second; echo '*:11436 *' >{tmp_path}/second\n"
    )
    ss.chmod(0o755)
    provider = stand_in.provider(workflow="browser", env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert provider.create_one(1).creation_metrics.ready_check_elapsed >= 0.05


def test_an_interrupted_create_all_leaves_nothing(stand_in):
    def interrupt():
        until(lambda: list(stand_in.states().values()) == ["running"] * 2)
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        stand_in.provider(count=4, batch=2, workflow="browser", env={"PATH": "/nowhere"}).create_all()
    signal.signal(signal.SIGUSR1, before)
    assert stand_in.states() == {}


def test_transport_faults_raise_and_are_retried(stand_in):
    provider = stand_in.provider()
    inst = provider.create_one(1)
    stand_in.stop()
    with pytest.raises(TransportError):
        provider.exec(inst, "true")
    with pytest.raises(TransportError) as raised:
        provider.pause(inst)
    assert is_retried(raised.value) and provider.list_sandbox_states() is None
    provider.cleanup_all()
    stand_in.start()
    assert provider.exec(inst, "echo back").stdout == "back\n"


def test_a_lasting_error_is_not_retried_for_a_number_in_it(stand_in, caplog, monkeypatch):
    provider = stand_in.provider()
    inst = provider.create_one(500)
    # The daemon picks ids at random, so make the provider hold one that has a status code in it.
    monkeypatch.setattr(provider._tracked[500], "id", "00000000000a503b")
    with pytest.raises(ApiError, match="sandbox_not_found") as raised:
        provider.resume(inst)
    assert not is_retried(raised.value) and "a503b" in caplog.text
    with pytest.raises(Error) as raised:
        provider.pause(placeholder(429))
    assert not is_retried(raised.value)


def test_a_full_host_is_retried():
    with running(config='[admission]\nmemory_budget = "64M"\nwait = "10ms"\nevict_after = "1h"') as daemon:
        provider = daemon.provider()
        inst = provider.create_one(1)
        provider.pause(inst)
        provider.create_one(2)
        with pytest.raises(ApiError) as raised:
            provider.resume(inst)
        assert raised.value.code == "busy" and is_retried(raised.value)


def test_a_fleet_may_exceed_the_memory_budget_and_ignores_the_idle_ttl():
    config = '[admission]\nmemory_budget = "128M"\nevict_after = "10ms"\n[idle]\nttl = "1h"\naction = "kill"'
    with running(config=config) as daemon:
        fleet = daemon.provider(count=6).create_all()
        assert [each.ready for each in fleet.values()] == [True] * 6
        assert [each["idle_ttl_s"] for each in daemon.client.request("GET", "/v1/sandboxes")] == [None] * 6
