//! `torpor diff`.

use serde_json::json;

use crate::fixture::{Host, Tier, refused, stdout};

tiers!(qemu, real: [changes_are_listed_however_the_guest_hides_them]);

fn changes_are_listed_however_the_guest_hides_them(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let diff = |arguments: &[&str]| stdout(host.cli(&[&["diff"], arguments].concat()));
    assert_eq!(diff(&[&sandbox.id]), "");
    sandbox.run(
        r"mkdir /work; echo one >/work/kept; touch $'/work/\e[2J\xff' /etc/passwd; rm /usr/bin/git; chmod 600 /etc/issue
          # The length and the times stay, the guest's own tools lie, and a mount covers the file.
          cp -p /etc/debian_version /dev/shm/old; printf X | dd of=/etc/debian_version conv=notrunc 2>/dev/null
          touch -r /dev/shm/old /etc/debian_version; mount -n --bind /dev/shm/old /etc/debian_version
          mount -n --bind /bin/true /usr/bin/find",
    );
    let expected = "C /etc/debian_version\nC /etc/issue\nD /usr/bin/git\nA /work/\nA /work/\\u{1b}[2J\\xff\nA /work/kept\n";
    assert_eq!(diff(&[&sandbox.id[..8]]), expected);

    stdout(host.cli(&["snapshot", &sandbox.id, "--name", "before"]));
    let fork = sandbox.fork(1).remove(0);
    fork.run("echo two >/work/kept; mv /usr/share/base-files /usr/share/moved");
    fork.pause();
    let changes = fork.get(&format!("/diff?other={}", sandbox.id));
    let has = |path: &str, change: &str, is_dir: bool| {
        changes.as_array().unwrap().contains(&json!({ "path": path, "change": change, "is_dir": is_dir }))
    };
    assert!(
        has("/work/kept", "changed", false) && has("/usr/share/base-files", "removed", true),
        "{changes}"
    );
    assert!(
        has("/usr/share/moved/motd", "added", false) && !has("/etc/issue", "changed", false),
        "{changes}"
    );
    assert_eq!((fork.get("/diff?other=before"), fork.state()), (changes.clone(), "paused".into()));

    refused(&host.cli(&["diff", &fork.id, "nonesuch"]), 1, "no template or snapshot \"nonesuch\"");
    sandbox.run("echo unsaved >/work/kept");
    host.inject("fail", "flush.asked");
    sandbox.pause();
    refused(&host.cli(&["diff", &sandbox.id]), 1, "did not write its files out");
    stdout(host.cli(&["template", "rm", "default"]));
    refused(&host.cli(&["diff", &fork.id]), 1, "removed or replaced");
}

#[test]
fn the_stand_in_has_no_files_to_compare() {
    let host = Host::plain();
    host.send("GET", &host.create().route("/diff"), "").refused(501, "not_supported", "Linux guest");
}
