//! `torpor template build NAME DIR`: sending a Dockerfile and its files to the daemon.

use std::{
    collections::HashMap,
    io::Write,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::Context;
use axum::body::Body;
use fs_err as fs;
use futures_util::TryStreamExt;
use hyper::Method;
use torpor_dockerfile::{Dockerfile, Ignore};
use torpor_gateway::Pattern;
use torpor_system::{output, pipe::written_by};

use crate::api::{
    Client,
    wire::{BuildLine, BuildRequest, LARGEST_JSON, Template, TemplateRequest},
};

const HEADING: &str = "With DIR";

#[derive(clap::Args)]
pub struct Options {
    /// A directory with a Dockerfile, and the files that it copies. Its steps run in a sandbox
    #[arg(conflicts_with_all = ["root", "image", "tag", "modules", "initramfs", "cmdline"])]
    pub dir: Option<PathBuf>,
    /// The Dockerfile [default: DIR/Dockerfile, or DIR/Containerfile]
    #[arg(short, long, requires = "dir", help_heading = HEADING)]
    file: Option<PathBuf>,
    /// A value for an ARG. With no value, it is taken from the environment
    #[arg(long, value_name = "NAME[=VALUE]", requires = "dir", help_heading = HEADING)]
    build_arg: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE", requires = "dir", help_heading = HEADING)]
    target: Option<String>,
    /// Run every step, even if it is cached
    #[arg(long, requires = "dir", help_heading = HEADING)]
    no_cache: bool,
    /// Let the steps reach only these [default: every public address]
    #[arg(long, value_name = "HOST", value_delimiter = ',', requires = "dir", help_heading = HEADING)]
    allow: Option<Vec<String>>,
    /// Never let the steps reach these
    #[arg(long, value_name = "HOST", value_delimiter = ',', requires = "dir", help_heading = HEADING)]
    deny: Vec<String>,
}

fn read(path: &Path) -> anyhow::Result<String> {
    anyhow::ensure!(
        fs::metadata(path)?.len() <= LARGEST_JSON as u64,
        "{path:?} is larger than the limit of 1 MiB"
    );
    String::from_utf8(fs::read(path)?)
        .with_context(|| format!("{path:?} is not UTF-8 text; save it as UTF-8"))
}

fn patterns(texts: Vec<String>) -> anyhow::Result<Vec<Pattern>> {
    Ok(serde_json::from_value(
        texts.iter().map(|text| text.trim()).filter(|text| !text.is_empty()).collect(),
    )?)
}

pub async fn build(
    client: &Client,
    dir: PathBuf,
    options: Options,
    shared: TemplateRequest,
) -> anyhow::Result<Template> {
    anyhow::ensure!(
        fs::metadata(&dir)?.is_dir(),
        "{dir:?} is not a directory; to name a Dockerfile, use --file"
    );
    let usual =
        ["Dockerfile", "Containerfile"].into_iter().map(|name| dir.join(name)).find(|file| file.exists());
    let file =
        options.file.or(usual).with_context(|| format!("{dir:?} has no Dockerfile; name one with --file"))?;
    let dockerfile = read(&file)?;
    Dockerfile::parse(&dockerfile).with_context(|| format!("cannot use {file:?}"))?;
    let lists = [file.with_added_extension("dockerignore"), dir.join(".dockerignore")];
    let ignore = match lists.iter().find(|list| list.exists()) {
        Some(list) => Ignore::parse(&read(list)?).with_context(|| format!("cannot use {list:?}"))?,
        None => Ignore::default(),
    };
    let argument = |text: &String| match text.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((text.clone(), std::env::var(text).ok()?)),
    };
    let TemplateRequest {
        name,
        kernel,
        vcpus,
        memory,
        disk,
        entrypoint,
        setup,
        code_kernels,
        network,
        replace,
        ..
    } = shared;
    let request = BuildRequest {
        name,
        dockerfile,
        ignore: String::new(),
        build_args: options.build_arg.iter().filter_map(argument).collect(),
        target: options.target,
        no_cache: options.no_cache,
        allow: options.allow.map(patterns).transpose()?,
        deny: patterns(options.deny)?,
        kernel,
        vcpus,
        memory,
        disk,
        entrypoint,
        setup,
        code_kernels,
        network,
        replace,
    };
    let (failure, mut failed) = tokio::sync::oneshot::channel();
    let body = Body::from_stream(written_by(move |to| {
        writeln!(to, "{}", serde_json::to_string(&request)?)?;
        to.flush()?;
        // The HTTP client would report this as a lost connection.
        pack(&dir, &ignore, to)
            .map_err(|error| (failure.send(error), anyhow::anyhow!("cannot send the files")).1)
    }));
    let answer = client.send(Method::POST, "/v1/builds", body).await;
    let mut lines = answer.map_err(|error| failed.try_recv().unwrap_or(error))?.lines();
    while let Some(line) = lines.try_next().await? {
        match line {
            BuildLine::Step(step) => output::note(step),
            BuildLine::Output(text) => text.lines().for_each(|line| eprintln!("  {}", output::tame(line))),
            BuildLine::Template(template) => return Ok(*template),
            BuildLine::Error(error) => return Err(error.into()),
        }
    }
    anyhow::bail!("lost the daemon before the build had finished")
}

/// No link is followed.
fn pack(dir: &Path, ignore: &Ignore, to: impl Write) -> anyhow::Result<()> {
    let (mut archive, mut first_names) = (tar::Builder::new(to), HashMap::new());
    archive.follow_symlinks(false);
    let mut entries = walkdir::WalkDir::new(dir).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let (name, found) = (entry.path().strip_prefix(dir)?, fs::symlink_metadata(entry.path())?);
        if ignore.excludes(name) || found.file_type().is_socket() {
            if found.is_dir() && !ignore.has_exceptions() {
                entries.skip_current_dir();
            }
            continue;
        }
        let first = (found.is_file() && found.nlink() > 1)
            .then(|| &*first_names.entry((found.dev(), found.ino())).or_insert(name.to_owned()));
        let sent = match first.filter(|first| *first != name) {
            Some(first) => {
                let mut header = tar::Header::new_gnu();
                header.set_metadata(&found);
                header.set_entry_type(tar::EntryType::Link);
                header.set_size(0);
                archive.append_link(&mut header, name, first)
            }
            None => archive.append_path_with_name(entry.path(), name),
        };
        sent.with_context(|| format!("cannot send {:?}", entry.path()))?;
    }
    Ok(archive.into_inner()?.flush()?)
}
