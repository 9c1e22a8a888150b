# shellcheck shell=bash
# The lab: an emulated Debian host whose KVM can boot Linux, and the jobs that it runs.

# shellcheck source=scripts/lib/guests.sh
. scripts/lib/guests.sh

lab=$(realpath -m "${TORPOR_LAB_DIR:-${target:?source common.sh first}/lab}")

# The emulated host runs programs built here, so it takes this machine's release where it can.
debian_release() (
    # shellcheck source=/dev/null
    . /etc/os-release
    if [[ $ID == debian ]]; then echo "$VERSION_CODENAME"; else echo stable; fi
)

# Leaves the emulated host's disk, kernel and initramfs in $lab/host.
make_host() {
    need_packages qemu-system-x86 mmdebstrap debian-archive-keyring e2fsprogs
    local packages=linux-image-amd64,systemd-sysv,dbus,kmod,e2fsprogs,xfsprogs,procps,iproute2,nftables,curl,jq
    packages+=,python3,man-db,rsync,runc,umoci,tmux,mmdebstrap,skopeo,docker-registry,qemu-system-x86,qemu-utils
    [[ -f $lab/host/packages && $(<"$lab/host/packages") == "$packages" ]] && return
    say "installing the emulated host"
    local new=$lab/host.new
    rm -rf "$new" && mkdir -p "$new"
    mmdebstrap --quiet --variant=apt --include="$packages" "$(debian_release)" "$new/root"
    cp "$new"/root/boot/vmlinuz-* "$new/vmlinuz"
    cp "$new"/root/boot/initrd.img-* "$new/initrd"
    cat >"$new/root/sbin/lab-init" <<'INIT'
#!/bin/bash
export PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 TORPOR_TEST_CGROUP=/sys/fs/cgroup
modprobe -a kvm_amd tun 9p 9pnet_virtio virtio_console
ip link set lo up
mount -t cgroup2 none /sys/fs/cgroup
mkdir -p /job && mount -t 9p -o trans=virtio,msize=512000 job /job
until port=$(ls /dev/vport*p1); do sleep 0.1; done
exec >"$port" 2>&1 </dev/null
bash /job/mounts && bash /job/run
echo $? >/job/status
umount /job
echo o >/proc/sysrq-trigger
sleep infinity
INIT
    chmod +x "$new/root/sbin/lab-init"
    mke2fs -q -t ext4 -d "$new/root" "$new/disk" 40G
    echo "$packages" >"$new/packages"
    rm -rf "$new/root" "$lab/host"
    mv "$new" "$lab/host"
}

# Starts the script $1/run with the real tier's environment, for the VMM $2.
write_job() {
    cp "$2" "$1/cloud-hypervisor"
    need_packages jq
    cargo build --locked --all-targets
    export_test_guests
    [[ -z ${CUBE_HYPERVISOR:-} ]] || cp "$CUBE_HYPERVISOR" "$1/cube-hypervisor"
    {
        printf 'cd %q\n' "$PWD"
        # shellcheck disable=SC2016 # The job expands its own PATH.
        printf 'export PATH=%q:$PATH\n' "$target/debug"
        printf 'export %s=%q\n' CLOUD_HYPERVISOR "$1/cloud-hypervisor" \
            CUBE_HYPERVISOR "${CUBE_HYPERVISOR:+$1/cube-hypervisor}"
        declare -p TORPOR_TEST_{KERNEL,ROOT,IMAGES,BUSYBOX,PROBE,WORKBENCH}
        cat <<'SCRATCH'
TMPDIR=$(mktemp -d -p /var/tmp) && export TMPDIR && trap 'rm -rf "$TMPDIR"' EXIT
chmod 755 "$TMPDIR"
export TORPOR_TEST_SHARED=$TMPDIR/shared && mkdir "$TORPOR_TEST_SHARED"
[[ -e /dev/loop0 ]] || modprobe loop
SCRATCH
        declare -p "${!TORPOR_MODEL_@}" "${!TORPOR_CRASH_@}" HOME | grep -v ' HOME=' || true
    } >"$1/run"
}

# Sets the array `qemu` to a command that runs the job in $1 on the emulated host, which sees the
# checkout read-only at the same path. With `systemd` for $2, that is PID 1 and the job is lab.service.
host_command() {
    local job=$1 init=init=/sbin/lab-init shares=() reboots=(-no-reboot) index=0 dir
    for dir in "$PWD" "$target" "$lab" "${guest_root%/*}"; do
        shares+=(-virtfs "local,path=${dir//,/,,},mount_tag=share$index,security_model=none,readonly=on")
        echo "mkdir -p ${dir@Q} && mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose share$((index++)) ${dir@Q}"
    done >"$job/mounts"
    if [[ ${2:-} == systemd ]]; then
        reboots=() # The job runs again at each boot.
        # The boot would not finish while systemd.run's own unit lasted, so that one only starts another.
        init='systemd.run="systemd-run --unit=lab /sbin/lab-init" systemd.run_success_action=none'
        init+=' systemd.unit=multi-user.target systemd.wants=kernel-command-line.service systemd.firstboot=off'
        init+=' systemd.mask=serial-getty@ttyS0.service'
        echo 'systemctl is-system-running --wait --quiet || systemctl --failed --no-pager' >>"$job/mounts"
    fi
    # A nested guest cannot turn XSAVE on here, so a program that took AVX on trust would die of SIGILL.
    local cpu=max,-avx,-avx2,-fma,-f16c,-vaes
    # shellcheck disable=SC2054 # The commas are QEMU's.
    qemu=(qemu-system-x86_64 -accel tcg -cpu "$cpu" -smp "${TORPOR_LAB_CPUS:-1}" -m 6G -nodefaults "${reboots[@]}" -display none
        -kernel "$lab/host/vmlinuz" -initrd "$lab/host/initrd"
        -append "root=/dev/vda rw $init console=ttyS0 quiet mitigations=off cryptomgr.notests panic=-1"
        -drive "file=${lab//,/,,}/host/disk,format=raw,if=virtio,snapshot=on"
        -virtfs "local,path=${job//,/,,},mount_tag=job,security_model=none" "${shares[@]}"
        -serial "file:$job/console"
        -device virtio-serial -chardev file,id=out,path=/dev/stdout,append=on -device virtserialport,chardev=out
        -device virtio-rng)
}

# Takes host_command's arguments, and returns the job's status.
run_nested() {
    host_command "$@"
    "${qemu[@]}" </dev/null
    [[ -s $1/status ]] || die "the emulated host stopped early: $(tail -n 20 "$1/console")"
    return "$(<"$1/status")"
}
