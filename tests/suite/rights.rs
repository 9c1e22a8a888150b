//! A file call that names a user can do what that user's commands can, and its errors say why not.

use nix::errno::Errno::{self, *};
use serde_json::{Value, json};

use crate::fixture::{Host, Tier};

tiers!(qemu, real: [a_file_call_has_its_users_rights]);

fn a_file_call_has_its_users_rights(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.run(
        "cd /; mkdir -m 700 tests; mkdir -m 1777 sticky; mkdir -m 755 fixed; mkdir -m 770 team; ln -s tests/key link
         echo root | tee tests/key sticky/theirs fixed/{open,closed} team/plan; chmod 666 fixed/open
         chgrp users team; usermod -aG users agent",
    );
    let call = |method, route: &str, query: &str| {
        let reply =
            host.send(method, &sandbox.route(&format!("/files{route}?user=agent&{query}")), "agent\n");
        let errno =
            || serde_json::from_slice::<Value>(&reply.body).unwrap()["error"]["errno"].as_i64().unwrap();
        (reply.status >= 300).then(|| Errno::from_raw(errno().try_into().unwrap()))
    };
    let cases = [
        ("GET", "", "path=/tests/key", "cat /tests/key", Some(EACCES)),
        ("GET", "", "path=/link", "cat /link", Some(EACCES)),
        ("GET", "", "path=/team/plan", "cat /team/plan", None),
        ("GET", "", "path=/fixed", "cat /fixed", Some(EISDIR)),
        ("GET", "", "path=/fixed/none", "cat /fixed/none", Some(ENOENT)),
        ("GET", "/stat", "path=/tests/key", "stat /tests/key", Some(EACCES)),
        ("GET", "/list", "path=/tests", "ls /tests", Some(EACCES)),
        ("GET", "/list", "path=/fixed/open", "ls /fixed/open/", Some(ENOTDIR)),
        ("PUT", "", "path=/tests/key", ": >>/tests/key", Some(EACCES)),
        ("PUT", "", "path=/fixed/closed", ": >>/fixed/closed", Some(EACCES)),
        ("PUT", "", "path=/fixed/new", ": >>/fixed/new", Some(EACCES)),
        ("PUT", "", "path=/fixed/open", ": >>/fixed/open", None),
        ("PUT", "", "path=/team/new/file", ": >>/team/new/file", None),
        ("POST", "/mkdir", "path=/fixed/dir", "mkdir /fixed/dir", Some(EACCES)),
        ("POST", "/symlink", "path=/fixed/link&to=x", "ln -s x /fixed/link", Some(EACCES)),
        ("POST", "/rename", "path=/sticky/theirs&to=/sticky/mine", "mv /sticky/{theirs,mine}", Some(EPERM)),
        ("DELETE", "", "path=/sticky/theirs", "rm -f /sticky/theirs", Some(EPERM)),
        ("DELETE", "", "path=/tests", "rm -rf /tests", Some(EACCES)),
    ];
    for (method, route, query, _, expected) in cases {
        assert_eq!(call(method, route, query), expected, "{method} {route} {query}");
    }
    let commands =
        String::from_iter(cases.map(|case| format!("({}) &>/dev/null && echo yes || echo no\n", case.3)));
    let answers = String::from_iter(cases.map(|case| if case.4.is_none() { "yes\n" } else { "no\n" }));
    assert_eq!(sandbox.exec(json!({ "command": commands, "user": "agent" }))["stdout"], answers);
    assert_eq!(
        sandbox.run("cd /; cat tests/key fixed/{closed,open}; stat -c %U fixed/open team/new{,/file}"),
        "root\nroot\nagent\nroot\nagent\nagent"
    );
    // The agent has kept its own rights.
    assert_eq!(host.send("GET", &sandbox.route("/files?path=/tests/key"), "").text(), "root\n");
}
