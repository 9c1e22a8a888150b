//! The files that a build copies from: those that came with it, and other stages'.

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::Context;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncWriteExt;
use torpor_common::{files, lock};
use torpor_dockerfile::Ignore;
use torpor_system::{
    blocking,
    error::{Code, warn},
    id::Id,
    size::Size,
};

use crate::{
    sandbox::Services,
    template::{Allowance, Template, Tree},
};

const LARGEST_UPLOAD: Size = Size::gib(16);
/// Room on the host's disk is checked for this much at a time.
const STRIDE: u64 = 16 << 20;

/// A path in the state directory, whose files are removed when this is dropped, or else at the next start.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new(services: &Services) -> io::Result<Self> {
        let dir = &services.templates.scratch;
        fs_err::create_dir_all(dir).map(|()| Self(dir.join(Id::random().as_str())))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        tokio::task::spawn_blocking(move || {
            warn(files::remove(&path), "cannot remove a build's files until the next start")
        });
    }
}

/// Writes what a client or a server sends to a new file.
pub async fn receive(
    services: &Services,
    mut pieces: impl Stream<Item = io::Result<Bytes>> + Unpin,
    path: &Path,
) -> anyhow::Result<()> {
    let (mut file, mut length) = (tokio::fs::File::create_new(path).await?, 0);
    while let Some(piece) =
        pieces.try_next().await.context(Code::BadRequest.with("the files were cut short"))?
    {
        if length % STRIDE < piece.len() as u64 {
            services.sandboxes.scheduler.hold_disk(2 * STRIDE)?;
        }
        length += piece.len() as u64;
        anyhow::ensure!(
            length <= LARGEST_UPLOAD.0,
            Code::TooLarge.with(format!("the files pass the limit of {LARGEST_UPLOAD}"))
        );
        file.write_all(&piece).await?;
    }
    Ok(file.flush().await?)
}

/// Refuses bytes for which the host's disk has no room. It holds as many again, for the copy that is to be made of them.
pub fn allowance(services: &Services) -> Allowance {
    let (scheduler, held) = (services.sandboxes.scheduler.clone(), Mutex::new((0_u64, Vec::new())));
    Allowance::new(move |bytes| {
        let (left, grants) = &mut *lock(&held);
        if *left < bytes {
            // The bytes themselves must fit too, but once they are written they need no holding.
            let more = bytes.clamp(STRIDE, 1 << 60);
            let _themselves = scheduler.hold_disk(more)?;
            grants.push(scheduler.hold_disk(more)?);
            *left += more;
        }
        *left -= bytes;
        Ok(())
    })
}

/// A directory that is excluded stays if something in it is brought back.
fn leave_out(top: &Path, ignore: &Ignore) -> anyhow::Result<()> {
    let all =
        walkdir::WalkDir::new(top).min_depth(1).into_iter().map(|entry| entry.map(|entry| entry.into_path()));
    for path in all.collect::<Result<Vec<_>, _>>()?.iter().rev() {
        if ignore.excludes(path.strip_prefix(top)?) {
            let _ = std::fs::remove_file(path).or_else(|_| std::fs::remove_dir(path));
        }
    }
    Ok(())
}

/// Each is unpacked once, when it is first needed.
pub struct Sources {
    scratch: Scratch,
    trees: HashMap<String, Arc<Tree>>,
    allowance: Allowance,
}

impl Sources {
    pub fn new(services: &Services) -> io::Result<Self> {
        let scratch = Scratch::new(services)?;
        fs_err::create_dir(&scratch.0).map(|()| Self {
            scratch,
            trees: HashMap::new(),
            allowance: allowance(services),
        })
    }

    pub fn fresh_path(&self) -> PathBuf {
        self.scratch.0.join(Id::random().as_str())
    }

    pub fn fresh_tree(&self) -> io::Result<Tree> {
        Tree::create(self.fresh_path(), &self.allowance)
    }

    pub async fn of_archive(&mut self, archive: PathBuf, ignore: Arc<Ignore>) -> anyhow::Result<Arc<Tree>> {
        let unusable = Code::BadRequest.with("the build's files are not a tar archive");
        self.tree(archive.to_string_lossy().into(), move |tree| {
            tree.unpack_plain(&archive).context(unusable)?;
            leave_out(&tree.dir, &ignore)
        })
        .await
    }

    pub async fn of_stage(&mut self, files: Arc<Template>) -> anyhow::Result<Arc<Tree>> {
        self.tree(files.id().to_string(), move |tree| tree.read_guest(&files.checkpoint()?, false)).await
    }

    async fn tree(
        &mut self,
        key: String,
        fill: impl FnOnce(&mut Tree) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<Arc<Tree>> {
        if let Some(known) = self.trees.get(&key) {
            return Ok(known.clone());
        }
        let mut tree = self.fresh_tree()?;
        let tree = blocking(move || fill(&mut tree).map(|()| tree)).await?;
        Ok(self.trees.entry(key).or_insert(tree.into()).clone())
    }
}
