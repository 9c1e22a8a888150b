//! The controller's token. It is read for each call, so it can be rotated, and is never kept.

use std::{
    io::Read,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, ensure};
use torpor_system::error::Code;

use super::settings::{Settings, TOKEN_VARIABLE, variable};

const LONGEST: usize = 16 << 10;

/// It has no `Debug` and no `Display`, so that no message can take it in by accident.
pub struct Token(String);

impl Token {
    pub fn read(settings: &Settings) -> anyhow::Result<Self> {
        let (text, source) = match settings.token_file() {
            Some(path) => (read_private(&path), path.display().to_string()),
            None => (
                variable(TOKEN_VARIABLE).context("it is not set, nor is cape.token_file"),
                TOKEN_VARIABLE.into(),
            ),
        };
        let token = text.and_then(|text| {
            ensure!(text.len() <= LONGEST, "it is longer than the limit of 16 KiB");
            let token = text.trim_start_matches('\u{feff}').trim();
            ensure!(!token.is_empty(), "it is empty");
            ensure!(
                token.bytes().all(|byte| byte.is_ascii_graphic()),
                "it must hold the token alone, which is one word of ASCII"
            );
            Ok(Self(token.into()))
        });
        token.with_context(|| Code::CapeUnavailable.with(format!("cannot use the CAPE token in {source}")))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Also finds the token where it has been quoted for JSON or for a URL.
    pub fn redact(&self, text: &str) -> String {
        let json = serde_json::Value::from(self.expose()).to_string();
        let query = serde_urlencoded::to_string([("", self.expose())]).unwrap_or_default();
        let forms = [&json[1..json.len() - 1], query.strip_prefix('=').unwrap_or(&self.0), &self.0];
        forms.into_iter().fold(text.to_owned(), |text, form| text.replace(form, "<redacted>"))
    }
}

fn read_private(path: &Path) -> anyhow::Result<String> {
    // Opening a pipe would wait for its writer.
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let found = file.metadata()?;
    ensure!(found.is_file(), "it is not a regular file");
    ensure!(found.mode() & 0o077 == 0, "its group or others can access it; run `chmod 600` on it");
    Ok(std::io::read_to_string(file.take(LONGEST as u64 + 1))?)
}
