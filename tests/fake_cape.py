"""A `cape` command for tests, with its controller and its one node: `fake_cape.py POOL VERB ...`.

Everything is kept in the directory POOL:

    token              the one that the controller takes
    calls              each call's argv, as a line of JSON
    fault.VERB         what goes wrong with every such call
    faults.VERB        what goes wrong with the next ones, a line for each
    queue              while it exists, requests stay QUEUED
    req-N/state        the request's state, which a test may overwrite

A task id that is the name of a fault brings that fault to its own `run`.
"""

import argparse
import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

POOL = Path(sys.argv[1])
ARGV = sys.argv[2:]
FINAL = {"COMPLETED", "FAILED", "CANCELLED", "EXPIRED", "LOST", "INFEASIBLE"}


def matching(pattern):
    def check(text):
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(text)
        return text

    return check


def parse():
    parser = argparse.ArgumentParser(prog="cape", allow_abbrev=False)
    verbs = parser.add_subparsers(dest="verb", required=True)
    for name in ["run", "status", "logs", "cancel"]:
        verb = verbs.add_parser(name, allow_abbrev=False)
        verb.add_argument("--controller-url", required=True)
        verb.add_argument("--token", required=True)
        if name != "run":
            verb.add_argument("id", type=matching(r"req-\d{6,}"))
    verbs.choices["cancel"].add_argument("--reason")
    run = verbs.choices["run"]
    for flag in ["--pool", "--user", "--task-id"]:
        run.add_argument(flag, required=True)
    for flag in ["--gpus", "--cpu-cores", "--memory-gb", "--max-duration-seconds"]:
        run.add_argument(flag, type=int)
    for flag in ["--image", "--isolation-policy", "--session-key", "--cwd"]:
        run.add_argument(flag)
    run.add_argument("--runtime-adapter", choices=["apptainer", "bubblewrap", "podman", "local-process"])
    run.add_argument("--bind", action="append", default=[], type=matching(r"/[^:]*:/[^:]*(:r[ow])?"))
    run.add_argument("--env", action="append", default=[], type=matching(r"[^=]+=.*"))
    split = ARGV.index("--") if "--" in ARGV else len(ARGV)
    arguments = parser.parse_args(ARGV[:split])
    arguments.workload = ARGV[split + 1 :]
    if (arguments.verb == "run") != bool(arguments.workload):
        parser.error("run, and only run, takes a workload after --")
    return arguments


@contextlib.contextmanager
def locked():
    with open(POOL / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def put(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def refuse(status, error):
    sys.exit(json.dumps({"status": status, "error": error}))


def next_fault(verb):
    always, queued = POOL / f"fault.{verb}", POOL / f"faults.{verb}"
    with locked(), contextlib.suppress(FileNotFoundError):
        if always.exists():
            return always.read_text()
        first, _, rest = queued.read_text().partition("\n")
        put(queued, rest)
        return first
    return ""


def hang():
    """Deaf to SIGTERM, and with a child that holds its outputs open."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run(["sleep", "300"], cwd=POOL, check=False)


def run(arguments, fault):
    with locked():
        request = POOL / f"req-{len(list(POOL.glob('req-*'))) + 1:06}"
        request.mkdir()
        put(request / "state", "INFEASIBLE" if fault == "infeasible" else "QUEUED")
    if fault == "exit":
        arguments.workload = ["sh", "-c", 'echo booting; echo "no GPU for $0" >&2; exit 3', arguments.token]
    if os.fork() == 0:
        os.setsid()
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        node(request, arguments)
        os._exit(0)
    while fault == "slow" and (POOL / "fault.run").exists():
        time.sleep(0.02)
    if fault == "hang-before-id":
        hang()
    print(f"accepted for {arguments.token}" if fault == "garbage" else request.name)
    if fault == "hang-after-id":
        hang()


def node(request, arguments):
    def state():
        with contextlib.suppress(FileNotFoundError):
            return (request / "state").read_text()
        return "LOST"

    def move(to):
        with locked():
            live = state() not in FINAL
            if live:
                put(request / "state", to)
            return live

    os.chdir(POOL)
    while (POOL / "queue").exists() and state() not in FINAL:
        time.sleep(0.05)
    if not move("RUNNING"):
        return
    workload = arguments.workload
    if arguments.runtime_adapter in ["apptainer", "bubblewrap"]:
        # Mounting needs privileges, so a link stands for each bind, and the workload's text is pointed at it.
        for source, target, *_ in (bind.split(":") for bind in arguments.bind):
            link = f"/proc/{os.getpid()}/cwd/{request.name}/mounted{target.replace('/', '-')}"
            os.symlink(source, link)
            workload = [word.replace(target, link) for word in workload]
    env = {
        "PATH": f"{POOL}/bin:/usr/bin:/bin",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(arguments.gpus or 0))),
    }
    env.update(pair.split("=", 1) for pair in arguments.env)
    with open(request / "stdout", "w") as stdout, open(request / "stderr", "w") as stderr:
        child = subprocess.Popen(workload, env=env, cwd=arguments.cwd, stdout=stdout, stderr=stderr)
    while child.poll() is None:
        if state() in FINAL:
            child.terminate()
        time.sleep(0.1)
    move("FAILED" if child.returncode else "COMPLETED")


def main():
    with locked(), open(POOL / "calls", "a") as calls:
        print(json.dumps(ARGV), file=calls)
    arguments = parse()
    fault = next_fault(arguments.verb) or getattr(arguments, "task_id", "")
    if arguments.token != (POOL / "token").read_text():
        refuse(401, f"{arguments.token} is not a token")
    if fault.isdigit():
        refuse(int(fault), f"injected, for the bearer of {arguments.token}")
    if fault == "hang":
        hang()
    if arguments.verb == "run":
        return run(arguments, fault)
    request = POOL / arguments.id
    if not (request / "state").exists():
        refuse(404, "unknown request")
    with locked():
        state = (request / "state").read_text()
        if arguments.verb == "cancel" and state not in FINAL:
            state = "CANCELLED"
            put(request / "state", state)
    if arguments.verb == "logs":
        for name, stream in [("stdout", sys.stdout), ("stderr", sys.stderr)]:
            if state in FINAL and (request / name).exists():
                stream.write((request / name).read_text())
    elif fault == "garbage":
        print(f"<html>{arguments.token}</html>")
    elif fault == "stranger":
        print(json.dumps({"state": "FAILED", "request_id": "req-999999"}))
    else:
        print(json.dumps({"state": state, "request_id": arguments.id, "exit_code": None}, indent=1))
        print(f"{arguments.id}: {state}", file=sys.stderr)
    return None


main()
