#!/usr/bin/env python3
"""A very small agent. It runs each shell command that its model gives, until the model says `done`.

It knows nothing of torpor, and finds its model as OpenAI's SDK does.
"""

import json
import os
import subprocess
import sys
from urllib.request import Request, urlopen


def ask(messages: list[dict[str, str]]) -> str:
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    body = json.dumps({"model": "example", "messages": messages}).encode()
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)) as reply:
        return str(json.load(reply)["choices"][0]["message"]["content"])


def main() -> None:
    messages = [{"role": "user", "content": " ".join(sys.argv[1:])}]
    while (command := ask(messages)) != "done":
        output = subprocess.run(["bash", "-c", command], capture_output=True, text=True).stdout
        print(f"$ {command}\n{output}", end="", flush=True)
        messages += [{"role": "assistant", "content": command}, {"role": "user", "content": output}]


if __name__ == "__main__":
    main()
