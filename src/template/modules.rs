//! The kernel's modules: a few for the initramfs, and all of them for the root.
//!
//! Dependencies are read from the modules themselves, since a kernel package that was only
//! unpacked has no `modules.dep`.

use std::{
    collections::{BTreeMap, HashSet},
    fmt::Write,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use fs_err as fs;
use torpor_guest::init::{
    ALL_MODULES_DIR,
    modprobe::{name_of, read},
};

use crate::template::ext4::word;

/// One that is not found is taken to be built in. If it is not, the guest says so on its console. The last
/// three are loaded once here, and not in each sandbox.
const AT_BOOT: [&str; 14] = [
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
    "fuse",
    "loop",
    "tun",
];

pub struct Module {
    pub name: String,
    pub code: Vec<u8>,
}

pub struct Modules {
    pub dir: PathBuf,
    /// The modules and their indexes, by paths from `dir`.
    files: Vec<PathBuf>,
    by_name: BTreeMap<String, PathBuf>,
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

impl Modules {
    pub fn list(dir: PathBuf) -> anyhow::Result<Self> {
        let (mut files, mut by_name) = (Vec::new(), BTreeMap::new());
        for entry in walkdir::WalkDir::new(&dir).sort_by_file_name() {
            let entry = entry?;
            let (path, file_name) = (entry.path().strip_prefix(&dir)?, entry.file_name().to_string_lossy());
            let name = name_of(&file_name);
            if entry.path().is_file() && (name.is_some() || file_name.starts_with("modules.")) {
                by_name.extend(name.map(|name| (name, path.to_owned())));
                files.push(path.to_owned());
            }
        }
        Ok(Self { dir, files, by_name })
    }

    /// Whether `depmod` has been run on them.
    pub fn are_indexed(&self) -> bool {
        self.dir.join("modules.dep").exists()
    }

    pub fn identity(&self) -> anyhow::Result<String> {
        let stamps = self
            .files
            .iter()
            .map(|file| fs::metadata(self.dir.join(file)).map(|found| (file, found.len(), found.mtime())));
        Ok(format!("{:?}", stamps.collect::<Result<Vec<_>, _>>()?))
    }

    /// In the order to load them.
    pub fn for_boot(&self) -> anyhow::Result<Vec<Module>> {
        let (mut ordered, mut seen) = (Vec::new(), HashSet::new());
        AT_BOOT.iter().try_for_each(|name| self.add(name, &mut seen, &mut ordered))?;
        Ok(ordered)
    }

    fn add(&self, name: &str, seen: &mut HashSet<String>, ordered: &mut Vec<Module>) -> anyhow::Result<()> {
        let Some(path) = self.by_name.get(name).filter(|_| seen.insert(name.into())) else { return Ok(()) };
        let code = read(&self.dir.join(path))?;
        dependencies(&code).iter().try_for_each(|other| self.add(other, seen, ordered))?;
        ordered.push(Module { name: name.into(), code });
        Ok(())
    }

    /// What debugfs, run in `scratch`, needs to copy them into a root.
    pub fn copy_commands(&self, scratch: &Path) -> anyhow::Result<String> {
        fs::os::unix::fs::symlink(&self.dir, scratch.join("modules"))?;
        let top = Path::new("/").join(ALL_MODULES_DIR);
        let (mut commands, mut made) =
            (format!("mkdir {}\ncd {0}\n", top.display()), HashSet::from([top.clone()]));
        if !self.are_indexed() {
            for (name, text) in ["modules.dep", "modules.alias"].into_iter().zip(self.index()?) {
                fs::write(scratch.join(name), text)?;
                writeln!(commands, "write {name} {name}")?;
            }
        }
        let word = |path: &Path| word(path.as_os_str().as_bytes());
        for file in self.files.iter().filter(|file| self.are_indexed() || *file != Path::new("modules.alias"))
        {
            let (to, from) = (top.join(file), Path::new("modules").join(file));
            let (Some(from), Some(dir), Some(name)) = (word(&from), to.parent(), file.file_name()) else {
                continue;
            };
            for new in
                Vec::from_iter(dir.ancestors().take_while(|dir| made.insert((*dir).into()))).into_iter().rev()
            {
                writeln!(commands, "mkdir {}", word(new).unwrap_or_default())?;
            }
            let [dir, name] = [dir, name.as_ref()].map(|path| word(path).unwrap_or_default());
            writeln!(commands, "cd {dir}\nwrite {from} {name}")?;
        }
        Ok(commands)
    }

    /// `modules.dep` and `modules.alias`, as `depmod` would write them.
    fn index(&self) -> anyhow::Result<[String; 2]> {
        let (mut direct, mut needs, mut aliases) = (BTreeMap::new(), String::new(), String::new());
        for (name, path) in &self.by_name {
            let code = read(&self.dir.join(path))?;
            facts(&code, "alias").try_for_each(|alias| writeln!(aliases, "alias {alias} {name}"))?;
            direct.insert(name, dependencies(&code));
        }
        for (name, path) in &self.by_name {
            let mut all = Vec::new();
            gather(name, &direct, &mut HashSet::new(), &mut all);
            let others = all.iter().rev().skip(1).filter_map(|name| self.by_name.get(*name));
            writeln!(
                needs,
                "{}:{}",
                path.display(),
                String::from_iter(others.map(|path| format!(" {}", path.display())))
            )?;
        }
        Ok([needs, aliases])
    }
}

/// Adds `name` after all that it needs.
fn gather<'a>(
    name: &'a String,
    direct: &'a BTreeMap<&String, Vec<String>>,
    seen: &mut HashSet<&'a String>,
    all: &mut Vec<&'a String>,
) {
    if seen.insert(name) {
        direct.get(name).into_iter().flatten().for_each(|other| gather(other, direct, seen, all));
        all.push(name);
    }
}

fn dependencies(code: &[u8]) -> Vec<String> {
    let listed = facts(code, "depends").next().unwrap_or_default().replace('-', "_");
    listed.split(',').filter(|name| !name.is_empty()).map(Into::into).collect()
}

/// A module describes itself in strings of the form `KEY=VALUE`.
fn facts(code: &[u8], key: &str) -> impl Iterator<Item = String> {
    let key = format!("{key}=");
    let starts = memchr::memmem::find_iter(code, &key).into_owned().map(move |at| at + key.len());
    let values =
        starts.filter_map(|start| std::ffi::CStr::from_bytes_until_nul(&code[start..]).ok()?.to_str().ok());
    values.filter(|value| !value.contains(['\n', '%'])).map(Into::into)
}
