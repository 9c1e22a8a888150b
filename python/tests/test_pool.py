"""The pool, on three Ray nodes. The tests share them."""

import contextlib
import itertools
import os
from collections import Counter
from types import SimpleNamespace

import cluster
import guests
import pytest
from conftest import running, until

from torpor import Error, NoRoomError, NotFoundError, TransportError

NAMES = ["a", "b", "c"]


@pytest.fixture(scope="module")
def site():
    """`TORPOR_POOL_TIER=qemu` gives it real guests."""
    tier = os.environ.get("TORPOR_POOL_TIER", "stand_in")
    with cluster.own_network(), pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name, value in cluster.ENV.items():
            patch.setenv(name, value)
        import ray.cluster_utils

        import torpor.pool

        nodes = ray.cluster_utils.Cluster()
        site = SimpleNamespace(ray=ray, module=torpor.pool, pool=torpor.pool.Pool(), fuse=cluster.Fuse())
        site.taps = {name: cluster.Tap(stack.enter_context(running(tier)), site.fuse) for name in NAMES}
        site.clients = {name: tap.daemon.client for name, tap in site.taps.items()}
        if tier != "stand_in":
            guests.need_template(site.taps["a"].daemon.cli)
        stack.callback(nodes.shutdown)

        def join(name):
            patch.setenv("TORPOR_SOCKET", site.taps[name].server_address)
            options = dict(num_cpus=2, object_store_memory=100 << 20, include_dashboard=False)
            return nodes.add_node(labels={"torpor": name}, **options)

        site.join, site.remove, site.nodes = join, nodes.remove_node, {name: join(name) for name in NAMES}
        ray.init(address=nodes.address, log_to_driver=False)
        stack.callback(ray.shutdown)
        yield site


@pytest.fixture
def pool(site):
    yield site.pool
    for name in NAMES:
        site.pool.undrain(name)
    for handle in site.pool.list():
        handle.kill()
    assert copies(site) == []


def copies(site):
    return [(name, copy) for name, client in site.clients.items() for copy in client.list()]


def test_a_template_is_copied_on_first_use_and_sandboxes_spread_out(site, pool):
    with pool.create(host="a") as origin:
        origin.write_file("note", "prepared")
        origin.snapshot("prepared")
    made = [pool.create("prepared", metadata={"job": "1"}) for _ in range(9)]
    assert {handle.read_file("note") for handle in made} == {b"prepared"}
    counts = Counter(handle.host for handle in made)
    assert len(counts) >= 2 and max(counts.values()) <= 5
    assert [host.sandboxes for host in pool.hosts()] == [counts[name] for name in NAMES]
    assert made[0].inspect().metadata == {"job": "1"}

    pool.remove_template("prepared")
    with pytest.raises(NotFoundError, match="no host has a template"):
        pool.create("prepared")
    with pytest.raises(NotFoundError, match="missing"):
        made[0].read_file("missing")


def test_a_handle_follows_its_sandbox_and_forks_have_their_own(site, pool):
    stale = pool.create(host="a")
    stale.exec("echo parent >note")
    for host in ("b", "c", "a", "b"):
        pool.get(stale.id).move(host)
    (fork,) = stale.fork()
    fork.exec("echo fork >note")
    fork.move("c")
    assert [each.exec("cat note").stdout for each in (stale, fork)] == ["parent\n", "fork\n"]
    assert {each.id: each.host for each in pool.list()} == {stale.id: "b", fork.id: "c"}
    assert stale.inspect().id == stale.id

    # An operator's own fork inherits the pool's labels.
    (local,) = site.clients["b"].fork(site.clients["b"].list()[0].id)
    assert pool.drain("b") == 2
    assert {each.id for each in pool.list()} == {stale.id, fork.id, local.id}


def test_a_hundred_episodes_run_while_a_host_is_drained(site, pool):
    @site.ray.remote
    def episode(handle, number):
        with handle:
            for step in range(3):
                handle.exec(f"echo {number}.{step} >>log")
                handle.pause()
            return handle.read_file("log").decode(), handle.host

    def begin(number):
        handle = pool.create()
        handle.exec(f"echo {number} >log")
        handle.pause()
        return handle

    first = [begin(number) for number in range(50)]
    assert {handle.host for handle in first} == set(NAMES)
    # These are handed out only after the drain, so some must be moved however the race goes.
    late = [number for number, handle in enumerate(first) if handle.host == "b"][:3]
    results = {
        number: episode.remote(handle, number) for number, handle in enumerate(first) if number not in late
    }
    assert pool.drain("b") >= len(late)
    assert site.clients["b"].list() == []
    results |= {number: episode.remote(first[number], number) for number in late}
    results |= {number: episode.remote(begin(number), number) for number in range(50, 100)}
    for number in range(100):
        log, host = site.ray.get(results[number])
        assert log.split() == [str(number), *(f"{number}.{step}" for step in range(3))]
        assert host != "b" or (number < 50 and number not in late)


def test_a_drain_with_nowhere_to_go_loses_nothing(site, pool):
    handle = pool.create(host="a")
    handle.snapshot("only-here")
    pool.drain("b"), pool.drain("c")
    with pytest.raises(Error, match="is open"):
        pool.drain("a")
    with pytest.raises(NoRoomError):
        pool.create()
    assert handle.exec("echo here").stdout == "here\n"
    pool.undrain("c")
    assert pool.drain("a") == 1
    assert site.clients["c"].template("only-here")
    pool.remove_template("only-here")


@pytest.mark.parametrize("victim", ["actor", "other actor", "daemon"])
def test_a_move_that_is_cut_anywhere_leaves_one_usable_copy(site, pool, victim):
    def blow(tap):
        if victim == "daemon":
            tap.daemon.process.kill()
            tap.daemon.process.wait()
            tap.daemon.start()
        else:
            other = next(site.taps[name] for name in "ab" if site.taps[name] is not tap)
            (tap if victim == "actor" else other).kill_actor()

    with pool.create(host="a") as handle:
        handle.move("b")
        from torpor.pool._agent import cluster as view

        site.fuse.blow = blow
        for point in itertools.count():
            handle.exec(f"echo {point} >>log")
            handle.pause()
            site.fuse.left = point
            with contextlib.suppress(Error):
                view.call(handle.host, "move", handle.id, "a" if handle.host == "b" else "b")
            was_cut, site.fuse.left = site.fuse.left is None, None
            usable = [copy for _, copy in copies(site) if "torpor.pool.move" not in copy.metadata]
            assert len(usable) <= 1, point
            assert handle.read_file("log").split() == [b"%d" % each for each in range(point + 1)]
            until(lambda: view.survey("tidy") and len(copies(site)) == 1)
            assert [(host, "torpor.pool.move" in copy.metadata) for host, copy in copies(site)] == [
                (handle.host, False)
            ]
            if not was_cut:
                break
        assert point >= 14


def test_a_dead_actor_loses_nothing(site, pool):
    handle = pool.create(host="c")
    pool.drain("b")
    handle.exec("kept=yes", session="s")
    for name in "bc":
        site.taps[name].kill_actor()
    assert handle.inspect().state == "running"
    assert handle.exec("echo $kept", session="s").stdout == "yes\n"
    assert [host.name for host in pool.hosts() if host.is_drained] == ["b"]

    site.fuse.left, site.fuse.blow = 1, cluster.Tap.kill_actor
    with pytest.raises(TransportError, match="may have taken effect"):
        handle.exec("echo once >>log")
    assert handle.read_file("log") == b"once\n"


def test_a_driver_may_leave_and_come_back(site, pool):
    handle, address = pool.create(), site.ray.get_runtime_context().gcs_address
    site.ray.shutdown()
    site.ray.init(address=address, log_to_driver=False)
    assert handle.exec("echo here").stdout == "here\n"


def test_a_dead_node_fails_its_own_sandboxes_until_it_is_back(site, pool):
    lost, moved, other = pool.create(host="c"), pool.create(host="c"), pool.create(host="a")
    lost.exec("echo kept >note")
    pool.get(moved.id).move("b")
    site.remove(site.nodes["c"], allow_graceful=False)
    # A worker outlives its raylet by a moment.
    with contextlib.suppress(ProcessLookupError):
        site.taps["c"].kill_actor()
    with pytest.raises(site.module.HostDownError, match=f"{lost.id}: the host c is not in the cluster"):
        lost.exec("true")
    assert [each.exec("echo up").stdout for each in (moved, other)] == ["up\n"] * 2
    assert "c" not in {pool.create().host for _ in range(6)}
    site.nodes["c"] = site.join("c")
    assert lost.exec("cat note").stdout == "kept\n"


def test_rays_other_losses_count_as_a_lost_host(monkeypatch):
    from ray.exceptions import ObjectLostError, OutOfMemoryError

    from torpor.pool import _cluster

    cluster = _cluster.Cluster(object)
    monkeypatch.setattr(cluster, "_recover", _cluster.Unanswered)
    for loss in (OutOfMemoryError("the node is nearly full"), ObjectLostError("00", None, "")):

        def get(_, loss=loss):
            raise loss

        monkeypatch.setattr(_cluster.ray, "get", get)
        with pytest.raises(_cluster.TransportError):
            cluster.finish("a", None)
