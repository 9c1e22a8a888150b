#!/usr/bin/env python3
"""A scripted model that speaks OpenAI's chat API on the loopback, for trying the gateway with no key.

It thinks for a while, and then gives the next shell command of a fixed plan. It picks a number at random,
so two forks of one agent go different ways.
"""

import argparse
import json
import random
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PLAN = [
    "uname -r",
    "echo {number} >number; cat number",
    "echo $(($(cat number) ** 2))",
    "done",
]


class Model(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    # The head and the body then leave together.
    wbufsize = -1
    think = 0.0

    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        time.sleep(self.think)
        turn = sum(message["role"] == "assistant" for message in messages)
        text = PLAN[min(turn, len(PLAN) - 1)].format(number=random.randrange(2, 1000))
        words = sum(len(message["content"].split()) for message in messages)
        reply = {
            "choices": [{"message": {"role": "assistant", "content": text}}],
            "usage": {"prompt_tokens": words, "completion_tokens": len(text.split())},
        }
        body = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8099)
    parser.add_argument("--think", type=float, default=5, help="seconds for each reply")
    options = parser.parse_args()
    Model.think = options.think
    ThreadingHTTPServer(("127.0.0.1", options.port), Model).serve_forever()


if __name__ == "__main__":
    main()
