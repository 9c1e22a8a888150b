"""A mock of the bench's sweep, with one trial of one shard, whose monitor is the driver's."""

import argparse
import subprocess

from . import oversub_shards


def main(argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("--bench-core-bin", nargs="+")
    parser.add_argument("--provider")
    parser.add_argument("--config")
    given = parser.parse_args(argv)
    shard = ["--config", given.config, "--provider", given.provider, "--scenario", "any", "--create-only"]
    subprocess.run([*given.bench_core_bin, *shard], check=True)
    vmm_type = oversub_shards.provider_vmm_type(given.provider)
    return subprocess.run(["vm-monitor", "--vmm", vmm_type, "--log-dir", "."]).returncode
