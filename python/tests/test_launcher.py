import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import running

TESTS = Path(__file__).parent
CONFIG = "sandbox:\n  total_count: 1\n"


@pytest.fixture
def launch(tmp_path):
    def launch(socket, config, *arguments, program=("-m", "torpor.bench")):
        (tmp_path / "bench.yaml").write_bytes(config.encode())
        path = f"{TESTS.parent / 'src'}:{TESTS / 'mock_bench'}"
        return subprocess.run(
            [sys.executable, *program, "--config", "bench.yaml", *arguments],
            env={**os.environ, "PYTHONPATH": path, "TORPOR_SOCKET": socket},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return launch


def report(dir):
    (path,) = dir.glob("run_*-*/report.json")
    return json.loads(path.read_text())


def test_a_trial_as_the_sweep_driver_starts_it_writes_into_a_stamped_directory(daemon, launch, tmp_path):
    untidy = "\ufeff" + (CONFIG + "\ntorpor:\n  template: other\n").replace("\n", "\r\n")
    done = launch(daemon.socket, untidy, "--provider", "torpor", "--no-vm-monitor", "-n", "2", "-o", "out")
    assert done.returncode == 0, done.stderr
    written = report(tmp_path / "out")
    assert written["monitor"] == "false"
    assert [sizes["disk_bytes"] > 0 for sizes in written["sizes"]] == [True, True]
    assert daemon.states() == {}


def test_the_benchs_flags_reach_it_and_its_monitor_runs(daemon, launch, tmp_path):
    flags = ["--workflow-type", "coding", "--scenario", "web", "--vm-monitor", "true"]
    done = launch(daemon.socket, CONFIG, *flags)
    assert done.returncode == 0, done.stderr
    written = report(tmp_path / "results")
    assert (written["chosen"], written["monitor"]) == (["coding", "web"], "true")
    assert list(tmp_path.glob("results/*/vms.json"))


def test_a_sharded_sweeps_monitor_knows_each_vmm_by_its_sandbox(daemon, launch, tmp_path):
    for name, module in [("torpor-bench", "launcher"), ("torpor-sweep", "sweep")]:
        (tmp_path / name).write_text(
            f"#!{sys.executable}\nfrom torpor.bench.{module} import main\nexit(main())"
        )
        (tmp_path / name).chmod(0o700)
    done = launch(daemon.socket, CONFIG, program=["torpor-sweep"])
    assert done.returncode == 0, done.stderr
    (sandbox,) = daemon.client.list()
    seen = json.loads((tmp_path / "vms.json").read_text())
    # The stand-in is no VMM, and must not be counted as one.
    assert seen.get(sandbox.id) == (None if daemon.vmm == "sim" else sandbox.vmm_pid)


def test_cleanup_finds_what_an_earlier_process_left(daemon, launch):
    assert launch(daemon.socket, CONFIG, "--create-only").returncode == 0
    assert len(daemon.states()) == 1
    assert launch(daemon.socket, CONFIG, "--cleanup").returncode == 0
    assert daemon.states() == {}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("sandbox: [", "cannot use bench.yaml: while parsing"),
        (CONFIG + "torpor:\n  sokcet: a\n", "cannot use bench.yaml: torpor.sokcet is not a setting"),
        (CONFIG + "torpor:\n  socket: absent.sock\n", "cannot reach the daemon at absent.sock"),
        (CONFIG + "torpor:\n  template: missing\n", "no sandbox became ready"),
    ],
)
def test_a_run_that_cannot_work_fails_with_its_cause(daemon, launch, config, words):
    done = launch(daemon.socket, config)
    assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr, done.stderr
    assert daemon.states() == {}


def test_a_trajectory_with_a_bom_reaches_the_bench_and_a_broken_one_stops_the_run(daemon, launch, tmp_path):
    config, clean = CONFIG + "replay:\n  trajectory_dir: in\n", {"trajectory": [{"action": "ls"}]}
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.replay.json").write_text(json.dumps(clean), encoding="utf-8-sig")
    (tmp_path / "in/b.replay.json").write_text(json.dumps(clean), encoding="utf-8")
    assert launch(daemon.socket, config).returncode == 0
    assert report(tmp_path / "results")["trajectories"] == [clean, clean]

    (tmp_path / "in/a.replay.json").write_text("{")
    (tmp_path / "in/b.replay.json").write_text('{"trajectory": [{"action": "ls", "delay_time": "1,5"}]}')
    done = launch(daemon.socket, config, "--create-only")
    assert "a.replay.json: Expecting" in done.stderr and "b.replay.json: trajectory[0] needs" in done.stderr
    assert done.returncode == 1 and daemon.states() == {}
    assert launch(daemon.socket, config, "--cleanup").returncode == 0


def test_the_benchs_cube_provider_gets_sizes_from_cubes_files(launch, tmp_path):
    paused, unknown = "a" * 32, "b" * 32
    snapshot = tmp_path / "pausevm" / paused
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot / "memory-ranges").write_bytes(os.urandom(1 << 20))
    dirs = {"pause_dir": "pausevm", "snapshot_dir": "snapshots", "storage_dir": "storage"}
    cube = "".join(f'{key} = "{tmp_path / name}"\n' for key, name in dirs.items())
    with running(config=f"[cube]\n{cube}") as daemon:
        config = CONFIG + f"cubesandbox:\n  ids: [{paused}, {unknown}]\n"
        done = launch(daemon.socket, config, "--provider", "cubesandbox")
    assert done.returncode == 0, done.stderr
    assert f"cube paused {paused}" in done.stdout and f"cube resumed {paused}" in done.stdout
    found, missing = report(tmp_path / "results")["sizes"]
    assert (found["logical_bytes"], found["files"], found["generations"]) == ((1 << 20) + 2, 2, 1)
    assert missing is None and f"no pause snapshot or volume for {unknown}" in done.stdout
