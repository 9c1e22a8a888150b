//! Compaction: giving a checkpoint fewer or smaller files, with the same contents.
//!
//! A [`Job`] needs no lock on the checkpoint, so its guest may run meanwhile. It leaves a [`Rewrite`], which the
//! checkpoint's owner applies if the files that it replaces are still the checkpoint's.

use std::io;

use fs_err as fs;
use tokio_util::sync::CancellationToken;
use torpor_system::{fault, ranges::Ranges, size::Size, sparse};

use super::{
    Checkpoint, Depth, Image, ProvenVmm,
    check::as_damage,
    checkpoint::{Plain, Ram},
    disk, in_place,
    layer::{Content, Layer, Writer},
    name::{Draft, Kind, Name},
    page::{PAGE, ZEROS, pages_of},
    ram,
    stack::Stack,
    sum::Memo,
};

/// How many layers are enough for small ones to be merged in the background, and how many there may be at most.
const RAM_LAYERS: (usize, usize) = (12, 32);
/// Cloud Hypervisor follows no more than ten.
const DISK_LAYERS: (usize, usize) = (4, 9);
/// In pages. Less than this is never worth freeing.
const TRIFLE: u64 = 256;

#[derive(Clone, Debug)]
pub struct Policy {
    /// The VMM that is to restore the checkpoint.
    pub proven: ProvenVmm,
    /// The setting `merge_threshold`.
    pub threshold: Size,
    /// Whether the guest has been paused for long enough to be compressed.
    pub packs: bool,
}

#[derive(Debug, PartialEq)]
enum Task {
    /// Writes the layers of RAM into a base that nothing else uses.
    Fold,
    /// Writes them into a copy of the base.
    Rebase,
    /// Puts what still counts in these layers of RAM into one.
    Merge(Vec<usize>),
    /// Compresses these layers of RAM into one, with the base if that is set.
    Pack(Vec<usize>, bool),
    /// Puts what still counts in the disk's layers from this one up into one.
    MergeDisk(usize),
    /// Frees the blocks that no longer count, in the disk's layers that nothing else uses.
    Trim,
}

pub struct Job {
    checkpoint: Checkpoint,
    stack: Stack,
    task: Task,
    /// The disk space that it may take.
    pub cost: u64,
}

/// New files, which are deleted unless this is applied.
pub struct Rewrite {
    files: Vec<(Draft, Name)>,
    change: Change,
}

enum Change {
    Ram { old: Ram, base: Name, layers: Vec<Name> },
    Disk { old: Vec<Name>, new: Name },
}

/// The first of the top layers that are worth merging. A page is copied only into a layer of at least half as much again,
/// so it is copied few times. `None` stands for a layer that is best left alone.
fn top_layers(sizes: &[Option<u64>]) -> usize {
    let (mut first, mut total) = (sizes.len(), 0);
    while let Some(Some(size)) = sizes[..first].last()
        && (first == sizes.len() || *size <= 2 * total + 16)
    {
        (first, total) = (first - 1, total + size);
    }
    first
}

/// To rewrite a shared layer would only make a second copy, and a packed one would grow.
fn is_own(layer: &Layer) -> bool {
    !layer.is_shared && !layer.is_packed()
}

/// The top layers to merge, of those from `lowest` up, if there are too many.
fn crowd(stack: &Stack, lowest: usize, (many, most): (usize, usize)) -> Option<usize> {
    let (count, is_pressing) = (stack.layers.len(), stack.layers.len() + 1 >= most);
    let size = |(layer, live)| (is_pressing || is_own(layer)).then_some(live);
    let first = top_layers(&Vec::from_iter(stack.layers.iter().zip(stack.live()).map(size))).max(lowest);
    (count > many && (is_pressing || first + 2 <= count)).then(|| first.min(count - 2))
}

impl Checkpoint {
    /// The job that is most worth doing, if any is.
    pub fn due(&self, policy: &Policy) -> anyhow::Result<Option<Job>> {
        let stack = self.disk_stack()?;
        let task = match crowd(&stack, 1, if policy.packs { (2, DISK_LAYERS.1) } else { DISK_LAYERS }) {
            Some(first) => return Ok(Some(self.job(stack, Task::MergeDisk(first)))),
            None => in_place::is_trim_due(&stack)?.then(|| self.job(stack, Task::Trim)),
        };
        Ok(self.due_in_ram(policy)?.or(task))
    }

    fn due_in_ram(&self, Policy { proven, threshold, packs }: &Policy) -> anyhow::Result<Option<Job>> {
        let (ram, stack) = self.ram()?;
        let base = fs::File::open(self.path(ram.base.name))?;
        let owns_base = std::os::unix::fs::MetadataExt::nlink(&base.metadata()?) == 1;
        let (covered, live, indexes) = (stack.covered(), stack.live(), 0..stack.layers.len());
        let is_forced = !stack.layers.is_empty() && (!proven.overlays() || *threshold == Size(0));
        let task = if *packs {
            let takes_base = owns_base && !sparse::data_ranges(&base)?.is_empty();
            let has_work =
                takes_base || indexes.clone().any(|index| is_own(&stack.layers[index]) && live[index] > 0);
            let taken = indexes.filter(|index| takes_base || !stack.layers[*index].is_shared);
            has_work.then(|| Task::Pack(taken.collect(), takes_base))
        } else if owns_base
            && (is_forced
                || covered.bytes() > threshold.0 / 4 && stack.layers.iter().all(|layer| !layer.is_shared))
        {
            Some(Task::Fold)
        } else if is_forced
            || covered.bytes() > threshold.0
                && ram::is_worth_a_base(&covered, &sparse::data_ranges(&base)?, *threshold)
        {
            Some(if owns_base { Task::Fold } else { Task::Rebase })
        } else {
            let dead = |index: &usize| stack.layers[*index].size() - live[*index];
            let worn = Vec::from_iter(
                indexes
                    .clone()
                    .filter(|index| is_own(&stack.layers[*index]) && dead(index) * 4 > live[*index]),
            );
            let is_wasteful = worn.iter().map(dead).sum::<u64>() > TRIFLE.max(live.iter().sum::<u64>() / 4);
            let crowded = || crowd(&stack, 0, RAM_LAYERS).map(|first| Vec::from_iter(first..indexes.end));
            is_wasteful.then_some(worn).or_else(crowded).map(Task::Merge)
        };
        let base_bytes = std::os::unix::fs::MetadataExt::blocks(&base.metadata()?) * 512;
        Ok(task.map(|task| {
            let copies_base = matches!(task, Task::Rebase | Task::Pack(_, true));
            let job = self.job(stack, task);
            Job { cost: job.cost + if copies_base { base_bytes } else { 0 }, ..job }
        }))
    }

    fn job(&self, stack: Stack, task: Task) -> Job {
        let is_copied = |index: usize| match &task {
            Task::Merge(taken) | Task::Pack(taken, _) => taken.contains(&index),
            Task::MergeDisk(first) => index >= *first,
            other => *other != Task::Trim,
        };
        let pages: u64 = stack
            .live()
            .into_iter()
            .enumerate()
            .filter(|(index, _)| is_copied(*index))
            .map(|(_, live)| live)
            .sum();
        Job { checkpoint: self.clone(), cost: pages * PAGE as u64, stack, task }
    }

    fn do_now(&mut self, job: Job) -> anyhow::Result<()> {
        let rewrite = job.run(&CancellationToken::new(), ())?;
        Ok(rewrite.map_or(Ok(false), |rewrite| rewrite.apply(self)).map(drop)?)
    }

    /// Merges layers if there is no room for another, as when the guest has never been paused for long.
    pub(super) fn make_room(&mut self) -> anyhow::Result<()> {
        if self.ram.as_ref().is_some_and(|ram| ram.layers.len() >= RAM_LAYERS.1) {
            let stack = self.ram()?.1;
            let taken = crowd(&stack, 0, RAM_LAYERS).unwrap_or(0)..stack.layers.len();
            self.do_now(self.job(stack, Task::Merge(taken.collect())))?;
        }
        if self.disk.as_ref().is_some_and(|disk| disk.layers.len() >= DISK_LAYERS.1) {
            let stack = self.disk_stack()?;
            let first = crowd(&stack, 1, DISK_LAYERS).unwrap_or(1);
            self.do_now(self.job(stack, Task::MergeDisk(first)))?;
        }
        Ok(())
    }

    /// Merges its layers of RAM into a base if that is due, and commits it. No job and no VMM may be at work on it.
    pub fn merge_now(&mut self, proven: &ProvenVmm, threshold: Size) -> anyhow::Result<()> {
        let job = self.due_in_ram(&Policy { proven: proven.clone(), threshold, packs: false })?;
        let Some(job) = job.filter(|job| matches!(job.task, Task::Fold | Task::Rebase)) else {
            return Ok(());
        };
        let merged = self.do_now(job).and_then(|()| Ok(self.commit()?));
        merged.and(self.dir.sweep())
    }
}

impl Job {
    /// What events call it.
    pub fn event(&self) -> &'static str {
        match self.task {
            Task::Pack(..) => "pack",
            Task::Trim => "trim",
            _ => "merge",
        }
    }

    /// Whether its work is still of use after the guest has run and been captured again.
    pub fn is_lasting(&self) -> bool {
        matches!(self.task, Task::MergeDisk(_))
    }

    /// Once `stop` is cancelled it soon fails, and leaves the checkpoint as it was. It drops `turn` as soon as it has no
    /// more changes to make to the checkpoint's own files, and until then nothing else may read or link those.
    pub fn run(self, stop: &CancellationToken, turn: impl Sized) -> anyhow::Result<Option<Rewrite>> {
        let go_on =
            || if stop.is_cancelled() { Err(io::Error::from(io::ErrorKind::Interrupted)) } else { Ok(()) };
        let (Self { checkpoint, stack, task, .. }, mut turn) = (&self, Some(turn));
        turn.take_if(|_| !matches!(task, Task::Fold | Task::Trim));
        fault::step("compact.begun")?;
        let (draft, dir) = (Draft::under(checkpoint.dir.dir()), checkpoint.dir.dir());
        let rewrite = match (task, &checkpoint.ram, &checkpoint.disk) {
            (Task::Trim, ..) => return Ok(in_place::trim(stack, go_on).map(|()| None)?),
            (Task::MergeDisk(first), _, Some(disk)) => {
                let new = Name::new(
                    Kind::Disk,
                    disk::merge(stack, *first, disk.bytes, &draft, go_on).map_err(as_damage)?,
                );
                Memo::vouch(&draft.0)?;
                Some(Rewrite {
                    files: vec![(draft, new)],
                    change: Change::Disk { old: disk.layers[*first..].into(), new },
                })
            }
            (Task::Fold | Task::Rebase, Some(ram), _) => {
                let (old, base) = (ram.base.name.under(dir), Name::new(Kind::Base, ram.sum));
                if *task == Task::Fold {
                    in_place::fold(&old, stack, go_on)?;
                    fs::hard_link(old, &draft.0)?;
                } else {
                    self.verify_ram()?;
                    ram::flatten(&old, stack, &Ranges::default(), &draft, go_on)?;
                }
                Some(Rewrite {
                    files: vec![(draft, base)],
                    change: Change::Ram { old: ram.clone(), base, layers: Vec::new() },
                })
            }
            (Task::Merge(taken), Some(ram), _) => self.merge(ram, taken, None, draft, go_on)?,
            (Task::Pack(taken, takes_base), Some(ram), _) => {
                self.merge(ram, taken, Some(*takes_base), draft, go_on)?
            }
            _ => None,
        };
        drop(turn);
        fault::step("compact.written")?;
        // The owner's commit then has nothing large to wait for.
        for (draft, _) in rewrite.iter().flat_map(|rewrite| &rewrite.files) {
            go_on().and_then(|()| fs::File::open(&draft.0)?.sync_all())?;
        }
        Ok(rewrite)
    }

    /// A base has no hashes that would show damage as it is copied.
    fn verify_ram(&self) -> anyhow::Result<()> {
        Checkpoint {
            ram: self.checkpoint.ram.clone(),
            dir: self.checkpoint.dir.clone(),
            ..Checkpoint::default()
        }
        .verify(Depth::Full)
    }

    /// `packing` is set to compress the new layer, with whether it takes in the base.
    fn merge(
        &self,
        ram: &Ram,
        taken: &[usize],
        packing: Option<bool>,
        draft: Draft,
        go_on: impl Fn() -> io::Result<()>,
    ) -> anyhow::Result<Option<Rewrite>> {
        let (stack, dir) = (&self.stack, self.checkpoint.dir.dir());
        let (mut writer, mut files, mut base) =
            (Writer::new(draft.create()?, 0, packing.is_some()), Vec::new(), ram.base.name);
        if packing == Some(true) {
            self.verify_ram()?;
            let mut image = Image::over(&base.under(dir), stack.clone())?;
            let extent = image.extent();
            image.read(&extent, |bytes, at| {
                let mut pages =
                    (pages_of(at..at).start..).zip(bytes.chunks(PAGE)).filter(|(_, bytes)| **bytes != ZEROS);
                go_on().and_then(|()| {
                    pages.try_for_each(|(page, bytes)| writer.add(page, Content::of(bytes), bytes))
                })
            })?;
            let blank = Draft::under(dir);
            sparse::blank(&blank.0, ram.base.bytes)?;
            base = Name::new(Kind::Base, 0);
            files.push((blank, base));
        } else {
            let add = |pages: &[(u32, &[u8])]| {
                go_on().and_then(|()| {
                    pages.iter().try_for_each(|(page, bytes)| writer.add(*page, Content::of(bytes), bytes))
                })
            };
            stack.read(&stack.in_file_order(|layer| taken.contains(&layer)), add).map_err(as_damage)?;
            let masks = stack
                .pieces
                .iter()
                .filter(|piece| piece.run.content == Content::Base && taken.contains(&piece.layer));
            writer.runs.extend(masks.filter(|_| taken.len() < stack.layers.len()).map(|piece| piece.run));
        }
        let (unpacked, name) =
            (u64::from(writer.slot) * PAGE as u64, Name::new(Kind::Pages, writer.finish()?));
        // A resume would have to unpack all of a base that it now only maps.
        if packing == Some(true) && fs::metadata(&draft.0)?.len() > unpacked / 8 * 7 {
            return Ok(None);
        }
        files.push((draft, name));
        let kept =
            ram.layers.iter().enumerate().filter(|(index, _)| !taken.contains(index)).map(|(_, name)| *name);
        // Nothing covers what counts, so it can go on top.
        Ok(Some(Rewrite {
            files,
            change: Change::Ram { old: ram.clone(), base, layers: kept.chain([name]).collect() },
        }))
    }
}

impl Rewrite {
    pub fn is_of_the_disk(&self) -> bool {
        matches!(self.change, Change::Disk { .. })
    }

    /// Says whether it still fitted. The checkpoint then has to be committed.
    pub fn apply(self, checkpoint: &mut Checkpoint) -> io::Result<bool> {
        let keep = || self.files.into_iter().try_for_each(|(draft, name)| draft.keep_as(name).map(drop));
        match (self.change, &mut checkpoint.ram, &mut checkpoint.disk) {
            (Change::Ram { old, base, layers }, Some(ram), _) if *ram == old => {
                keep()?;
                let base =
                    if base == old.base.name { old.base } else { Plain::at(checkpoint.dir.dir(), base)? };
                *ram = Ram { base, layers, ..old };
            }
            (Change::Disk { old, new }, _, Some(disk)) => {
                let Some(first) = disk.layers.windows(old.len()).position(|names| names == old) else {
                    return Ok(false);
                };
                keep()?;
                disk.layers.splice(first..first + old.len(), [new]);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_stay_few_and_little_is_rewritten_over_a_thousand_steps() {
        for many in [RAM_LAYERS.0, DISK_LAYERS.0] {
            let (mut sizes, mut rewritten) = (Vec::new(), 0);
            for _ in 0..1000 {
                sizes.push(Some(100));
                let first = top_layers(&sizes);
                if sizes.len() > many && first + 2 <= sizes.len() {
                    let merged: u64 = sizes.drain(first..).flatten().sum();
                    sizes.push(Some(merged));
                    rewritten += merged;
                }
                assert!(sizes.len() <= many + 3);
            }
            assert!(rewritten <= 8 * 1000 * 100, "{rewritten}");
        }
    }
}
