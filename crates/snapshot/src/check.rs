//! Holding a checkpoint's files to its manifest, so that a damaged one is refused before it runs.

use std::path::PathBuf;

use anyhow::ensure;
use fs_err as fs;
use torpor_system::error::{Code, HostFault};

use super::{
    Checkpoint,
    checkpoint::Plain,
    disk,
    layer::{Content, Layer, altered},
    name::Name,
    page,
    stack::Stack,
    sum::{self, Memo},
};

pub const REFUSAL: &str = "the snapshot cannot be used";

/// How much is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// The small files, and the large ones that there is a reason to doubt. A start checks the layers of RAM itself,
    /// as it reads them.
    Start,
    /// The layers of RAM too.
    Copy,
    Full,
}

/// For a failure to read a checkpoint, unless the host is to blame.
pub fn as_damage(flaw: anyhow::Error) -> anyhow::Error {
    if HostFault::of(flaw.as_ref()).is_some() {
        flaw
    } else {
        flaw.context(Code::SnapshotDamaged.with(REFUSAL))
    }
}

impl Checkpoint {
    pub fn verify(&self, depth: Depth) -> anyhow::Result<()> {
        self.flaws(depth).into_iter().next().map_or(Ok(()), |(_, flaw)| Err(as_damage(flaw)))
    }

    /// All of it that a reboot needs.
    pub fn without_memory(&self) -> Self {
        Self { vm: None, ram: None, ..self.clone() }
    }

    /// Each file that is not what it should be, and why.
    pub(super) fn flaws(&self, depth: Depth) -> Vec<(PathBuf, anyhow::Error)> {
        let mut verdicts = Vec::new();
        for (file, depth) in [
            (self.vm.as_ref().map(|vm| &vm.state), Depth::Full),
            (self.root.as_ref(), depth),
            (self.boot.as_ref(), depth),
        ] {
            verdicts.extend(
                file.map(|file| (file.name, self.check_plain(file, depth, |sum| Ok(sum == file.name.sum)))),
            );
        }
        if let Some(ram) = &self.ram {
            let stack = (depth > Depth::Start).then(|| {
                self.check_layers(&ram.layers, &mut verdicts, |stack, index| {
                    stack.read(&stack.in_file_order(|layer| layer == index), |_| Ok(()))
                })
            });
            // Without the layers there is no telling which of the base's pages count.
            let is_right = |sum| Ok(stack == Some(false) || self.sum_with_layers(sum)? == ram.sum);
            verdicts.push((ram.base.name, self.check_plain(&ram.base, depth, is_right)));
        }
        if let Some(disk) = &self.disk {
            self.check_layers(&disk.layers, &mut verdicts, |stack, index| disk::check(stack, index, depth));
        }
        verdicts.into_iter().filter_map(|(name, verdict)| Some((self.path(name), verdict.err()?))).collect()
    }

    /// Says whether all of their tables could be read.
    fn check_layers(
        &self,
        names: &[Name],
        verdicts: &mut Vec<(Name, anyhow::Result<()>)>,
        check: impl Fn(&Stack, usize) -> anyhow::Result<()>,
    ) -> bool {
        let mut stack = Stack::default();
        for name in names {
            verdicts.push((*name, Layer::open(&self.path(*name), name.sum).map(|layer| stack.push(layer))));
        }
        let is_whole = stack.layers.len() == names.len();
        verdicts.extend(
            names.iter().enumerate().filter(|_| is_whole).map(|(index, name)| (*name, check(&stack, index))),
        );
        is_whole
    }

    fn check_plain(
        &self,
        file: &Plain,
        depth: Depth,
        is_right: impl Fn(u64) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        let (path, found) = (self.path(file.name), Plain::at(self.dir.dir(), file.name)?);
        ensure!(
            found.bytes == file.bytes,
            "{} has {} bytes, not {}",
            path.display(),
            found.bytes,
            file.bytes
        );
        let read = || {
            let sum = if found.bytes < 1 << 20 { sum::of(&path)? } else { Memo::Audit.sum(&path)? };
            ensure!(is_right(sum)?, altered(&path));
            Ok(Vec::new())
        };
        match depth {
            Depth::Full => read().map(drop),
            _ if found == *file => Ok(()),
            _ => Memo::Start.once(&path, read).map(drop),
        }
    }

    /// Turns the checksum of the base into that of the RAM.
    pub(super) fn sum_with_layers(&self, mut sum: u64) -> anyhow::Result<u64> {
        let (ram, stack) = self.ram()?;
        page::read(&fs::File::open(self.path(ram.base.name))?, &stack.covered(), |page, bytes| {
            sum = sum
                .wrapping_sub(sum::term(page, Content::of(bytes)))
                .wrapping_add(sum::term(page, stack.content(page)));
            Ok(())
        })?;
        Ok(sum)
    }
}
