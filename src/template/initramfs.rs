//! The initramfs: the guest agent, the C library that it was linked with, and kernel modules.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use cpio::NewcBuilder;
use fs_err as fs;
use torpor_guest::init::{INITRAMFS_DIR, MODULES_DIR};

use super::modules::Module;

pub fn pack(agent: &Path, modules: &[Module]) -> anyhow::Result<Vec<u8>> {
    let init = fs::read(agent)
        .context("cannot read the guest agent; install it beside torpor, or set guest_agent")?;
    let mut files = vec![(PathBuf::from("init"), init)];
    let libraries = libraries(agent)?;
    files.push(("modprobe".into(), modprobe_script(&libraries).into()));
    for library in libraries {
        files.push((library.strip_prefix("/")?.to_owned(), fs::read(&library)?));
    }
    for (index, Module { name, code }) in modules.iter().enumerate() {
        files.push((format!("{MODULES_DIR}/{index:03}-{name}.ko").into(), code.clone()));
    }

    // The kernel makes no directory by itself. Sorted, each comes before what it holds.
    let directory = || (libc::S_IFDIR | 0o755, Vec::new());
    let mut nodes = BTreeMap::from([("dev".into(), directory()), (MODULES_DIR.into(), directory())]);
    for (path, contents) in files {
        let parents = path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty());
        nodes.extend(parents.map(|parent| (parent.to_owned(), directory())));
        nodes.insert(path, (libc::S_IFREG | 0o755, contents));
    }
    let mut archive = Vec::new();
    for (path, (mode, contents)) in nodes {
        let mut node =
            NewcBuilder::new(&path.to_string_lossy()).mode(mode).write(archive, contents.len().try_into()?);
        node.write_all(&contents)?;
        archive = node.finish()?;
    }
    let console = NewcBuilder::new("dev/console").mode(libc::S_IFCHR | 0o600).rdev_major(5).rdev_minor(1);
    Ok(cpio::newc::trailer(console.write(archive, 0).finish()?)?)
}

/// Gives an initramfs that has the modules of `old`, and today's agent.
pub fn renew(mut old: &[u8], agent: &Path) -> anyhow::Result<Vec<u8>> {
    let mut modules = Vec::new();
    loop {
        let mut node = cpio::NewcReader::new(old)?;
        if node.entry().is_trailer() {
            return pack(agent, &modules);
        }
        let file = node.entry().name().strip_prefix(MODULES_DIR).and_then(|file| file.strip_suffix(".ko"));
        if let Some((_, name)) = file.and_then(|file| file.split_once('-')) {
            let mut module = Module { name: name.into(), code: Vec::new() };
            node.read_to_end(&mut module.code)?;
            modules.push(module);
        }
        old = node.finish()?;
    }
}

/// Runs the agent from inside the root, whose C library is not its own.
fn modprobe_script(libraries: &[PathBuf]) -> String {
    let inside = |path: &Path| format!("{INITRAMFS_DIR}{}", path.display());
    let dirs = Vec::from_iter(libraries.iter().filter_map(|library| library.parent()).map(inside)).join(":");
    let is_loader =
        |path: &&PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-"));
    let loader = libraries
        .iter()
        .find(is_loader)
        .map(|loader| format!("'{}' --library-path '{dirs}'", inside(loader)));
    format!(
        "#!/bin/sh\nunset LD_PRELOAD\nexec {} {INITRAMFS_DIR}/init modprobe \"$@\"\n",
        loader.unwrap_or_default()
    )
}

/// The loader and the shared libraries. A static program has none, and `ldd` prints no path.
fn libraries(program: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let listed =
        Command::new("ldd").arg(program).env_remove("LD_LIBRARY_PATH").output().context("cannot run ldd")?;
    let listed = String::from_utf8_lossy(&listed.stdout);
    Ok(listed.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect())
}
