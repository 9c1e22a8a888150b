import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from torpor import BadRequestError, Model, NotFoundError, Secret


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        has_key = self.headers["Authorization"] == "Bearer sk-from-python"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({**asked, "has_key": has_key, "usage": {"output_tokens": 2}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_a_sandbox_calls_a_model_and_keeps_the_call(daemon, url):
    client = daemon.client
    assert client.add_model("gpt-4.1", url, key="sk-from-python") == Model("gpt-4.1", url, "openai", True)
    secret = client.add_secret("TOKEN", "ghp_from_python", hosts=["Git.example.com"])
    assert client.secrets() == [Secret("TOKEN", ["git.example.com"], secret.placeholder)]
    id = client.create(gateway={"models": ["gpt-4.1"], "secrets": ["TOKEN"]}).id
    assert client.exec(id, "echo $TOKEN").stdout.strip() == secret.placeholder
    assert client.set_gateway(id, keep_calls=1, deny=["*"]).gateway["models"] == ["gpt-4.1"]

    reply = json.loads(client.exec(id, """curl -sS -d '{"n": 1}' $OPENAI_BASE_URL/responses""").stdout)
    (call,) = client.calls(id, bodies=True)
    assert (call.request, call.reply, call.output_tokens, reply["has_key"]) == ({"n": 1}, reply, 2, True)
    assert client.calls(id)[0].reply is None and call.has_checkpoint
    assert client.fork(id, call=1)[0].parent == client.rollback(id, call=1).id
    with pytest.raises(NotFoundError, match="no checkpoint of call 9"):
        client.fork(id, call=9)

    client.remove_model("gpt-4.1")
    client.remove_secret("TOKEN")
    assert client.models() == client.secrets() == []
    with pytest.raises(BadRequestError, match="there is no model"):
        client.create(gateway={"models": ["gpt-4.1"]})
