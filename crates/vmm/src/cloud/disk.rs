//! Keeping Cloud Hypervisor from losing a write to the guest's disk in silence.

use std::{os::unix::fs::OpenOptionsExt, path::Path};

use serde_json::Value;

/// Has a VM's configuration use direct I/O for its raw writable disk, if the file system has that. `dir` is the
/// VMM's working directory.
///
/// A buffered write that fills the host's disk is cut short, and v53 tells its guest that all of it was
/// written. A direct write is whole, or fails, and so is any write to a qcow2 image.
pub fn write_directly(config: &mut Value, dir: &Path) {
    let disks = config.get_mut("disks").and_then(Value::as_array_mut).into_iter().flatten();
    for disk in disks.filter(|disk| disk["readonly"] != true && disk["image_type"] != "Qcow2") {
        let Some(path) = disk["path"].as_str().map(|path| dir.join(path)) else { continue };
        disk["direct"] =
            std::fs::File::options().read(true).custom_flags(libc::O_DIRECT).open(path).is_ok().into();
    }
}

/// Whether a VMM's log says that the host had no room for a write, or failed it.
pub fn has_lost_a_write(log: &str) -> bool {
    let mut failures =
        log.lines().filter(|line| line.contains("Request failed") && !line.contains("request_type: In,"));
    failures.any(|line| {
        [libc::ENOSPC, libc::EDQUOT, libc::EIO]
            .iter()
            .any(|code| line.contains(&format!("Os {{ code: {code},")))
    })
}
