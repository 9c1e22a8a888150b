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
pub async fn repair(
    cell: &Cell,
    vm_dir: &VmDir,
    used: super::Used,
    patience: Duration,
) -> anyhow::Result<()> {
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
    if used.has_grown {
        // It would otherwise fill in the new inode tables, since it cannot see that the guest's kernel does without.
        let resize2fs = find_tool("resize2fs", "e2fsprogs")?;
        let (exit, words) =
            run("env", &["RESIZE2FS_FORCE_LAZY_ITABLE_INIT=1", &resize2fs.to_string_lossy()]).await?;
        if !exit.is_clean() {
            return Err(blame_full_disk(
                anyhow::anyhow!("cannot enlarge its disk: resize2fs {exit}: {words}"),
                vm_dir.dir(),
            ));
        }
    }
    // A disk that is too full for a journal is mended at each reboot all the same.
    let (exit, words) = run("tune2fs", &["-O", "has_journal"]).await?;
    if !exit.is_clean() {
        tracing::warn!("a disk goes without a journal: tune2fs {exit}: {words}");
    }
    Ok(())
}
