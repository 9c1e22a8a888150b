//! What a VM can do and a container cannot.

use serde_json::json;

use crate::fixture::{Host, Tier};

tiers!(qemu, real: [devices_cgroups_and_modules_work_through_a_pause, a_container_runs_inside, kmod_finds_the_modules, openblas_picks_code_that_this_cpu_runs]);

fn devices_cgroups_and_modules_work_through_a_pause(tier: Tier) {
    let host = Host::with_workbench(tier);
    let sandbox = host.create();
    let as_agent = |command| sandbox.exec(json!({ "command": command, "user": "agent" }));
    assert_eq!(as_agent("mkdir fused && bindfs --no-allow-other /run/app fused")["stderr"], "");
    sandbox.run("ip tuntap add tun7 mode tun && ip link set tun7 up");
    sandbox
        .run("truncate -s 8M image && mkfs.ext4 -q image && mount -o loop image /mnt && echo looped >/mnt/f");
    sandbox.run("mkdir /sys/fs/cgroup/few && echo 1 >/sys/fs/cgroup/few/pids.max");
    sandbox.pause();

    assert_eq!(
        as_agent("cat fused/seed; : <>/dev/net/tun && fusermount3 -u fused && ls fused")["stdout"],
        "seed\n"
    );
    assert_eq!(sandbox.run("ls /sys/class/net; umount /mnt; debugfs -R 'cat f' image"), "lo\ntun7\nlooped");
    let limited =
        sandbox.exec(json!({ "command": "exec sh -c 'echo 0 >/sys/fs/cgroup/few/cgroup.procs; true &'" }));
    assert!(limited["stderr"].as_str().unwrap().contains("Cannot fork"), "{limited}");
    // The image has no kmod. The kernel itself asks for the last two.
    sandbox.run("modprobe dummy numdummies=1 && ip link show dummy0 && ! modprobe nonesuch");
    sandbox.run("ip link add type veth && ip link add type bridge");
}

fn a_container_runs_inside(tier: Tier) {
    let host = Host::with_workbench(tier);
    let script = r#"set -e
        mkdir -p /var/lib/engine && mount /dev/vdb /var/lib/engine && cd /var/lib/engine
        mkdir -p own/{lower/bin,upper,work,rootfs} && cd own && cp /bin/busybox lower/bin/sh
        mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work rootfs
        runc spec && sed -i 's/"terminal": true/"terminal": false/' config.json
        echo 'echo $$ $(hostname) $(ls /sys/class/net)' | runc run inner
        runc run -d outer < <(echo sleep 1000) >/dev/null && runc update --memory 20971520 outer"#;
    let sandbox = host.create();
    assert_eq!(sandbox.run(script), "1 runc lo");
    sandbox.pause();
    assert_eq!(sandbox.run("runc exec outer sh -c 'cat /sys/fs/cgroup/memory.max'"), "20971520");
}

fn kmod_finds_the_modules(tier: Tier) {
    let host = Host::on(tier, "");
    let look = "modprobe xfs && lsmod | grep -c ^xfs && modprobe -r xfs && modinfo -F name tun";
    assert_eq!(host.create().run(look), "1\ntun");
}

fn openblas_picks_code_that_this_cpu_runs(tier: Tier) {
    let host = Host::with_workbench(tier);
    let product = "from numpy import ones; print((ones((8, 8)) @ ones((8, 8))).sum(), \
        'openblas' in open('/proc/self/maps').read())";
    assert_eq!(host.create().run(&format!("python3 -c \"{product}\"")), "512.0 True");
}
