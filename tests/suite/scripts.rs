//! The quickstart's download, against a server on loopback, and the soak.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    process::{Command, Output},
};

use crate::fixture::{names, refused, stdout};

const PROGRAM: &str = "#!/bin/sh\necho downloaded\n";

/// Runs `script` with `$TORPOR_VMM_URL` serving [`PROGRAM`] once.
fn with_server(target: &Path, script: &str) -> Output {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/vmm", server.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut client, _) = server.accept().unwrap();
        BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
        write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{PROGRAM}", PROGRAM.len()).unwrap();
    });
    let mut shell = Command::new("bash");
    shell.args(["-ec", script]).current_dir(env!("CARGO_MANIFEST_DIR")).env("CARGO_TARGET_DIR", target);
    shell.envs([("TORPOR_VMM_URL", &*url), ("PROGRAM", PROGRAM), ("no_proxy", "*")]).output().unwrap()
}

#[test]
fn a_download_with_the_wrong_hash_is_discarded() {
    let target = tempfile::tempdir().unwrap();
    refused(
        &with_server(target.path(), "scripts/quickstart --download"),
        1,
        "does not have the SHA-256 448af3d4",
    );
    assert_eq!(names(target.path()), [""; 0]);
}

#[test]
fn a_download_with_the_right_hash_is_kept_and_runs() {
    let target = tempfile::tempdir().unwrap();
    let script = r#". scripts/lib/common.sh
        download "$TORPOR_VMM_URL" "$(printf %s "$PROGRAM" | sha256sum | cut -c-64)" "$target/vmm"
        "$target/vmm""#;
    assert_eq!(stdout(with_server(target.path(), script)), "downloaded\n");
}

#[test]
fn a_small_soak_loses_nothing() {
    let target = tempfile::tempdir().unwrap();
    let mut soak = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/soak"));
    soak.args(["--sandboxes", "4", "--operations", "80", "--kills", "4", "--seed", "1"]);
    soak.env("TORPOR", env!("CARGO_BIN_EXE_torpor")).env("CARGO_TARGET_DIR", target.path());
    let report = stdout(soak.output().unwrap());
    assert!(report.contains("nothing grew, through 4 kills"), "{report}");
    assert_eq!(names(target.path()), [""; 0]);
}
