//! One image, in a sandbox and under the reference tools.

use std::{collections::BTreeSet, process::Command};

use serde_json::{Value, json};

use super::reference::Bundle;
use crate::fixture::{Host, Tier, stdout};

tiers!(qemu, real: [the_corpus_gives_what_runc_gives, the_root_is_what_umoci_unpacks]);

const CORPUS: &str = include_str!("corpus.txt");
const MANUAL: &str = include_str!("../../../docs/containers.md");

fn the_corpus_gives_what_runc_gives(tier: Tier) {
    let host = Host::with_workbench(tier);
    let container = Bundle::unpack().start();
    let sandbox = host.create();
    let (mut same, mut listed, mut wrong) = (0, 0, Vec::new());
    for line in CORPUS.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (topic, case) = line.strip_prefix('[').and_then(|rest| rest.split_once("] ")).unzip();
        let (user, command) = case.unwrap_or(line).split_once(" $ ").unwrap();
        let reference = container.exec(user, command);
        let [out, err] = [&reference.stdout, &reference.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        let expected = json!([reference.status.code(), out, err]);
        let reply = sandbox.post("/exec", json!({ "command": command, "user": user, "timeout_s": 600 }));
        let reply: Value = serde_json::from_slice(&reply.body).unwrap();
        let got = json!([reply.get("exit_code").unwrap_or(&reply), reply["stdout"], reply["stderr"]]);
        match topic {
            _ if reference.status.success() && got == expected => same += 1,
            Some(topic) if got[0] == 0 && MANUAL.contains(&format!("\n| {topic} |")) => listed += 1,
            _ => wrong.push(format!(
                "{line}\n   runc: {:.400}\n torpor: {:.400}",
                expected.to_string(),
                got.to_string()
            )),
        }
    }
    eprintln!("{same} gave the same, {listed} differ as the manual says, and {} are wrong", wrong.len());
    assert!(wrong.is_empty() && same >= 150, "{}", wrong.join("\n"));
}

/// Prints a line for each file, with its contents' checksum outside /usr, and one for each extended attribute.
const SURVEY: &str = r"export LC_ALL=C; cd /
    all() { find . \( -path ./proc -o -path ./sys -o -path ./dev \) -prune -o \( $@ \); }
    all -type d -printf '%p\td\t%U:%G\t%m\t%T@\n' -o -printf '%p\t%y\t%U:%G\t%m\t%T@\t%n\t%s\t%l\n' | cat -v
    all -path ./usr -prune -o -type f -print0 | xargs -0 cksum | awk '{ print $3, $1 }' | cat -v
    getfattr -Rhd -m - -e hex ./srv ./usr/bin | awk '/^# file/ { file = $3 } /=/ { print file, $0 }'";

fn the_root_is_what_umoci_unpacks(tier: Tier) {
    let host = Host::with_workbench(tier);
    let bundle = Bundle::unpack();
    let unpacked =
        stdout(Command::new("chroot").arg(bundle.root()).args(["bash", "-c", SURVEY]).output().unwrap());
    let seen = host.create().run(SURVEY);
    let [unpacked, seen] = [&unpacked, &seen].map(|text| BTreeSet::from_iter(text.lines()));
    assert!(unpacked.len() > 5000 && unpacked.iter().any(|line| line.contains("security.capability=")));

    // The guest's init writes these, and so changes their directories' times.
    let made = ["etc/hosts", "etc/hostname", "etc/resolv.conf", "etc/mtab", "usr/sbin/modprobe"];
    let touched = [".", "./etc", "./usr/lib", "./usr/sbin"];
    let is_inits = |line: &&str| {
        let path = line.split(['\t', ' ']).next().unwrap();
        path.starts_with("./usr/lib/modules")
            || touched.contains(&path)
            || made.iter().any(|end| path.ends_with(end))
    };
    let [missing, extra] = [(&unpacked, &seen), (&seen, &unpacked)].map(|(one, other)| {
        Vec::from_iter(one.difference(other).copied().filter(|line| !is_inits(line)).take(30))
    });
    eprintln!("compared {} lines", unpacked.len());
    assert!(
        missing.is_empty() && extra.is_empty(),
        "umoci:\n{}\ntorpor:\n{}",
        missing.join("\n"),
        extra.join("\n")
    );
}
