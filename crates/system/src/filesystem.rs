//! What the state directory needs of its file system.

use std::path::Path;

use fs_err as fs;
use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, RenameFlags, renameat2},
    sys::statfs::{TMPFS_MAGIC, statfs},
};

/// What will not work there as it should. `scratch` is a directory that may be written in.
pub fn shortfalls(scratch: &Path) -> Vec<&'static str> {
    let is_in_ram = statfs(scratch).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC);
    let swap = || {
        let dir = tempfile::tempdir_in(scratch).ok()?;
        let [one, other] = ["a", "b"].map(|name| dir.path().join(name));
        fs::create_dir(&one).and_then(|()| fs::create_dir(&other)).ok()?;
        renameat2(AT_FDCWD, &one, AT_FDCWD, &other, RenameFlags::RENAME_EXCHANGE).err()
    };
    let found = [
        (is_in_ram, "it is on tmpfs, so a pause frees no memory and no sandbox outlives a reboot"),
        (
            swap() == Some(Errno::EINVAL),
            "its file system has no RENAME_EXCHANGE, as ZFS before 2.2, so rollbacks and reboots fail",
        ),
    ];
    found.into_iter().filter_map(|(holds, words)| holds.then_some(words)).collect()
}
