# shellcheck shell=bash
# The part of `scripts/check-package --year` that runs on the emulated host. $1 is the package, $2 an earlier
# release's, and $3 the VMM's next major version.
set -euo pipefail
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; journalctl -u torpor -n 30 --no-pager' ERR
deb=$1 old_deb=$2 next_vmm=$3
step() { printf '\n== %s\n' "$*"; }
field() { torpor inspect "$1" | jq -r ".$2"; }
build() { torpor template build "$1" --kernel "$TORPOR_TEST_KERNEL" --root "$TORPOR_TEST_ROOT" --memory 256M; }

# Leaves a process in the guest that counts, in its own memory, how often it has been asked.
# shellcheck disable=SC2016 # The guest expands it.
plant() { torpor exec "$1" 'mkfifo /tmp/tally; (while :; do echo $((n += 1)) >/tmp/tally; sleep 1; done) &>/dev/null &'; }
counts() { [[ $(torpor exec "$1" head -n 1 /tmp/tally) == "$2" ]]; }

PATH=/usr/local/bin:/usr/sbin:/usr/bin

if [[ ! -e /root/survivors ]]; then
    step "the earlier release runs one sandbox, and pauses another"
    install "$CLOUD_HYPERVISOR" /usr/local/bin/cloud-hypervisor
    dpkg -i "$old_deb"
    build default
    running=$(torpor create) paused=$(torpor create)
    for id in "$running" "$paused"; do plant "$id"; counts "$id" 1; done
    torpor pause "$paused"
    vmm=$(field "$running" vmm_pid)

    step "the package is upgraded"
    dpkg -i "$deb"
    for id in "$running" "$paused"; do counts "$id" 2; done
    [[ $(field "$running" vmm_pid) == "$vmm" ]]
    torpor pause "$paused"

    step "so is the VMM, and the host reboots"
    install "$next_vmm" /usr/local/bin/cloud-hypervisor
    echo "$running $paused" >/root/survivors
    systemctl reboot
    sleep infinity
fi

step "both resume on the VMM that saved them"
read -r running paused </root/survivors
[[ $(field "$running" state) == paused ]]
for id in "$running" "$paused"; do counts "$id" 3; done
"/proc/$(field "$running" vmm_pid)/exe" --version | cmp - <("$CLOUD_HYPERVISOR" --version)
torpor ls 2>&1 | grep 'is kept for'
torpor pause --all

step "a sandbox on the new VMM moves to a second daemon"
build new
mover=$(torpor create new)
plant "$mover"
counts "$mover" 1
torpor export new --output /root/new.torpor
torpor export "$mover" --thin --output /root/mover.torpor
torpor pause "$mover"
(
    export TORPOR_SOCKET=/run/second.sock
    systemd-run --unit second --service-type notify torpor serve --config /dev/null --socket "$TORPOR_SOCKET" --state-dir /var/lib/second
    torpor import /root/new.torpor
    counts "$(torpor import /root/mover.torpor)" 2
    torpor kill --all
    systemctl stop second
)

step "a guest panics, and gives back its files"
torpor exec "$mover" 'echo kept >/root/work; sync; echo c >/proc/sysrq-trigger' || true
until [[ $(field "$mover" state) == failed ]]; do sleep 1; done
torpor logs "$mover" | grep -E 'Kernel panic|Call Trace'
torpor reboot "$mover"
[[ $(torpor exec "$mover" cat /root/work) == kept ]]
torpor kill --all
step "passed"
