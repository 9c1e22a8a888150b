//! Running `nft`, and working in another namespace.

use std::{
    io::{Seek, Write},
    process::Command,
};

use anyhow::{Context, ensure};
use fs_err as fs;
use nix::{
    sched::{CloneFlags, setns, unshare},
    sys::memfd::{MFdFlags, memfd_create},
};
use torpor_common::on_own_thread;
use torpor_system::find_tool;

/// Runs `rules` as one transaction, and gives what that prints.
pub fn nft(options: &[&str], rules: &str) -> anyhow::Result<String> {
    let mut input = std::fs::File::from(memfd_create("nft", MFdFlags::MFD_CLOEXEC)?);
    writeln!(input, "{rules}")?;
    input.rewind()?;
    let ran = Command::new(find_tool("nft", "nftables")?)
        .args(options)
        .args(["-f", "-"])
        .env_clear()
        .stdin(input)
        .output()?;
    ensure!(ran.status.success(), "nft failed: {}", String::from_utf8_lossy(&ran.stderr).trim_end());
    Ok(String::from_utf8(ran.stdout)?)
}

/// The calling thread's.
pub fn this_namespace() -> std::io::Result<fs::File> {
    fs::File::open("/proc/thread-self/ns/net")
}

/// Makes a namespace, does `work` in it, and gives the only handle on it.
pub fn in_new_namespace(work: impl FnOnce() -> anyhow::Result<()> + Send) -> anyhow::Result<fs::File> {
    on_own_thread(|| {
        unshare(CloneFlags::CLONE_NEWNET)
            .context("cannot make a network namespace; the daemon must be root")?;
        work()?;
        Ok(this_namespace()?)
    })?
}

pub fn inside<T: Send>(
    namespace: &fs::File,
    work: impl FnOnce() -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    on_own_thread(|| {
        setns(namespace, CloneFlags::CLONE_NEWNET)?;
        work()
    })?
}
