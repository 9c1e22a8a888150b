//! What runs on the node, and finding it there.
//!
//! CAPE's logs stay empty until a workload exits, so the node says where it is through a file in the
//! meta directory, which both sides see. The workload can write anything there.

use std::{
    io::{self, Read, Write},
    net::IpAddr,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
    time::Duration,
};

use anyhow::{Context, ensure};
use bytes::Bytes;
use fs_err as fs;
use http_body_util::Empty;
use hyper::Uri;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use torpor_common::files;
use torpor_protocol::Env;

use super::{
    cli::{Bind, Launch},
    record::RequestRecord,
    settings::Settings,
};
use crate::guest::{Endpoint, Introduction};

/// Tells a bundle where to listen.
pub const PORT_VARIABLE: &str = "AGENTIX_BIND_PORT";
const BOOT_SCRIPT: &str = include_str!("boot.sh");
const LONGEST_MARKER: u64 = 512;
/// Short, since the request's state is not looked at meanwhile.
const PROBE_WAIT: Duration = Duration::from_secs(5);

/// Makes the meta directory. The boot script knows it by the file that is named after the session.
pub fn furnish(record: &RequestRecord, session_key: &str, agent: &Path) -> anyhow::Result<()> {
    let dir = &record.meta_dir;
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.with_context(|| format!("cannot create {}; check cape.meta_root", dir.display()))?;
    fs::write(dir.join(session_key), "")?;
    if record.order.bundle.is_none() {
        let mut file =
            std::fs::File::options().write(true).create_new(true).mode(0o600).open(dir.join("secret"))?;
        file.write_all(record.secret.as_bytes())?;
        // A link would let the workload rewrite the original.
        let copy = dir.join("torpor-guest");
        fs::copy(agent, &copy).context("install torpor-guest, or set guest_agent")?;
        fs::set_permissions(copy, PermissionsExt::from_mode(0o700))?;
    }
    Ok(())
}

/// Without its meta directory a queued workload does not start, and a running agent exits.
pub fn clear(record: &RequestRecord) -> io::Result<()> {
    // The workload may be adding to it.
    (0..5).fold(files::remove(&record.meta_dir), |removed, _| {
        removed.or_else(|_| files::remove(&record.meta_dir))
    })
}

pub fn launch(record: &RequestRecord, session_key: &str, env: Env, settings: &Settings) -> Launch {
    let [meta_dir, workspace] = [&record.meta_dir, &record.workspace].map(|dir| dir.display().to_string());
    let (bundle, port) = (record.order.bundle.clone(), record.port.to_string());
    let mut binds = vec![Bind { from: meta_dir.clone(), to: "/agentix-meta", writable: true }];
    binds.extend(bundle.clone().map(|from| Bind { from, to: "/nix", writable: false }));
    // The agent is given the variables with each command, which keeps them off the command line.
    let env = match bundle {
        Some(_) => env.into_iter().chain([(PORT_VARIABLE.into(), port.clone())]).collect(),
        None => Env::new(),
    };
    let address = settings.node_address.map(|address| address.to_string()).unwrap_or_default();
    let bundle = bundle.unwrap_or_default();
    let argv = ["sh", "-c", BOOT_SCRIPT, session_key, &meta_dir, &workspace, &bundle, &address, &port];
    Launch { binds, env, argv: argv.map(Into::into).into() }
}

/// Gives the node's address, or else says what is still missing.
pub fn read_marker(record: &RequestRecord) -> anyhow::Result<String> {
    let path = record.meta_dir.join("endpoint");
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let text = std::fs::File::options()
        .read(true)
        .custom_flags(flags)
        .open(&path)
        .and_then(|file| io::read_to_string(file.take(LONGEST_MARKER)))
        .with_context(|| format!("cannot read {}", path.display()))?;
    let host = parse_marker(&text, record.port).map(Into::into);
    host.with_context(|| {
        format!("{} holds {text:.100?}, which is not this sandbox's endpoint", path.display())
    })
}

/// Only the end of the line shows that it is whole.
fn parse_marker(text: &str, port: u16) -> Option<&str> {
    let line = text.strip_suffix('\n').filter(|line| !line.trim().contains('\n'))?;
    let ["AGENTIX_ENDPOINT", host, found] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (found.parse() == Ok(port) && (is_name || host.parse::<IpAddr>().is_ok())).then_some(host)
}

pub fn endpoint(record: &RequestRecord, url: &str, patience: Duration) -> anyhow::Result<Endpoint> {
    let url: Uri = url.parse()?;
    let address = format!("{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(80));
    Ok(Endpoint::tcp(address, record.secret.clone(), patience))
}

/// Asks the workload once whether it is ready. No proxy is ever used.
pub async fn probe(record: &RequestRecord, url: &str) -> anyhow::Result<()> {
    let asked = async {
        if record.order.bundle.is_none() {
            let first = Introduction { ends_tethers: true, ..Introduction::default() };
            return Ok(endpoint(record, url, PROBE_WAIT)?.greet(first).await.map(drop)?);
        }
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
        let status = client.get(format!("{url}/health").parse()?).await?.status();
        ensure!(status == 200, "/health gives {status}");
        Ok(())
    };
    let answered = tokio::time::timeout(PROBE_WAIT, asked).await.context("it is silent").flatten();
    answered.with_context(|| format!("the workload does not answer at {url}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use torpor_fuzz::{config, mutated};

    use super::*;

    #[test]
    fn no_part_of_a_marker_is_taken_for_the_whole() {
        let marker = "AGENTIX_ENDPOINT node-7.example 8710\n";
        assert_eq!(parse_marker(marker, 8710), Some("node-7.example"));
        for cut in 0..marker.len() {
            assert!([8, 87, 871, 8710].iter().all(|port| parse_marker(&marker[..cut], *port).is_none()));
        }
    }

    #[test]
    fn a_marker_gives_only_a_host() {
        assert_eq!(parse_marker("AGENTIX_ENDPOINT ::1 8710\r\n", 8710), Some("::1"));
        for words in ["node 22", "node/path 8710", "me@node 8710", "node:22 8710", "{port} 8710", "8710"] {
            assert_eq!(parse_marker(&format!("AGENTIX_ENDPOINT {words}\n"), 8710), None, "{words}");
        }
    }

    #[test]
    fn a_marker_is_one_line() {
        assert_eq!(parse_marker("AGENTIX_ENDPOINT\n 10.0.0.7 8710\n", 8710), None);
    }

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn fuzz_markers(
            marker in mutated(&["node-7.example", "10.0.0.7", "fd00::7"].map(|host| format!("AGENTIX_ENDPOINT {host} 8710\n"))),
        ) {
            let marker = String::from_utf8_lossy(&marker[..marker.len().min(512)]);
            let Some(host) = parse_marker(&marker, 8710) else { return Ok(()) };
            prop_assert_eq!(marker.trim().lines().count(), 1, "{:?}", marker);
            let url: Uri = Settings::default().url_template.fill(host, 8710).parse().unwrap();
            let found = url.host().map(|found| found.trim_matches(['[', ']']));
            prop_assert_eq!((found, url.port_u16(), url.path()), (Some(host), Some(8710), "/"));
        }
    }
}
