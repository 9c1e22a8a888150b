//! Running `ip` and `nft`, here or in another namespace.

use std::{
    io::{Seek, Write},
    process::Command,
};

use anyhow::{Context, ensure};
use fs_err as fs;
use nix::sched::{CloneFlags, setns, unshare};

use crate::host::{find_tool, on_own_thread};

pub fn ip(commands: &str) -> anyhow::Result<()> {
    run("ip", "iproute2", &["-batch", "-"], commands)
}

pub fn nft(rules: &str) -> anyhow::Result<()> {
    run("nft", "nftables", &["-f", "-"], rules)
}

fn run(tool: &str, package: &str, arguments: &[&str], script: &str) -> anyhow::Result<()> {
    let mut input = std::fs::File::from(rustix::fs::memfd_create(tool, rustix::fs::MemfdFlags::CLOEXEC)?);
    writeln!(input, "{script}")?;
    input.rewind()?;
    let ran = Command::new(find_tool(tool, package)?).args(arguments).env_clear().stdin(input).output()?;
    ensure!(ran.status.success(), "{tool} failed: {}", String::from_utf8_lossy(&ran.stderr).trim_end());
    Ok(())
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

pub fn inside(namespace: &fs::File, work: impl FnOnce() -> anyhow::Result<()> + Send) -> anyhow::Result<()> {
    on_own_thread(|| {
        setns(namespace, CloneFlags::CLONE_NEWNET)?;
        work()
    })?
}
