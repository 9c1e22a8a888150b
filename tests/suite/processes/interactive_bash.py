"""Types commands into an interactive bash on a terminal, and prints what each did, as JSON.

The argument is a JSON list of `[command, is_interrupted]`. Once they have run, it hangs up.
"""

import contextlib
import json
import os
import pty
import re
import select
import signal
import sys
import tempfile
import time

PROMPT = re.compile(rb"<<(\d+)>>")


class Bash:
    def __init__(self):
        self.output = tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
        self.errors = tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
        self.pid, self.terminal = pty.fork()
        if self.pid == 0:
            os.dup2(self.output.fileno(), 1)
            os.dup2(self.errors.fileno(), 2)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            env = {**os.environ, "PS1": "<<$?>>", "HISTFILE": ""}
            os.execvpe("bash", ["bash", "--noediting", "--norc", "+H", "-i"], env)
        self.has_ended = False
        self.finish(0, 0, is_interrupted=False)

    def run(self, command, is_interrupted):
        starts = [os.fstat(file.fileno()).st_size for file in (self.output, self.errors)]
        os.write(self.terminal, command.encode() + b"\n")
        return self.finish(*starts, is_interrupted)

    def finish(self, output_start, errors_start, is_interrupted):
        while True:
            ended, how = os.waitpid(self.pid, os.WNOHANG)
            errors = os.pread(self.errors.fileno(), 1 << 20, errors_start)
            output = os.pread(self.output.fileno(), 1 << 20, output_start)
            if ended or PROMPT.search(errors):
                self.has_ended = bool(ended)
                code = os.waitstatus_to_exitcode(how) if ended else int(PROMPT.search(errors)[1])
                return [code if code >= 0 else 128 - code, output.decode(), errors.decode(), self.has_ended]
            if is_interrupted and b"begun" in output:
                is_interrupted = False
                os.write(self.terminal, b"\x03")
            time.sleep(0.002)
            # The terminal's echo must not fill it.
            if select.select([self.terminal], [], [], 0)[0]:
                with contextlib.suppress(OSError):
                    os.read(self.terminal, 1 << 16)


bash, results = Bash(), []
for step in json.loads(sys.argv[1]):
    if not bash.has_ended:
        results.append(bash.run(*step))
if not bash.has_ended:
    # Closing the terminal sends this signal too, but only after it has woken the reader. A bash that sees
    # the end of its input first leaves its jobs running.
    os.kill(bash.pid, signal.SIGHUP)
    # If the signal came just before bash began to read, it acts on it when that read returns.
    with contextlib.suppress(OSError):
        os.write(bash.terminal, b"\n")
    os.waitpid(bash.pid, 0)
os.close(bash.terminal)
print(json.dumps(results))
