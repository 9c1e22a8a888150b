//! The processes that a stand-in's commands started, which freeze and die with it as a guest's do.
//!
//! They are the members of the session that the stand-in leads. One that starts its own escapes.

use std::{
    io,
    process::{Child, Command, Stdio},
    sync::Mutex,
};

use nix::{
    sys::signal::{SIGKILL, Signal, kill},
    unistd::{Pid, getpid, getsid, setsid},
};
use torpor_common::lock;

#[derive(Default)]
pub struct Session {
    /// Waits for its input to close, since the stand-in cannot tidy up after SIGKILL.
    sweeper: Mutex<Option<Child>>,
}

impl Session {
    /// Call before starting any command.
    pub fn guard(&self) -> io::Result<()> {
        let mut sweeper = lock(&self.sweeper);
        if sweeper.is_none() {
            if getsid(None)? != getpid() {
                setsid()
                    .map_err(|_| io::Error::other("start the stand-in with setsid to run commands in it"))?;
            }
            let mut command = Command::new("/proc/self/exe");
            command.args(["sim-sweep", &getpid().to_string()]).current_dir("/").stdin(Stdio::piped());
            *sweeper = Some(command.spawn()?);
        }
        Ok(())
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(sweeper) = &*lock(&self.sweeper) {
            signal_members(getpid(), Pid::from_raw(sweeper.id().cast_signed()), signal);
        }
    }
}

/// The sweeper's whole life: once the stand-in `leader` is gone, ends the rest of its session.
pub fn sweep_after_parent(leader: i32) -> anyhow::Result<()> {
    let leader = Pid::from_raw(leader);
    anyhow::ensure!(
        getsid(None)? == leader && nix::unistd::getpgrp() == leader,
        "only the stand-in runs this"
    );
    io::copy(&mut io::stdin(), &mut io::sink())?;
    signal_members(leader, getpid(), SIGKILL);
    Ok(())
}

/// Goes round until no new member turns up, since any of them may be forking.
fn signal_members(leader: Pid, sweeper: Pid, signal: Signal) {
    let mut done = std::collections::HashSet::from([leader, sweeper]);
    loop {
        let all = procfs::process::all_processes().into_iter().flatten().flatten();
        let members =
            all.map(|process| Pid::from_raw(process.pid)).filter(|pid| getsid(Some(*pid)) == Ok(leader));
        let mut new: Vec<_> = members.filter(|pid| done.insert(*pid)).collect();
        // Children go on before their parents, or a shell would see that its job had been stopped.
        if signal == Signal::SIGCONT {
            new.reverse();
        }
        new.iter().for_each(|pid| _ = kill(*pid, signal));
        if new.is_empty() || signal == Signal::SIGCONT {
            return;
        }
    }
}
