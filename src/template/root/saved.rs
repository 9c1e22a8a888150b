//! Reading the files of a saved guest. The guest takes no part.

use std::io;

use anyhow::Context;
use fs_err::os::unix::fs::FileExt;
use torpor_diff::{Files, Form};
use torpor_guest::init::ALL_MODULES_DIR;
use torpor_snapshot::{Checkpoint, Depth, Image, Part};
use torpor_system::error::Code;

use super::{
    archive::{Attributes, Kind},
    tree::Tree,
};

/// The agent rewrites these, as a container runtime would mount its own over them. So a step's changes to them are not kept.
const AGENTS_OWN: [&str; 3] = ["etc/hostname", "etc/hosts", "etc/resolv.conf"];

struct Reader(Image);

impl torpor_diff::Image for Reader {
    fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read_at(offset, bytes)
    }
}

/// The two images that hold a checkpoint's files. This blocks.
pub fn files_of(checkpoint: &Checkpoint) -> anyhow::Result<Files> {
    let image = |part| {
        let found =
            checkpoint.image(part)?.context(Code::Conflict.with("a bare kernel has no files to compare"))?;
        anyhow::Ok(Box::new(Reader(found)))
    };
    let files = Files { root: image(Part::Root)?, disk: image(Part::Disk)? };
    let unflushed = "a guest did not write its files out before it was saved, so its disk may lack some of them; \
                     if it is a sandbox, resume it and try again, or reboot it";
    anyhow::ensure!(checkpoint.is_flushed, Code::Conflict.with(unflushed));
    checkpoint.without_memory().verify(Depth::Start).map(|()| files)
}

impl Tree {
    /// The kernel's modules, which the guest does not see where they are stored, come only `with_modules`.
    pub fn read_guest(&mut self, checkpoint: &Checkpoint, with_modules: bool) -> anyhow::Result<()> {
        let from_root = Vec::from_iter(AGENTS_OWN.into_iter().chain(with_modules.then_some(ALL_MODULES_DIR)));
        let allowance = self.allowance.clone();
        torpor_diff::read(files_of(checkpoint)?, &from_root, |file| {
            let kind = match &file.form {
                Form::Regular => Kind::File,
                Form::Directory => Kind::Directory,
                Form::Symlink(target) => Kind::Symlink(target.clone()),
                Form::HardLink(first) => Kind::HardLink(first.clone()),
                Form::Fifo => Kind::Fifo,
                Form::Device => Kind::Device,
            };
            let ((uid, gid), extended) = (file.owner, file.extended.clone());
            let attributes = Attributes { mode: file.mode, uid, gid, modified: file.modified, extended };
            self.add(file.path, &kind, &attributes, |to| {
                let length = file.contents(|block, offset| {
                    allowance.spend(block.len() as u64)?;
                    Ok(to.write_all_at(block, offset)?)
                })?;
                Ok(to.set_len(length)?)
            })
        })
    }
}
