"""The tiers that the Python tests run on, as the Rust suite names them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

TIERS = ["stand_in", "qemu", "real"]


def vmm_of(tier):
    """Gives the value for --vmm, or skips the test."""
    if tier == "stand_in":
        return "sim"
    variable, name = (
        ("QEMU", "qemu-system-x86_64") if tier == "qemu" else ("CLOUD_HYPERVISOR", "cloud-hypervisor")
    )
    vmm = os.environ.get(variable) or shutil.which(name)
    if not vmm:
        pytest.skip(f"no {name} in ${variable} or on PATH")
    if not (os.environ.get("TORPOR_TEST_KERNEL") and os.environ.get("TORPOR_TEST_ROOT")):
        pytest.skip("no Linux guest; scripts/test and scripts/lab provide one")
    if tier == "real" and (not os.access("/dev/kvm", os.W_OK) or Path("/sys/module/kvm_pvm").exists()):
        pytest.skip(f"this host cannot boot Linux on {name}; scripts/lab can")
    return vmm


def borrow_template(tier, state):
    """Gives a new state directory the template that the Rust suite built in this run, if it did."""
    built = Path(os.environ.get("TORPOR_TEST_SHARED", os.devnull)) / f"templates-{tier}-debian"
    if built.is_dir():
        state.mkdir()
        subprocess.run(["cp", "-al", built, state / "templates"], check=True)


def need_template(cli):
    """Builds the default template unless it is there. `cli` runs torpor, and gives its output."""
    if "default" not in cli("template", "ls"):
        kernel, root = os.environ["TORPOR_TEST_KERNEL"], os.environ["TORPOR_TEST_ROOT"]
        cli("template", "build", "--kernel", kernel, "--root", root, "--memory", "256M")
