//! `torpor cp`.

mod inward;
mod outward;

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use anyhow::bail;
use axum::body::Body;
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use torpor_system::{error::Coded, id::Id};

use super::{Context, select::resolve};
use crate::api::{Answer, Client};

#[derive(clap::Args)]
#[command(
    after_help = "As with `cp -r`, a destination that is a directory gets the source inside it. Modes, \
    modification times, symlinks, hard links and FIFOs are kept. A copy out of a sandbox has no set-id program, \
    capability or device. `-` is standard input or output."
)]
pub struct Cp {
    /// Who owns the files made in the sandbox [default: the image's user, or else root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// PATH or ID:PATH
    source: OsString,
    /// ID:PATH or PATH
    destination: OsString,
}

struct Guest<'a> {
    client: &'a Client,
    id: Id,
    user: Option<String>,
}

/// `./a:b` is a local path.
fn in_sandbox(argument: &OsStr) -> Option<(&str, &Path)> {
    let (id, rest) =
        argument.as_bytes().split_at(argument.as_bytes().iter().position(|byte| !byte.is_ascii_hexdigit())?);
    let path = rest.strip_prefix(b":")?;
    Some((str::from_utf8(id).ok()?, OsStr::from_bytes(if path.is_empty() { b"." } else { path }).as_ref()))
}

impl Cp {
    pub async fn run(self, Context { client, .. }: &Context) -> anyhow::Result<()> {
        let guest =
            async |id| anyhow::Ok(Guest { client, id: resolve(client, id).await?, user: self.user.clone() });
        match (in_sandbox(&self.source), in_sandbox(&self.destination)) {
            (None, Some((id, to))) => guest(id).await?.copy_in(self.source.as_ref(), to).await,
            (Some((id, from)), None) => guest(id).await?.copy_out(from, self.destination.as_ref()).await,
            _ => bail!("exactly one of the two paths must be in a sandbox, written ID:PATH"),
        }
    }
}

impl Guest<'_> {
    async fn call(
        &self,
        method: Method,
        route: &str,
        query: &[(&str, &OsStr)],
        body: Body,
    ) -> anyhow::Result<Answer> {
        let pairs = query.iter().copied().chain(self.user.iter().map(|user| ("user", user.as_ref())));
        let pairs =
            pairs.map(|(key, value)| format!("{key}={}", percent_encode(value.as_bytes(), NON_ALPHANUMERIC)));
        let query = Vec::from_iter(pairs).join("&");
        self.client.send(method, &format!("/v1/sandboxes/{}/files{route}?{query}", self.id), body).await
    }

    async fn get(&self, route: &str, path: &Path) -> anyhow::Result<Answer> {
        self.call(Method::GET, route, &[at(path)], Body::empty()).await
    }

    /// Follows a symlink, as a path that was typed should.
    async fn is_dir(&self, path: &Path) -> anyhow::Result<bool> {
        match self.get("/list", path).await {
            Err(error) if !error.is::<Coded>() => Err(error),
            listed => Ok(listed.is_ok()),
        }
    }
}

fn at(path: &Path) -> (&str, &OsStr) {
    ("path", path.as_ref())
}

/// `dir/.` has none, so its contents are copied and not itself.
fn last_name(path: &Path) -> Option<&OsStr> {
    let name = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|name| !name.is_empty())?;
    (name != b"." && name != b"..").then(|| OsStr::from_bytes(name))
}
