# shellcheck shell=bash
# The part of scripts/check-package that runs on the emulated host. $1 is the package, and $2 an image.
set -euo pipefail
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; journalctl -u torpor -n 30 --no-pager' ERR
deb=$1 image=$2
step() { printf '\n== %s\n' "$*"; }
field() { torpor inspect "$1" | jq -r ".$2"; }
as() { setpriv --reuid 4242 --regid 4242 "$@"; }
fails() { ! "$@"; }

PATH=/usr/local/bin:/usr/sbin:/usr/bin

if [[ -e /root/survivor ]]; then
    step "after the reboot"
    read -r id process </root/survivor
    [[ $(field "$id" state) == paused ]]
    echo alive | torpor process input --close "$id" "$process"
    [[ $(torpor process attach "$id" "$process" </dev/null) == alive ]]
    torpor kill --all
    fails compgen -G '/sys/fs/cgroup/system.slice/torpor-vmms.service/vmm-*'
    step "passed"
    exit
fi

step "install"
[[ $(</proc/1/comm) == systemd ]]
install "$CLOUD_HYPERVISOR" /usr/local/bin/cloud-hypervisor
dpkg -i "$deb"
systemd-analyze verify /lib/systemd/system/torpor{.service,.socket,-vmms.service}
torpor doctor
torpor doctor --json | jq -e '[.checks[] | select(.name == "vmm user" or .name == "vmm limits") | .status] == ["ok", "ok"]'

step "a server in a namespace of its own"
ip netns add peer
ip link add wan type veth peer name wan netns peer
ip address add 203.0.113.1/24 dev wan && ip link set wan up
ip -n peer address add 203.0.113.2/24 dev wan && ip -n peer link set wan up
mkdir /srv/peer
cat >/srv/peer/test_sum.py <<'TEST'
import unittest
class Sum(unittest.TestCase):
    def test_sum(self):
        self.assertEqual(sum(range(5)), 10)
TEST
ip netns exec peer python3 -m http.server --directory /srv/peer 8000 &>/dev/null &
curl -sf --retry 60 --retry-delay 1 --retry-connrefused 203.0.113.2:8000 >/dev/null
fetch='python3 -c "import urllib.request as u; u.urlretrieve(\"http://203.0.113.2:8000/test_sum.py\", \"test_sum.py\")"'

step "a template from an image, whose set-up has a network"
torpor template build --kernel "$TORPOR_TEST_KERNEL" --image "$image" --memory 256M --network outbound \
    --setup 'head -c0 </dev/tcp/203.0.113.2/8000'

step "a sandbox fetches a test and runs it; one with no network cannot"
running=$(torpor create) paused=$(torpor create --network none)
torpor exec "$running" "$fetch && python3 -m unittest -v test_sum"
fails torpor exec "$paused" "$fetch 2>&1 | tail -1; test -e test_sum.py"
torpor exec "$paused" 'echo kept >/dev/shm/mark'
vmm=$(field "$running" vmm_pid)
ps -o uid,pid,cgroup:70,comm -p "$vmm"
grep -q "torpor-vmms.service/vmm-$running" "/proc/$vmm/cgroup"

step "only the group reaches the socket, and its members' changes are logged"
fails as --clear-groups torpor ls
as --groups torpor torpor pause "$paused"
journalctl --sync
journalctl -u torpor --no-pager | grep uid=4242

for upheaval in 'systemctl restart torpor' "dpkg -i ${deb@Q}"; do
    step "$upheaval"
    before=$(systemctl show -P MainPID torpor)
    eval "$upheaval"
    torpor exec "$running" 'head -c0 </dev/tcp/203.0.113.2/8000'
    torpor ls
    [[ $(systemctl show -P MainPID torpor) != "$before" && $(field "$running" vmm_pid) == "$vmm" ]]
    [[ $(field "$paused" state) == paused && $(torpor exec "$paused" cat /dev/shm/mark) == kept ]]
    torpor pause "$paused"
done

step "removal pauses what runs, and an install finds it again"
dpkg -r torpor
fails pgrep cloud-hyperviso
dpkg -i "$deb"
torpor exec "$running" 'test -e test_sum.py && head -c0 </dev/tcp/203.0.113.2/8000'

step "the host reboots under a live process"
process=$(torpor exec --detach --interactive "$running" cat)
echo "$running $process" >/root/survivor
systemctl reboot
sleep infinity
