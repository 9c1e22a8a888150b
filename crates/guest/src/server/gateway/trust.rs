//! Making the guest's programs trust the agent's certificate authority.

use std::{
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use fs_err as fs;
use torpor_common::lock;
use torpor_protocol::Env;

use crate::server::{Server, shell::DEFAULT_PATH};

/// `update-ca-certificates` finds it here, and so keeps it in the bundle.
const CERTIFICATE: &str = "/usr/local/share/ca-certificates/torpor-gateway.crt";
/// Where Debian, Fedora, Alpine and SUSE keep the roots that they trust.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
];
/// For programs that come with roots of their own. The first group takes all roots, and the second takes extra ones.
const BUNDLE_VARIABLES: [&str; 6] =
    ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "AWS_CA_BUNDLE"];
const EXTRA_VARIABLES: [&str; 2] = ["NODE_EXTRA_CA_CERTS", "DENO_CERT"];

/// Gives the variables that commands need for it.
pub async fn install(server: &Server, certificate: &str) -> io::Result<Env> {
    let (own, bundles) = match server.platform.home() {
        // The machine is not the agent's to change.
        Some(home) => (home.join(".torpor-gateway.crt"), vec![home.join(".torpor-roots.crt")]),
        None => (CERTIFICATE.into(), BUNDLES.map(PathBuf::from).into()),
    };
    // An earlier boot's authority is gone with its key.
    let old = fs::read_to_string(&own).unwrap_or_default();
    write(&own, certificate)?;
    let mut found = Vec::from_iter(bundles.iter().filter(|bundle| bundle.exists()));
    if found.is_empty() {
        let roots =
            webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|root| pem::Pem::new("CERTIFICATE", &**root));
        write(&bundles[0], &pem::encode_many(&Vec::from_iter(roots)))?;
        found.push(&bundles[0]);
    }
    for bundle in &found {
        let roots = String::from_utf8_lossy(&fs::read(bundle)?).replace(&old, "").replace(certificate, "");
        fs::write(bundle, format!("{}\n{certificate}", roots.trim_end()))?;
    }
    if server.platform.owns_machine() {
        tell_java(server, &own).await;
    }
    let all = BUNDLE_VARIABLES
        .map(|name| (name, found[0]))
        .into_iter()
        .chain(EXTRA_VARIABLES.map(|name| (name, &own)));
    Ok(all.map(|(name, path)| (name.into(), path.to_string_lossy().into())).collect())
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text)
}

/// Java reads only its own store of roots. Most guests have no Java.
async fn tell_java(server: &Server, certificate: &Path) {
    let path = lock(&server.image_env).get("PATH").cloned().unwrap_or(DEFAULT_PATH.into());
    let alias = format!("torpor-gateway-{}", hex::encode(torpor_common::random::<4>()));
    let mut keytool = Command::new("keytool");
    keytool.args([
        "-importcert",
        "-noprompt",
        "-cacerts",
        "-storepass",
        "changeit",
        "-alias",
        &alias,
        "-file",
    ]);
    keytool.arg(certificate).env_clear().env("PATH", path).stdin(Stdio::null());
    if let Ok((_, exited)) = server.children.spawn(&mut keytool) {
        let _ = exited.await;
    }
}
