//! The certificate for the adapter's HTTPS port.

use std::sync::Arc;

use anyhow::Context;
use rustls::{
    ServerConfig,
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio_rustls::TlsAcceptor;

use crate::config::Https;

#[expect(
    deprecated,
    reason = "these connections never leave the host, so they need no post-quantum key exchange"
)]
pub fn acceptor(Https { cert_file, key_file, .. }: &Https) -> anyhow::Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(cert_file).and_then(Iterator::collect);
    let chain =
        chain.with_context(|| format!("cannot read a PEM certificate from {}", cert_file.display()))?;
    let key = PrivateKeyDer::from_pem_file(key_file)
        .with_context(|| format!("cannot read a PEM key from {}", key_file.display()))?;
    let config = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .with_context(|| format!("cannot use {} with {}", cert_file.display(), key_file.display()))?;
    Ok(Arc::new(config).into())
}
