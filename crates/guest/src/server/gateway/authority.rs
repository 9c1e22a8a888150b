//! The certificate authority with which the agent answers TLS for the hosts that the gateway opens.
//!
//! Its key is only in this guest's RAM, and only this guest trusts it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    ConfigBuilder, ServerConfig, crypto::ring, pki_types::PrivatePkcs8KeyDer, server::WantsServerCert,
};
use torpor_common::{lock, random};

const MOST_CACHED: usize = 256;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    cached: Mutex<HashMap<String, Arc<ServerConfig>>>,
}

#[expect(
    deprecated,
    reason = "these connections never leave the guest, so they need no post-quantum key exchange"
)]
pub fn tls_server() -> Result<ConfigBuilder<ServerConfig, WantsServerCert>, rustls::Error> {
    let builder = ServerConfig::builder_with_provider(ring::default_provider().into());
    Ok(builder.with_safe_default_protocol_versions()?.with_no_client_auth())
}

// Certificates keep rcgen's dates, from 1975 to 4096. So they are valid whatever the guest's clock says, and however
// long a snapshot has been stored.
impl Authority {
    pub fn new() -> Result<Self, rcgen::Error> {
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(DnType::CommonName, format!("torpor gateway {}", hex::encode(random::<4>())));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self {
            issuer: CertifiedIssuer::self_signed(params, KeyPair::generate()?)?,
            cached: Mutex::default(),
        })
    }

    /// In PEM.
    pub fn certificate(&self) -> String {
        self.issuer.pem()
    }

    pub fn server_for(&self, host: &str) -> anyhow::Result<Arc<ServerConfig>> {
        let mut cached = lock(&self.cached);
        if let Some(server) = cached.get(host) {
            return Ok(server.clone());
        }
        let (mut params, key) = (CertificateParams::new([host.to_owned()])?, KeyPair::generate()?);
        params.distinguished_name.push(DnType::CommonName, format!("{host:.64}"));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 and later insist on these.
        (params.use_authority_key_identifier_extension, params.is_ca) = (true, IsCa::ExplicitNoCa);
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let mut server = tls_server()?.with_single_cert(chain, key.into())?;
        server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        if cached.len() >= MOST_CACHED {
            cached.clear();
        }
        Ok(cached.entry(host.into()).or_insert(server.into()).clone())
    }
}
