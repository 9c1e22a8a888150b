//! What operators and clients may give the gateway's commands.

use std::{fs, os::unix::fs::MetadataExt};

use serde_json::{Value, json};

use super::{KEY, has};
use crate::fixture::{Host, refused, stdout};

#[test]
fn a_key_file_is_read_as_editors_save_it_and_a_bad_one_is_never_repeated() {
    let host = Host::plain();
    let add = |contents: &[u8]| {
        fs::write(host.path("key"), contents).unwrap();
        host.cli(&["model", "add", "gpt-4.1", "--url", "https://API.example.com/v1/", "--key-file", "key"])
    };
    let vault = host.state.join("gateway/secrets.json");
    for saved in [KEY.into(), format!("{KEY}\n"), format!("\u{feff} {KEY} \r\n\r\n")] {
        stdout(add(saved.as_bytes()));
        assert_eq!(
            serde_json::from_slice::<Value>(&fs::read(&vault).unwrap()).unwrap()["models"]["gpt-4.1"]["key"],
            KEY
        );
    }
    assert_eq!(vault.metadata().unwrap().mode() & 0o777, 0o600);
    let wide = Vec::from_iter("\u{feff}sk-live".encode_utf16().flat_map(u16::to_le_bytes));
    for (contents, words) in [
        (&wide[..], "is not UTF-8"),
        (b"", "one line of 1 to"),
        (b"sk-live-1\nsk-live-2", "one line"),
        ("sk-live\u{a0}1".as_bytes(), "ASCII"),
        (&[b'k'; 2 << 20], "limit of 1 MiB"),
    ] {
        let output = add(contents);
        refused(&output, 1, words);
        assert!(!String::from_utf8_lossy(&output.stderr).contains("sk-live"));
    }
    host.crash_and_restart();
    has(&stdout(host.cli(&["model", "ls"])), "gpt-4.1   openai   https://API.example.com/v1/   yes");
}

#[test]
fn bad_settings_are_refused_by_name_and_change_nothing() {
    let host = Host::plain();
    fs::write(host.path("key"), KEY).unwrap();
    let sandbox = host.create_by_cli(&["--allow", "example.org"]);
    let id = sandbox.id.as_str();
    for (arguments, status, words) in [
        (&["model", "add", "My Model", "--url", "http://a/"][..], 1, "not a usable name"),
        (&["model", "add", "m", "--url", "api.example.com/v1"], 1, "must start with http"),
        (&["model", "add", "m", "--url", "https://me:pw@example.com/"], 1, "no user, password or query"),
        (&["model", "add", "m", "--url", "https://example.com:https/"], 1, "must start with http"),
        (&["model", "rm", "m"], 1, "there is no model \"m\""),
        (&["secret", "add", "my-token", "--host", "a.org", "--key-file", "key"], 1, "not a usable name"),
        (&["secret", "add", "T", "--host", "*", "--key-file", "key"], 1, "cannot be all hosts"),
        (
            &["secret", "add", "T", "--host", "https://a.org", "--key-file", "key"],
            2,
            "without the rest of the URL",
        ),
        (&["create", "--model", "nonesuch"], 1, "add it with `torpor model add`"),
        (&["create", "--backend", "cape", "--allow", "a.org"], 1, "only for the backend microvm"),
        (&["update", id, "--secret", "NONESUCH", "--allow", "*"], 1, "there is no secret"),
        (&["update", id, "--allow", "a.org,bücher.example"], 1, "xn--"),
        (&["update", id, "--rules", "key"], 1, "is not JSON"),
        (&["fork", id, "--call", "1"], 1, "only with --keep-calls"),
    ] {
        refused(&host.cli(arguments), status, words);
    }
    for (rule, words) in [
        (json!({ "host": "a.org", "headers": { "Host": "b.org" } }), "cannot set host"),
        (json!({ "host": "a.org", "headers": { "X": "a\r\nY: b" } }), "control characters"),
        (json!({ "host": "a.org", "path": "admin" }), "does not start with /"),
    ] {
        host.send("PUT", &sandbox.route("/gateway"), json!({ "rules": [rule] }).to_string()).refused(
            400,
            "bad_request",
            words,
        );
    }
    assert_eq!((host.sandboxes().len(), &sandbox.get("")["gateway"]["allow"]), (1, &json!(["example.org"])));
    assert_eq!([host.get("/v1/models"), host.get("/v1/secrets")], [json!([]), json!([])]);
    stdout(host.cli(&["update", id, "--allow", ""]));
    assert_eq!(sandbox.get("")["gateway"]["allow"], json!([]));
}
