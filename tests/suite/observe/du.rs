//! `torpor du`.

use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use serde_json::{Value, json};

use super::{bare, pick};
use crate::fixture::{Host, refused, stdout};

pub const MIB: u64 = 1 << 20;
const ALL: &str = "apparent_bytes allocated_bytes exclusive_bytes shared_bytes files";

/// A file system with reflinks, on an image in the host's scratch directory.
pub struct Xfs(pub PathBuf);

impl Xfs {
    pub fn mount(host: &Host) -> Self {
        let script = "truncate -s 512M image && mkfs.xfs -q -m reflink=1 image && mkdir xfs && mount -o loop image xfs";
        stdout(Command::new("sh").args(["-c", script]).current_dir(host.path("")).output().unwrap());
        Self(host.path("xfs"))
    }

    /// Freezing has XFS finish freeing what was deleted, which it does in the background.
    fn free_bytes(&self) -> u64 {
        for flag in ["--freeze", "--unfreeze"] {
            stdout(Command::new("fsfreeze").arg(flag).arg(&self.0).output().unwrap());
        }
        let found = nix::sys::statvfs::statvfs(&self.0).unwrap();
        found.blocks_free() * found.fragment_size()
    }
}

impl Drop for Xfs {
    fn drop(&mut self) {
        let _ = nix::mount::umount2(&self.0, nix::mount::MntFlags::MNT_DETACH);
    }
}

/// Writes `mib` of data at the start of a file that is `apparent_mib` long.
pub fn write(path: &Path, mib: u64, apparent_mib: u64) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let file = fs::File::options().write(true).create(true).truncate(false).open(path).unwrap();
    file.set_len(apparent_mib * MIB).unwrap();
    file.write_all_at(&vec![1; (mib * MIB).try_into().unwrap()], 0).unwrap();
}

pub fn reflink(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    stdout(Command::new("cp").arg("--reflink=always").args([from, to]).output().unwrap());
}

fn du(host: &Host, path: &str) -> Value {
    pick(&host.printed(&["du", path]), ALL)
}

#[test]
fn holes_and_hard_links_count_once_and_symlinks_not_at_all() {
    let host = bare();
    write(&host.path("tree/sparse"), 1, 1024);
    write(&host.path("tree/a/twice"), 2, 2);
    write(&host.path("outside/linked"), 4, 4);
    write(&host.path("outside/pointed at"), 8, 8);
    fs::hard_link(host.path("tree/a/twice"), host.path("tree/again")).unwrap();
    fs::hard_link(host.path("outside/linked"), host.path("tree/a/new\nline")).unwrap();
    for (name, target) in
        [("dir", "../outside"), ("file", "../outside/pointed at"), ("loop", "."), ("dead", "x")]
    {
        symlink(target, host.path("tree").join(name)).unwrap();
    }
    nix::unistd::mkfifo(&host.path("tree/fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();

    let allocated = |name| fs::metadata(host.path(name)).unwrap().blocks() * 512;
    let (own, linked) = (allocated("tree/sparse") + allocated("tree/again"), allocated("outside/linked"));
    assert!(own < 4 * MIB);
    assert_eq!(du(&host, "tree"), json!([1030 * MIB, own + linked, own, linked, 3]));
    assert_eq!(du(&host, "outside/linked"), json!([4 * MIB, linked, 0, linked, 1]));
    assert_eq!(du(&host, "tree/dir"), json!([0, 0, 0, 0, 0]));
    let quick = host.printed(&["du", "tree", "--no-extents"]);
    assert_eq!(pick(&quick, ALL), json!([1030 * MIB, own + linked, null, null, 3]));
    assert!(quick["reason"].is_string() && stdout(host.cli(&["du", "tree"])).contains("1.0 GiB"));
    refused(&host.cli(&["du", "missing"]), 1, "cannot measure missing");
}

#[test]
fn a_tree_may_be_deeper_than_a_path_and_may_vanish() {
    let host = bare();
    let script = "mkdir deep; cd deep; for i in {1..30}; do mkdir $0; cd $0; done; echo hi >file";
    stdout(
        Command::new("bash")
            .args(["-c", script, &"x".repeat(200)])
            .current_dir(host.path(""))
            .output()
            .unwrap(),
    );
    assert_eq!(pick(&host.printed(&["du", "deep"]), "apparent_bytes files"), json!([3, 1]));

    let done = AtomicBool::new(false);
    let outputs = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                (0..50)
                    .for_each(|index| write(&host.path(&format!("deep/churn/{}/{index}", index % 5)), 0, 1));
                fs::remove_dir_all(host.path("deep/churn")).unwrap();
            }
        });
        let outputs = Vec::from_iter((0..30).map(|_| host.cli(&["du", "deep"])));
        done.store(true, Ordering::Relaxed);
        outputs
    });
    assert!(outputs.iter().all(|output| output.status.success() && output.stderr.is_empty()), "{outputs:?}");
}

#[test]
fn reflinks_agree_with_the_change_in_free_space() {
    let host = bare();
    let xfs = Xfs::mount(&host);
    // XFS's own records of the files take a few blocks.
    let is_near = |bytes: u64, mib: u64| bytes.abs_diff(mib * MIB) < MIB / 8;
    let empty = xfs.free_bytes();
    write(&host.path("xfs/base/memory"), 32, 256);
    for clone in ["xfs/clones/a", "xfs/clones/b"] {
        reflink(&host.path("xfs/base/memory"), &host.path(clone));
    }
    // Not synced, so the file system still lists these blocks as shared.
    write(&host.path("xfs/clones/a"), 8, 256);
    let owned = |path| pick(&host.printed(&["du", path]), "exclusive_bytes shared_bytes");
    assert_eq!(owned("xfs/clones/a"), json!([8 * MIB, 24 * MIB]));
    assert_eq!(du(&host, "xfs/clones"), json!([512 * MIB, 64 * MIB, 8 * MIB, 32 * MIB, 2]));
    assert_eq!(du(&host, "xfs"), json!([768 * MIB, 96 * MIB, 8 * MIB, 32 * MIB, 3]));

    let full = xfs.free_bytes();
    assert!(is_near(empty - full, 8 + 32), "{}", empty - full);
    fs::remove_dir_all(host.path("xfs/clones")).unwrap();
    let freed = xfs.free_bytes() - full;
    assert!(is_near(freed, 8), "{freed}");
    assert_eq!(owned("xfs"), json!([32 * MIB, 0]));
}
