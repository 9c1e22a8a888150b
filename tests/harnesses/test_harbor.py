"""Jobs under Harbor's own command."""

import json
import re
from pathlib import Path

import manual
import pytest
from jobs import SMALL, rewards, task, trials

FETCH = "curl -s -o /dev/null -w %{http_code}"


def test_a_trial_gets_its_dockerfile_and_leaves_its_logs(daemon):
    solution = "tr a-z A-Z <input >output; echo solved; cd /logs/agent"
    solution += "; mkdir d; echo kept >d/f; ln -s d/f in; ln -s /etc/passwd out"
    task("upper", solution, "grep TEXT /app/output", "WORKDIR /app\nCOPY input .", files={"input": "text"})
    manual.shell("Harbor")
    dir, reward = trials()["upper"]
    assert reward == 1
    assert [(dir / name).read_text() for name in ["agent/oracle.txt", "agent/in"]] == ["solved\n", "kept\n"]
    assert not (dir / "agent/out").is_symlink() and "TEXT" in (dir / "verifier/test-stdout.txt").read_text()


@pytest.mark.long
@pytest.mark.parametrize("heading", ["Harbor", "Harbor on e2b"], ids=["own", "e2b"])
def test_a_job_of_different_tasks_gets_the_right_rewards(daemon, heading):
    serve = "setsid python3 -m http.server 8000 &>/dev/null & until curl -s localhost:8000; do sleep 1; done"
    task("right", "echo 42 >/tmp/answer", "grep 42 /tmp/answer")
    task("wrong", "echo 41 >/tmp/answer", "grep 42 /tmp/answer")
    task("crashes", "exit 3; echo 42 >/tmp/answer", "grep 42 /tmp/answer")
    task("server", serve, "curl -f localhost:8000")
    task(
        "git",
        "git init -q /r; git -C /r -c user.name=a -c user.email=a@b commit --allow-empty -m one",
        "git -C /r log | grep one",
    )
    task(
        "built",
        "greet >/tmp/answer",
        "grep 'hello there' /tmp/answer",
        "ENV WHO=there\nCOPY greet /usr/local/bin/\nRUN chmod +x /usr/local/bin/greet",
        files={"greet": "echo hello $WHO"},
    )
    task("user", "id -un >/tmp/answer", "grep -x user /tmp/answer", more='[agent]\nuser = "user"')
    task(
        "image",
        "cp given /tmp/answer",
        "grep uploaded /tmp/answer",
        None,
        SMALL + 'docker_image = "default"\nworkdir = "/srv"',
        files={"given": "uploaded"},
    )
    task(
        "size",
        "true",
        "test $(nproc) = 2 && grep -E 'MemTotal: +3[0-9]{5} ' /proc/meminfo",
        environment="cpus = 2\nmemory_mb = 384",
    )
    task(
        "offline",
        "true",
        f"! {FETCH} --fail -m 20 http://example.org",
        environment=SMALL + 'network_mode = "no-network"',
    )
    # Nothing can be reached from this namespace, so a host that is allowed gives 502.
    allowed = f"test $({FETCH} http://example.org) = 502 && test $({FETCH} http://example.com) = 403"
    task(
        "allowlist",
        "true",
        allowed,
        environment=SMALL + 'network_mode = "allowlist"\nallowed_hosts = ["example.org"]',
    )
    task(
        "phases",
        f"{FETCH} http://example.org >/tmp/answer",
        f"grep 403 /tmp/answer && {allowed}",
        environment=SMALL + 'network_mode = "allowlist"\nallowed_hosts = ["example.org"]',
        more='[agent]\nnetwork_mode = "no-network"',
    )
    manual.shell(heading)
    assert rewards() == {
        path.name: int(path.name not in ("wrong", "crashes")) for path in Path("tasks").iterdir()
    }


@pytest.mark.long
def test_an_agent_inside_sleeps_and_never_has_the_key(model):
    task("answer", "", "grep 42 /tmp/answer")
    Path("key").write_text("the-real-key")
    manual.shell(
        "Harbor",
        1,
        AGENT="example_agent:Agent",
        MODEL="openai/scripted",
        PYTHONPATH=str(Path(__file__).parent),
    )
    dir, reward = trials()["answer"]
    assert (reward, model.keys) == (1, {"Bearer the-real-key"})
    assert "OPENAI_API_KEY=unused" in (dir / "agent/env").read_text()


@pytest.mark.long
def test_a_mount_keeps_its_mode_and_an_option_overrides_the_task(daemon):
    daemon.cli("volume", "create", "data")
    files = Path(json.loads(daemon.cli("volume", "inspect", "data"))["path"])
    files.chmod(0o750)
    Path("Dockerfile").write_text("FROM default\nENV WORD=given\n")
    task("mounts", "echo $WORD >/data/word", "true", None, SMALL + 'docker_image = "default"')
    command = (
        "harbor run --path tasks --agent oracle --env torpor.harbor:Environment --ek dockerfile=Dockerfile"
    )
    manual.run(*command.split(), "--mounts", '[{"type": "volume", "source": "data", "target": "/data"}]')
    assert (files.stat().st_mode & 0o7777, (files / "word").read_text()) == (0o750, "given\n")


@pytest.mark.long
def test_what_cannot_run_is_refused_by_name(daemon):
    task("broken", "", "true", "RUN exit 7")
    task("several", "", "true", files={"docker-compose.yaml": "services: {db: {image: redis}}"})
    manual.shell("Harbor")
    assert "exited with status 7" in rewards()["broken"]
    assert re.search("does not support .*docker-compose.yaml", rewards()["several"])
