//! The key that the SDKs present, and the tokens that are made from it.

use std::{os::unix::ffi::OsStrExt, sync::Arc};

use anyhow::{Context, bail, ensure};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use subtle::ConstantTimeEq;

use crate::config::E2b;

const KEY_VARIABLE: &str = "TORPOR_E2B_API_KEY";
const LONGEST_KEY: usize = 1024;

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Key(Arc<str>);

impl Key {
    /// The variable wins over the file.
    pub fn find(settings: &E2b) -> anyhow::Result<Self> {
        match (std::env::var_os(KEY_VARIABLE).filter(|key| !key.is_empty()), &settings.key_file) {
            (Some(key), _) => Self::parse(key.as_bytes()).context(format!("cannot use {KEY_VARIABLE}")),
            (None, Some(file)) => {
                let read = || Self::parse(&std::fs::read(file)?);
                read().with_context(|| format!("cannot use the key file {}", file.display()))
            }
            (None, None) => bail!("it needs a key; set {KEY_VARIABLE}, or e2b.key_file in the config file"),
        }
    }

    fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let text = str::from_utf8(bytes).context("it is not UTF-8 text")?;
        let key = text.trim_start_matches('\u{feff}').trim();
        ensure!(!key.is_empty(), "it holds no key");
        ensure!(
            key.len() <= LONGEST_KEY && key.bytes().all(|byte| byte.is_ascii_graphic()),
            "a key is one line of up to {LONGEST_KEY} ASCII letters, digits and punctuation, with no spaces"
        );
        Ok(Self(key.into()))
    }

    pub fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }

    /// It needs no storing, and lasts as long as the key.
    pub fn token(&self, scope: Scope, sandbox: &str) -> String {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("HMAC takes a key of any length");
        hex::encode(mac.chain_update([scope as u8]).chain_update(sandbox).finalize().into_bytes())
    }
}

/// What a token opens.
#[derive(Clone, Copy)]
pub enum Scope {
    /// One sandbox's commands, files and ports.
    Access = 1,
    /// One sandbox's ports.
    Traffic = 2,
    /// The upload of a build's files that has one hash.
    Upload = 3,
    /// One volume's files.
    Volume = 4,
}
