//! The kernel modules that a guest needs before it has a root.
//!
//! Dependencies are read from the modules themselves, since a kernel package that was only
//! unpacked has no `modules.dep`.

use std::{
    collections::HashMap,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::Context;

/// One that is not found is taken to be built in. If it is not, the guest says so on its console.
const NEEDED: [&str; 11] = [
    "virtio_pci",
    "virtio_blk",
    "vmw_vsock_virtio_transport",
    "virtio_console",
    "virtio_net",
    "virtio_pmem",
    "nd_e820",
    "nd_pmem",
    "crc32c_generic",
    "ext4",
    "overlay",
];

pub struct Module {
    pub name: String,
    pub code: Vec<u8>,
}

/// Where a distribution keeps the modules of `PREFIX/boot/vmlinuz-VERSION`.
pub fn beside(kernel: &Path) -> Option<PathBuf> {
    let kernel = kernel.canonicalize().ok()?;
    let (_, version) = kernel.file_name()?.to_str()?.split_once('-')?;
    let prefix = kernel.parent()?.parent()?;
    ["lib", "usr/lib"]
        .into_iter()
        .map(|lib| prefix.join(lib).join("modules").join(version))
        .find(|dir| dir.is_dir())
}

pub fn in_load_order(dir: &Path) -> anyhow::Result<Vec<Module>> {
    let mut files = HashMap::new();
    for entry in walkdir::WalkDir::new(dir) {
        let entry = entry?;
        if let Some((name, _)) = entry.file_name().to_string_lossy().split_once(".ko") {
            files.insert(name.replace('-', "_"), entry.path().to_owned());
        }
    }
    let mut ordered = Vec::new();
    NEEDED.iter().try_for_each(|name| add(name, &mut files, &mut ordered))?;
    Ok(ordered)
}

fn add(name: &str, files: &mut HashMap<String, PathBuf>, ordered: &mut Vec<Module>) -> anyhow::Result<()> {
    let Some((name, path)) = files.remove_entry(&name.replace('-', "_")) else { return Ok(()) };
    let mut code = Vec::new();
    niffler::from_path(&path)
        .and_then(|(mut reader, _)| Ok(reader.read_to_end(&mut code)?))
        .with_context(|| format!("cannot read the module {}", path.display()))?;
    let depends = code.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(b"depends="));
    for dependency in String::from_utf8_lossy(depends.unwrap_or_default()).split(',') {
        add(dependency, files, ordered)?;
    }
    ordered.push(Module { name, code });
    Ok(())
}
