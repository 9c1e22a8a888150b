//! Trying the memory method on a small VM, since no VMM promises any of what it rests on.

use std::path::Path;

use anyhow::{Context, ensure};
use torpor_snapshot::{Checkpoint, Facts, Method, ProvenVmm, Purpose, VmDir, capture};
use torpor_system::{
    error::{Code, Coded},
    id::Id,
    size::{Size, page_size},
};
use torpor_vmm::{Blueprint, GuestMemory, Starter, jail::Cell};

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
    bench.vm_dir.create()?;
    let release = starter.identify(&bench.vm_dir.site(&bench.cell)).await;
    let mut proven =
        ProvenVmm { vmm: release.map_err(|error| Starter::explain(error, None))?, method: wanted };
    let template =
        bench.make_template(&proven).await.map_err(|error| Starter::explain(error, Some(&proven.vmm)))?;
    let mut shortfall = None;
    if wanted == Method::Diff
        && let Err(error) = bench.round_trip(&proven, template).await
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
    async fn make_template(&self, proven: &ProvenVmm) -> anyhow::Result<Checkpoint> {
        let mut blueprint =
            Blueprint { vcpus: 1, memory: MEMORY, kernel: halting::kernel().into(), ..Blueprint::default() };
        let blank = Checkpoint::before_boot(&self.vm_dir)?;
        let site = blank.prepare_boot(&self.cell, &mut blueprint)?;
        let vmm = self.starter.to_boot(&site, &proven.vmm, &blueprint).await?;
        vmm.boot(&blueprint).await?;
        vmm.pause().await?;
        Ok(capture(&vmm, proven, blank, MEMORY, Purpose::Template, Facts::default()).await?.checkpoint)
    }

    /// Restores a checkpoint. It must then have the pages `before`, which are changed to `after` and captured.
    async fn change(
        &self,
        proven: &ProvenVmm,
        mut last: Checkpoint,
        before: [u8; 4],
        after: [u8; 4],
    ) -> anyhow::Result<Checkpoint> {
        let restore = last.begin_restore(proven)?;
        let (site, source) = (restore.site(&self.cell), &restore.source);
        let (vmm, _) = self.starter.to_restore(&site, &proven.vmm, source, async { Ok(()) }).await?;
        vmm.restore(source, last.overlay()?, async { Ok(()) }).await?;
        vmm.pause().await?;
        let memory = GuestMemory::open(vmm.process().pid(), MEMORY.0).context("cannot read guest RAM")?;
        ensure!(
            memory.changed()?.bytes() < MEMORY.0 / 2,
            "the VMM's restore leaves most pages looking changed"
        );
        let mut found = pages(&[9; 4]);
        memory.read(SCRATCH, &mut found)?;
        ensure!(found == pages(&before), "the VMM does not skip the holes in a memory file, as v52 does");
        memory.write_parts([(SCRATCH, &pages(&after)[..])])?;
        let captured = capture(
            &vmm,
            proven,
            last,
            MEMORY,
            Purpose::Pause,
            Facts { threshold: MEMORY, ..Facts::default() },
        )
        .await?;
        vmm.stop().await;
        Ok(captured.checkpoint)
    }

    /// Puts four pages in a base, changes one and zeroes another, and looks for all four again.
    async fn round_trip(&self, proven: &ProvenVmm, template: Checkpoint) -> anyhow::Result<()> {
        template.store_unsynced()?;
        let mut first = self.change(proven, template, [0; 4], [1; 4]).await?;
        first.merge_now(proven, Size(0))?;
        let second = self.change(proven, first, [1; 4], [1, 2, 0, 1]).await?;
        self.change(proven, second, [1, 2, 0, 1], [0; 4]).await.map(drop)
    }
}

fn pages(fills: &[u8]) -> Vec<u8> {
    fills.iter().flat_map(|fill| std::iter::repeat_n(*fill, page_size())).collect()
}
