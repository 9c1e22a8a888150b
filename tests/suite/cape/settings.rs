//! Settings, the token, requests that are refused, and the doctor.

use std::{fs, os::unix::fs::PermissionsExt};

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use super::pool::{CONTROLLER, Pool, TOKEN, values};
use crate::fixture::refused;

/// An empty variable counts as unset, which keeps those of whoever runs the tests out.
fn variables(set: &[(&str, &str)]) -> Vec<(String, String)> {
    let unset =
        ["CAPE_BINARY", "CAPE_CONTROLLER_URL", "CAPE_TOKEN_FILE", "CAPE_TOKEN"].map(|name| (name, ""));
    unset.iter().chain(set).map(|(name, value)| ((*name).into(), (*value).into())).collect()
}

#[test]
fn with_no_settings_the_first_create_names_what_is_missing() {
    let mut pool = Pool::stopped("");
    pool.host.env = variables(&[]);
    pool.configure("");
    pool.start();
    for key in ["cape.controller_url", "cape.pool", "cape.user", "cape.meta_root", "cape.token_file"] {
        pool.try_create(json!({})).refused(503, "cape_unavailable", key);
    }
    assert_eq!(pool.create().run("echo up"), "up");
}

#[test]
fn paths_may_start_at_home_and_sizes_have_defaults() {
    let mut pool = Pool::stopped("");
    let [home, meta_root] = [pool.path(""), pool.meta_root.clone()].map(|dir| dir.display().to_string());
    pool.host.env = variables(&[("HOME", &home), ("CAPE_BINARY", "~/pool/cape command")]);
    let meta_root = json!(meta_root.replace(&home, "~/"));
    let settings = format!("token_file = '~/the token'\nmeta_root = {meta_root}\ncpu = 8\nmemory = '1500M'");
    pool.settle(&settings, &["binary"]);
    pool.start();
    assert_eq!(pool.lease(json!({})).get("")["vcpus"], 8);
    pool.lease(json!({ "cpu": 2, "memory": "5G" }));
    let calls = pool.calls("run");
    let asked = calls.iter().map(|argv| [values(argv, "--cpu-cores"), values(argv, "--memory-gb")].concat());
    assert_eq!(Vec::from_iter(asked), [["8", "2"], ["2", "5"]]);
}

#[test]
fn settings_that_cannot_work_are_named() {
    let pool = Pool::stopped("");
    for (settings, words) in [
        ("ports = '9-8'", "range of ports"),
        ("ports = '0-70000'", "range of ports"),
        ("poll_interval = '0s'", "more than zero"),
        ("url_template = 'https://{host}:{port}'", "plain HTTP"),
        ("url_template = 'http://{node}:{port}'", "plain HTTP"),
        ("cpu = 0", "from 1 to 4096 cores"),
        ("memory = 32", "with a unit"),
        ("gpu_mode = 'x'", "unknown field"),
    ] {
        pool.settle(settings, &[]);
        refused(&pool.serve_command().output().unwrap(), 1, words);
    }
    for (settings, words) in [
        ("binary = '/nonesuch/cape'", "/nonesuch/cape is not an executable"),
        ("meta_root = '/a:b'", "no colon"),
        ("meta_root = '/dev/null/meta'", "check cape.meta_root"),
        ("workspace_root = 'here'", "absolute"),
        ("runtime_adapter = 'podman'", "cannot be reached"),
    ] {
        pool.stop(SIGTERM);
        pool.settle(settings, &[]);
        pool.start();
        pool.try_create(json!({})).refused(503, "cape_unavailable", words);
        pool.assert_nothing_left();
    }
    assert!(pool.calls("run").is_empty());
    pool.stop(SIGTERM);
    pool.settle("runtime_adapter = 'chroot'", &[]);
    pool.start();
    pool.try_create(json!({})).refused(502, "cape_failed", "invalid choice: 'chroot'");
}

#[test]
fn the_usual_variables_work_and_a_token_file_wins() {
    let mut pool = Pool::stopped("");
    pool.settle("", &["binary", "controller_url", "token_file"]);
    let [binary, file] = [pool.binary(), pool.token_file.clone()].map(|path| path.display().to_string());
    let usual = [("CAPE_BINARY", &*binary), ("CAPE_CONTROLLER_URL", CONTROLLER)];
    for token in [&[("CAPE_TOKEN", TOKEN)][..], &[("CAPE_TOKEN", "stale"), ("CAPE_TOKEN_FILE", &file)]] {
        pool.stop(SIGTERM);
        pool.host.env = variables(&[&usual, token].concat());
        pool.start();
        assert!(!pool.lease(json!({})).run("env").contains("s3cr3t"));
    }
}

#[test]
fn the_token_is_read_each_time_and_never_shown() {
    let pool = Pool::new();
    let (sandbox, private) = (pool.lease(json!({})), fs::metadata(&pool.token_file).unwrap().permissions());
    for mode in [0o640, 0o604, 0o620] {
        fs::set_permissions(&pool.token_file, PermissionsExt::from_mode(mode)).unwrap();
        pool.try_create(json!({})).refused(503, "cape_unavailable", "chmod 600");
    }
    fs::set_permissions(&pool.token_file, private).unwrap();
    for (text, status, code, words) in [
        (&b"\n"[..], 503, "cape_unavailable", "empty"),
        (b"Bearer s3cr3t", 503, "cape_unavailable", "one word"),
        (b"\xff\xfes\0", 503, "cape_unavailable", "UTF-8"),
        (&[b'x'; 20_000], 503, "cape_unavailable", "16 KiB"),
        (b"s3cr3t\\old", 502, "cape_failed", "\"<redacted> is not a token\""),
    ] {
        fs::write(&pool.token_file, text).unwrap();
        let reply = pool.try_create(json!({}));
        assert!(!reply.text().contains("s3cr3t"));
        reply.refused(status, code, words);
    }

    pool.set("token", "s3cr3t-new");
    fs::write(&pool.token_file, "\u{feff}s3cr3t-new\r\n").unwrap();
    pool.send("DELETE", &sandbox.route(""), "").expect(204);
    pool.assert_nothing_left();
    assert_eq!(pool.states(), ["CANCELLED"]);
}

#[test]
fn a_bad_request_submits_nothing() {
    let pool = Pool::new();
    for (request, words) in [
        (json!({ "gpus": -1 }), "gpus"),
        (json!({ "gpus": 1.5 }), "gpus"),
        (json!({ "gpus": 5000 }), "gpus must be"),
        (json!({ "cpu": 0 }), "cpu must be"),
        (json!({ "cpu": 1e300 }), "cpu must be"),
        (json!({ "memory": 0 }), "memory must be"),
        (json!({ "memory": u64::MAX }), "memory must be"),
        (json!({ "memory": "lots" }), "not a size"),
        (json!({ "image": "" }), "image must be"),
        (json!({ "image": "a\0b" }), "image must be"),
        (json!({ "template": "python" }), "no template"),
        (json!({ "bundle": "here" }), "absolute"),
        (json!({ "bundle": "/a:/b" }), "no colon"),
        (json!({ "bundle": "/a", "env": { "AGENTIX_BIND_PORT": "1" } }), "torpor's to set"),
    ] {
        pool.try_create(request).refused(400, "bad_request", words);
    }
    pool.post("/v1/sandboxes", json!({ "gpus": 1 })).refused(400, "bad_request", "only for the backend cape");
    assert!(pool.calls("run").is_empty());
}

#[test]
fn the_doctor_tries_the_settings_the_binary_and_the_token() {
    let pool = Pool::stopped("");
    let doctor = |name: &str, status: &str, words: &str| {
        let arguments =
            ["doctor", "--json", "--vmm", "sim", "--config", "torpor.toml", "--state-dir", "state"];
        let output = pool.command(&arguments).envs(variables(&[])).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
        assert!(check["status"] == status && check["detail"].as_str().unwrap().contains(words), "{report}");
        assert!(
            output.status.success() == (status == "ok") && !report.to_string().contains("s3cr3t"),
            "{report}"
        );
    };
    doctor("cape controller", "ok", CONTROLLER);
    pool.set("token", "another");
    doctor("cape controller", "fail", "401");
    fs::set_permissions(&pool.token_file, PermissionsExt::from_mode(0o644)).unwrap();
    doctor("cape token", "fail", "chmod 600");
    pool.settle("binary = '/nonesuch'", &["pool"]);
    doctor("cape binary", "fail", "/nonesuch");
    doctor("cape settings", "fail", "cape.pool");
    pool.configure("");
    doctor("cape", "ok", "not set up");
    assert!(pool.calls("run").is_empty());
}
