//! Making a disk fit to boot, whatever its last guest was doing when it stopped.
//!
//! A guest wrote every byte of it, so the tools are confined as its VMM is.

use std::time::Duration;

use torpor_snapshot::VmDir;
use torpor_system::{
    error::{Code, blame_full_disk},
    find_tool,
    process::Exit,
};
use torpor_vmm::{jail::Cell, run_confined};

/// Replays the journal and mends the file system. A disk that an earlier release made is given a journal.
pub async fn repair(cell: &Cell, vm_dir: &VmDir, patience: Duration) -> anyhow::Result<()> {
    let run = async |name, options: &[&str]| {
        let arguments = options.iter().map(Into::into).chain([VmDir::from_inside().raw_disk().into()]);
        run_confined(&vm_dir.site(cell), find_tool(name, "e2fsprogs")?, arguments.collect(), patience).await
    };
    // The two lowest bits of its status say that it has mended something.
    let (exit, words) = run("e2fsck", &["-f", "-y"]).await?;
    if !matches!(exit, Exit::Status(0..4)) {
        let failure = Code::SnapshotDamaged.error(format!("cannot mend its disk: e2fsck {exit}: {words}"));
        return Err(blame_full_disk(failure, vm_dir.dir()));
    }
    // A disk that is too full for a journal is mended at each reboot all the same.
    let (exit, words) = run("tune2fs", &["-O", "has_journal"]).await?;
    if !exit.is_clean() {
        tracing::warn!("a disk goes without a journal: tune2fs {exit}: {words}");
    }
    Ok(())
}
