//! What opens a TCP connection to an agent: the host sends the secret, and the agent says `OK`.
//!
//! Until then the agent parses nothing. The connection is not encrypted.

use std::{fmt, io, path::Path, time::Duration};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use torpor_common::random;

const LENGTH: usize = 64;
const WELCOME: [u8; 3] = *b"OK\n";
/// How long a stranger may hold a connection open.
const PATIENCE: Duration = Duration::from_secs(10);

/// The default is one that no agent takes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Secret(String);

impl Secret {
    pub fn random() -> Self {
        Self(hex::encode(random::<{ LENGTH / 2 }>()))
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = fs_err::read_to_string(path)?;
        ensure!(text.len() == LENGTH, "{} does not hold a secret of {LENGTH} bytes", path.display());
        Ok(Self(text))
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub async fn present(&self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_all(self.as_bytes()).await?;
        let mut answer = [0; WELCOME.len()];
        match stream.read_exact(&mut answer).await {
            Ok(_) if answer == WELCOME => Ok(()),
            _ => Err(io::Error::other("whatever listens there does not take this sandbox's secret")),
        }
    }

    pub async fn demand(&self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
        let mut offered = [0; LENGTH];
        tokio::time::timeout(PATIENCE, stream.read_exact(&mut offered)).await??;
        if !bool::from(offered.as_slice().ct_eq(self.as_bytes())) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        stream.write_all(&WELCOME).await
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}
