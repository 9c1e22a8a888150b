//! Making a checkpoint ready for a new VMM. Its own files stay as they are, so it can be restored again.

use std::path::PathBuf;

use anyhow::ensure;
use fs_err as fs;
use torpor_system::error::Code;
use torpor_vmm::{Overlay, Paths, Site, Source, jail::Cell};

use super::{Checkpoint, Depth, ProvenVmm, VmDir, check::as_damage, ram};

pub struct Restore {
    pub source: Source,
    links: Vec<(String, PathBuf)>,
    dir: VmDir,
}

impl Restore {
    pub fn site<'a>(&self, cell: &'a Cell) -> Site<'a> {
        Site { links: self.links.clone(), ..self.dir.site(cell) }
    }
}

impl Checkpoint {
    /// Refuses a VMM that cannot restore it.
    pub fn check_vmm(&self, proven: &ProvenVmm) -> anyhow::Result<()> {
        let saved_by = &self.vm()?.vmm;
        let advice = "serve with that VMM, or rebuild the template";
        ensure!(
            proven.vmm.restores(saved_by),
            Code::SnapshotIncompatible.with(format!(
                "the snapshot was made by {saved_by}, and {} cannot restore it; {advice}",
                proven.vmm
            ))
        );
        Ok(())
    }

    /// Does all that must come before the VMM starts, such as making a new live disk. The directory must have no VMM.
    pub fn begin_restore(&mut self, proven: &ProvenVmm) -> anyhow::Result<Restore> {
        self.check_vmm(proven)?;
        self.dir.forget_run()?;
        if !proven.overlays() {
            self.verify(Depth::Start)?;
            self.merge_now(proven, Default::default())?;
        }
        let (vm, inside, is_layered) = (self.vm()?, VmDir::from_inside(), proven.vmm.takes_layered_disks());
        let links = match &self.disk {
            Some(_) if is_layered => self.make_overlay().map_err(as_damage)?,
            Some(_) => {
                self.write_disk(&self.dir.raw_disk()).map_err(as_damage)?;
                fs::File::open(self.dir.raw_disk())?.sync_all().map(|()| Vec::new())?
            }
            None => Vec::new(),
        };
        let base = self.ram.as_ref().map(|ram| &ram.base);
        let paths = Paths {
            memory: base.map(|base| base.name.under(inside.dir())).unwrap_or_default(),
            root: self.root.as_ref().map(|root| root.name.under(inside.dir())),
            disk: self.disk.as_ref().map(|_| if is_layered { inside.overlay() } else { inside.raw_disk() }),
            is_layered,
        };
        let source = Source {
            config: paths.put_in(vm.config.as_bytes(), &vm.vmm).map_err(as_damage)?,
            state: fs::read(self.path(vm.state.name)).map_err(|error| as_damage(error.into()))?.into(),
            memory: paths.memory,
            memory_bytes: base.map_or(0, |base| base.bytes),
            takes_overlay: proven.overlays(),
        };
        Ok(Restore { source, links, dir: self.dir.clone() })
    }

    /// Checks its files, which can be done while the VMM starts. Gives the pages that are to be written into that.
    pub fn overlay(&self) -> anyhow::Result<Option<Overlay>> {
        self.verify(Depth::Start)?;
        let (_, stack) = self.ram()?;
        ram::read_ahead(&stack);
        let has_pages = !stack.covered().is_empty();
        Ok(has_pages.then(|| Box::new(move |memory: &_| ram::lay(&stack, memory)) as Overlay))
    }
}
