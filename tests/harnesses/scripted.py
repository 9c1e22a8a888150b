"""A model on the loopback. It has its agent's shell tool run `uname`, and repeats what that printed."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

#: Each harness's shell tool, and the argument that it takes.
TOOLS = {"bash": "command", "execute": "command", "exec_command": "cmd"}
COMMAND = "echo kernel-$(uname)-$(cat /dev/torpor-id)"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.add(self.headers["Authorization"])
        self.server.think()
        history = request.get("messages") or request["input"]
        results = [item for item in history if item.get("role") == "tool" or "output" in item]
        names = [tool.get("function", tool).get("name") for tool in request.get("tools", [])]
        tool = next((name for name in names if name in TOOLS), None)
        text, call = str(results and results[-1].get("content", results[-1].get("output"))), None
        if not tool:
            # The example agent takes a command as text.
            text = "echo 42 >/tmp/answer" if len(history) == 1 else "done"
        elif not results:
            call = COMMAND
        elif "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT" in str(history):
            call = f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo 42 >/tmp/answer; {COMMAND}"
        function = call and {"name": tool, "arguments": json.dumps({TOOLS[tool]: call})}
        reply = (chat if "messages" in request else response)(text, function, f"call_{len(results)}")
        body = json.dumps({"id": "reply", "model": request["model"], **reply}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def chat(text, function, id):
    message = (
        {"tool_calls": [{"id": id, "type": "function", "function": function}]}
        if function
        else {"content": text}
    )
    choice = {
        "index": 0,
        "finish_reason": "tool_calls" if function else "stop",
        "message": {"role": "assistant", **message},
    }
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


def response(text, function, id):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = (
        {"type": "function_call", "call_id": id, **function}
        if function
        else {"type": "message", "role": "assistant", "content": content}
    )
    return {
        "object": "response",
        "created_at": 0,
        "status": "completed",
        "output": [{"id": id, "status": "completed", **item}],
    }


class Model(ThreadingHTTPServer):
    def __init__(self, think):
        super().__init__(("127.0.0.1", 0), Handler)
        self.think, self.keys, self.url = think, set(), f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
