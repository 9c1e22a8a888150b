# shellcheck shell=bash
# Which Rust tests a run leaves out, and why. A test fails if the machine lacks something that it needs, so those
# that cannot run here are not started.

# Tests that mount file systems, make network namespaces, or give VMMs or files to other users.
needs_root='^(builds::(differential|network)|confinement|containers::differential|durability::(full_host|writers)|full_disk|network)::'
needs_root+='|^gateway::(branches|clients|models|readme|rules|secrets|sleep)::'
needs_root+='|^volumes::(lasting|sharing)::|_as_root$'
needs_root+='|a_full_disk_refuses_early|snapshots_leave_the_room|the_internet_can_be_asked_for|state_directory_in_ram'
needs_root+='|where_rhel_keeps_it|when_kvm_comes_late|limit_on_links|a_failed_snapshot_leaves_the_vm_running'
needs_root+='|follows_a_cgroup|data_wakes_a_guest|the_third_layout_shares|reflinks_agree|_on_xfs|_on_ext4'
# Sweeps on QEMU that the stand-in also runs in full, and tests that also run at a smaller size.
long_sweeps='^builds::differential::|^crashes::(layered::)?qemu::|^full_disk::qemu::|^overcommit::in_full::'

# Succeeds if the VMM that the variable named $1 gives, or else the program $2, is installed and can run here.
can_run() {
    local vmm scratch report
    vmm=$(command -v "${!1:-$2}") || return
    scratch=$(mktemp -d)
    report=$("$TORPOR" doctor --config /dev/null --vmm "$vmm" --state-dir "$scratch" --socket "$scratch/none")
    rm -rf "$scratch"
    # Any other fault should fail the tests.
    ! grep -qE 'has no nested state|KVM is not usable' <<<"$report"
}

# Adds the tests that match the regular expression $1 to `left_out`, and the reason $2 to `reasons`.
leave_out() {
    left_out+="|$1"
    reasons+=("$2")
}

# Sets `left_out` and `reasons`. With `all` for $1, the long sweeps run too.
select_tests() {
    left_out=make_a_fixture reasons=()
    [[ $1 == all ]] || leave_out "$long_sweeps" "the long sweeps on QEMU; scripts/test --all runs them"
    [[ -n ${TORPOR_TEST_KERNEL:-} ]] || leave_out ::qemu:: "the qemu tier, which needs an x86-64 machine with apt-get"
    can_run CLOUD_HYPERVISOR cloud-hypervisor ||
        leave_out ::real:: "the real tier, since no cloud-hypervisor can run here; see scripts/lab"
    can_run CUBE_HYPERVISOR cube-hypervisor ||
        leave_out ::real_cube:: "the real_cube tier, since no cube-hypervisor can run here; see scripts/lab"
    [[ -n ${TORPOR_TEST_CGROUP:-} ]] ||
        leave_out a_vmm_has_limits "the test of a VMM's limits, which needs a cgroup v2 in \$TORPOR_TEST_CGROUP"
    unshare --mount --net true 2>/dev/null || leave_out "$needs_root" "the tests that need root"
}
