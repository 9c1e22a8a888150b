"""A mock of the bench's monitor, which takes one sample."""

import argparse
import contextlib
import json
from pathlib import Path


class FirecrackerMonitor:
    def sample(self):
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if any(name in (process / "comm").read_text() for name in self.get_process_names()):
                    yield self.extract_vm_id(int(process.name), ""), int(process.name)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--vmm", choices=["firecracker"])
    parser.add_argument("--log-dir", type=Path)
    (parser.parse_args().log_dir / "vms.json").write_text(json.dumps(dict(FirecrackerMonitor().sample())))
