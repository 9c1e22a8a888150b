//! `torpor export` and `torpor import`.

use std::{
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, ensure};
use axum::body::Body;
use futures_util::TryStreamExt;
use hyper::Method;
use tokio_util::io::ReaderStream;
use torpor_system::{durable, output};

use super::{Context, select::resolve};
use crate::api::wire::{ImportReply, Template};

const PIECE: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Export {
    /// A sandbox, or a snapshot's or a template's name or id
    id: String,
    /// The file to write, or - for standard output. It holds all of the guest's memory, unencrypted
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Leave out the data that it shares with its template. The other host must import that template first
    #[arg(long)]
    thin: bool,
}

#[derive(clap::Args)]
pub struct Import {
    /// What `torpor export` wrote, or - for standard input
    file: PathBuf,
    /// Another name for a template or a snapshot
    #[arg(long)]
    name: Option<String>,
    /// Let it use this host's models and secrets that have the names of those that it had
    #[arg(long)]
    keep_keys: bool,
    /// Let it mount this host's volumes and directories that have the names of those that it had
    #[arg(long)]
    keep_mounts: bool,
}

impl Export {
    pub async fn run(self, Context { client, .. }: &Context) -> anyhow::Result<()> {
        let (templates, name): (Vec<Template>, _) = (client.get("/v1/templates").await?, self.id.trim());
        let subject = match templates.iter().find(|found| found.name == name || found.id.as_str() == name) {
            Some(template) => format!("templates/{}", template.id),
            None => format!("sandboxes/{}", resolve(client, name).await?),
        };
        let copy = async |to: &mut dyn Write| {
            let path = format!("/v1/{subject}/export?thin={}", self.thin);
            let mut pieces = client.send(Method::GET, &path, Body::empty()).await?.bytes();
            while let Some(piece) = pieces.try_next().await.context("the export was cut short")? {
                to.write_all(&piece)?;
            }
            anyhow::Ok(to.flush()?)
        };
        if self.output == Path::new("-") {
            ensure!(!io::stdout().is_terminal(), "an archive is not for a terminal; name a file");
            return copy(&mut io::stdout()).await;
        }
        // A device or a pipe is written to, and not replaced.
        if self.output.metadata().is_ok_and(|found| !found.is_file()) {
            return copy(&mut fs_err::File::options().write(true).open(&self.output)?).await;
        }
        let path = self.output.canonicalize().or_else(|_| std::path::absolute(&self.output))?;
        let draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path));
        let mut draft = draft.with_context(|| format!("cannot write {}", path.display()))?;
        copy(&mut draft).await?;
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
        Ok(durable::sync_parent(&path)?)
    }
}

impl Import {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        let body = if self.file == Path::new("-") {
            Body::from_stream(ReaderStream::with_capacity(tokio::io::stdin(), PIECE))
        } else {
            ensure!(!self.file.is_dir(), "{} is a directory, and not an archive", self.file.display());
            let file = fs_err::File::open(&self.file)?.into_file();
            Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from_std(file), PIECE))
        };
        let query = [
            ("name", self.name),
            ("keep_keys", Some(self.keep_keys.to_string())),
            ("keep_mounts", Some(self.keep_mounts.to_string())),
        ];
        let path = format!("/v1/import?{}", serde_urlencoded::to_string(query)?);
        let imported: ImportReply = client.send(Method::POST, &path, body).await?.json().await?;
        if *json { output::json(&imported) } else { Ok(output::line(imported.id)?) }
    }
}
