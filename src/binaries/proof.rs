//! Trying the memory method on a small VM, since no VMM promises any of what it rests on.

use std::{path::Path, sync::Arc};

use anyhow::{Context, ensure};
use fs_err as fs;
use torpor_snapshot::{Facts, Method, ProvenVmm, Unsynced, VmDir, capture, capture_base};
use torpor_system::{
    error::{Code, Coded},
    id::Id,
    size::{Size, page_size},
};
use torpor_vmm::{Blueprint, GuestMemory, Starter, Vmm, jail::Cell};

use super::halting;

const MEMORY: Size = Size::mib(32);
/// Well clear of the kernel and the VMM's tables.
const SCRATCH: u64 = 24 << 20;

#[derive(Clone, Debug)]
pub struct ProofReport {
    pub proven: ProvenVmm,
    /// Why the method is [`Method::Full`], where that was not asked for.
    pub shortfall: Option<String>,
}

/// Finds the best method, up to `wanted`, for this VMM on the file system of the empty `dir`.
///
/// An error means that the VMM cannot boot and snapshot a VM here at all.
pub async fn prove(starter: &Starter, dir: &Path, wanted: Method) -> anyhow::Result<ProofReport> {
    let cell = starter.jail.cell(Id::random().as_str(), 1, MEMORY);
    let bench = Bench { starter, cell, vm_dir: VmDir::at(dir.join("template")) };
    bench.vm_dir.create_dirs()?;
    let release = starter.identify(&bench.vm_dir.site(&bench.cell)).await;
    let mut proven =
        ProvenVmm { vmm: release.map_err(|error| Starter::explain(error, None))?, method: wanted };
    bench.make_template(&proven).await.map_err(|error| Starter::explain(error, Some(&proven.vmm)))?;
    let mut shortfall = None;
    if wanted == Method::Diff
        && let Err(error) = bench.round_trip(&proven, VmDir::at(dir.join("clone"))).await
    {
        if Coded::from(&error).code == Code::NoDiskSpace {
            return Err(error);
        }
        (proven.method, shortfall) = (Method::Full, Some(format!("{error:#}")));
    }
    Ok(ProofReport { proven, shortfall })
}

struct Bench<'a> {
    starter: &'a Starter,
    cell: Cell,
    vm_dir: VmDir,
}

impl Bench<'_> {
    async fn make_template(&self, proven: &ProvenVmm) -> anyhow::Result<()> {
        let mut blueprint =
            Blueprint { vcpus: 1, memory: MEMORY, kernel: halting::kernel().into(), ..Blueprint::default() };
        let site = self.vm_dir.prepare_boot(&self.cell, &mut blueprint)?;
        let vmm = self.starter.to_boot(&site, &proven.vmm, &blueprint).await?;
        vmm.boot(&blueprint).await?;
        let mut captured = capture_base(&vmm, &self.vm_dir, Facts::default()).await?;

        let base = fs::File::options().write(true).open(self.vm_dir.base())?;
        std::os::unix::fs::FileExt::write_all_at(base.file(), &pages(&[1, 1, 1, 1]), SCRATCH)?;
        Ok(captured.seal(Unsynced::All)?)
    }

    async fn restore(&self, vm_dir: &VmDir, proven: &ProvenVmm) -> anyhow::Result<(Arc<Vmm>, GuestMemory)> {
        let overlay = torpor_snapshot::prepare(vm_dir, proven, MEMORY)?.overlay;
        let (site, source) = (vm_dir.site(&self.cell), vm_dir.source(proven));
        let (vmm, _) = self.starter.to_restore(&site, &proven.vmm, &source, async { Ok(()) }).await?;
        vmm.restore(&source, overlay, async { Ok(()) }).await?;
        vmm.pause().await?;
        let memory =
            GuestMemory::open(vmm.process().pid(), &vm_dir.base()).context("cannot read guest RAM")?;
        Ok((vmm, memory))
    }

    /// Changes one page and zeroes another, between pages that stay, and looks for all four again.
    async fn round_trip(&self, proven: &ProvenVmm, clone: VmDir) -> anyhow::Result<()> {
        self.vm_dir.clone_to(&clone)?;
        let page = page_size() as u64;
        let (vmm, memory) = self.restore(&clone, proven).await?;
        ensure!(
            memory.changed()?.bytes() < MEMORY.0 / 2,
            "the VMM's restore leaves most pages looking changed"
        );
        memory.write_parts([(SCRATCH + page, &pages(&[2, 0])[..])])?;
        let mut captured = capture(&vmm, proven, &clone, None, Facts::default()).await?;
        captured.seal(Unsynced::All)?;
        captured.keep();
        vmm.stop().await;

        let (vmm, memory) = self.restore(&clone, proven).await?;
        let mut found = pages(&[9; 4]);
        memory.read(SCRATCH, &mut found)?;
        vmm.stop().await;
        ensure!(
            found == pages(&[1, 2, 0, 1]),
            "the VMM does not skip the holes in a memory file, as v52 does"
        );
        Ok(())
    }
}

fn pages(fills: &[u8]) -> Vec<u8> {
    fills.iter().flat_map(|fill| std::iter::repeat_n(*fill, page_size())).collect()
}
