"""The parts that measure the gateway: what it adds to a call, and how agents fare that sleep in theirs."""

import json
import shlex
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

from .bench import GIB, Bench, Result
from .daemon import Daemon, Sandbox
from .wire import read_directly
from .workload import timed

THINK_S, TURNS, AGENTS = 10, 4, 8
PIECE = bytes(1 << 20)
# It runs in the stand-in, and calls the model in turn directly and through the gateway.
CALLER = """
import http.client, json, os, sys, time, urllib.parse
proxy, base = urllib.parse.urlsplit(os.environ["http_proxy"]).netloc, os.environ["OPENAI_BASE_URL"]
ways = {"direct": (sys.argv[1], "/now"), "torpor": (proxy, base + "/now")}
kept = {name: http.client.HTTPConnection(address) for name, (address, _) in ways.items()}
times = {name: {"call_ms": [], "first_call_ms": []} for name in ways}
for _ in range(1000):
    for name, (address, url) in ways.items():
        fresh = http.client.HTTPConnection(address)
        for key, connection in ("call_ms", kept[name]), ("first_call_ms", fresh):
            start = time.perf_counter()
            connection.request("POST", url, bytes(4096))
            assert len(connection.getresponse().read()) == 4096
            times[name][key].append((time.perf_counter() - start) * 1e3)
        fresh.close()
print(json.dumps(times))
"""
# Each reply is the request and one more word, so the last one shows that all were exact.
AGENT = """
said=$(cat /dev/torpor-id)
for _ in $(seq {turns}); do said=$(curl -sS -d "$said" $OPENAI_BASE_URL/think); done
test "$said" = "$(cat /dev/torpor-id){words}"
"""


class Model(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/think":
            time.sleep(THINK_S)
            body += b" more"
        self.reply([body])

    def do_GET(self) -> None:
        self.reply([PIECE] * (GIB // len(PIECE)))

    def reply(self, pieces: list[bytes]) -> None:
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send_response(200)
        self.send_header("Content-Length", str(sum(map(len, pieces))))
        self.end_headers()
        self.wfile.writelines(pieces)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


@contextmanager
def serving(daemon: Daemon) -> Iterator[str]:
    """Gives the address of a scripted model, which the daemon knows as `scripted`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        daemon.api.call("PUT", "/v1/models/scripted", {"url": f"http://{address}", "key": "sk-benchmark"})
        try:
            yield address
        finally:
            server.shutdown()


def with_model(daemon: Daemon, idle_ttl_s: float = 0) -> Sandbox:
    return Sandbox(daemon, gateway={"models": ["scripted"]}, idle_ttl_s=idle_ttl_s)


def gateway(bench: Bench) -> Result:
    """On the stand-in. The channel's own throughput is that of reading a file through the agent."""
    daemon = Daemon(bench.setup, "sim")
    try:
        with serving(daemon) as address:
            sandbox = with_model(daemon)
            times = json.loads(sandbox.run(shlex.join([sys.executable, "-c", CALLER, address])))
            sandbox.run(f"truncate -s {GIB} large; cat large >/dev/null")
            vsock = Path(sandbox.created["console_socket"]).with_name("vsock.sock")
            ways = [
                lambda: read_directly(vsock, "large"),
                lambda: sandbox.run("curl -fsS -o /dev/null $OPENAI_BASE_URL/large"),
            ]
            rounds = [[1024e3 / timed(way) for way in ways] for _ in range(bench.rounds)]
    finally:
        daemon.close()
    result: Result = {name: {key: median(all) for key, all in own.items()} for name, own in times.items()}
    for key in ("call", "first_call"):
        pairs = zip(times["torpor"][f"{key}_ms"], times["direct"][f"{key}_ms"], strict=True)
        result["torpor"][f"added_{key}_ms"] = median(ours - direct for ours, direct in pairs)
    for name, speeds in zip(("direct", "torpor"), zip(*rounds, strict=True), strict=True):
        result[name]["mib_per_s"] = median(speeds)
    return result


def agents(bench: Bench) -> Result:
    """Eight agents in Debian guests, with room for all and with room for two, and then one with a TTL."""
    daemon, result = Daemon(bench.setup, bench.linux_vmm), {}
    try:
        daemon.build_debian("256M")
        with serving(daemon):
            result["roomy"] = crowd(daemon)
            alone = with_model(daemon, idle_ttl_s=1)
            run_agent(alone)
            calls = daemon.api.call("GET", f"{alone.route}/calls")
            result["alone"] = {key: median(call[key] for call in calls) for key in ("asleep_s", "duration_s")}
            alone.kill()
            daemon.stop()
            budget = str(int(2 * result["roomy"]["charged_bytes"]))
            daemon = Daemon(bench.setup, bench.linux_vmm, daemon.dir, budget=budget)
            result["cramped"] = crowd(daemon)
    finally:
        daemon.close()
    return result


def run_agent(sandbox: Sandbox) -> None:
    sandbox.run(AGENT.format(turns=TURNS, words=" more" * TURNS))


def crowd(daemon: Daemon) -> Result:
    """The sandboxes are paused at the start. The charge is the median of those that are running."""
    sandboxes, charges, most_awake = [], [], 0
    for _ in range(AGENTS):
        sandboxes.append(with_model(daemon))
        sandboxes[-1].pause()
    start = time.perf_counter()
    with ThreadPoolExecutor(AGENTS) as pool:
        runs = [pool.submit(run_agent, sandbox) for sandbox in sandboxes]
        while not all(run.done() for run in runs):
            awake = [view for view in daemon.api.call("GET", "/v1/sandboxes") if view["vmm_pid"]]
            charges += [view["charged_bytes"] for view in awake]
            most_awake = max(most_awake, len(awake))
            time.sleep(0.05)
    took = time.perf_counter() - start
    for run, sandbox in zip(runs, sandboxes, strict=True):
        run.result()
        sandbox.kill()
    return {"run_s": took, "most_awake": most_awake, "charged_bytes": median(charges)}
