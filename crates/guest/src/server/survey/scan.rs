//! One look at every process: its role, the CPU time that it has used, and what it is waiting for.

use std::{
    collections::{HashMap, HashSet},
    io,
    time::Duration,
};

use nix::{
    time::clock_getcpuclockid,
    unistd::{Pid, getpgid, getsid},
};
use procfs::process::{FDTarget, Process, Stat, StatFlags, Syscall};
use tokio::time::Instant;
use torpor_protocol::Work;

use super::waits::{self, Wait};
use crate::server::sockets::{self, Carried, Use};

/// A server's own timers are usually no longer than the first. A timeout on a peer is usually longer than the second.
const TICK: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(60);
/// A wait this long only keeps a process alive, as `sleep infinity` does.
const FOR_EVER: Duration = Duration::from_secs(24 * 3600);

/// What a process is, which decides how much of what it does is taken for housekeeping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Whatever it does is work.
    Job,
    /// It has a connection to the outside, and may be waiting for its peer.
    Client,
    /// It listens on a socket, is a fork of a process that does, or waits for its standard input or for a model.
    Server,
}

pub struct Seen {
    pub name: String,
    pub role: Role,
    /// With that of the children that it has reaped.
    pub cpu: Duration,
    /// Whether it is running, or waiting for a CPU or the disk.
    pub is_active: bool,
    /// What shows at this instant that it is working.
    pub work: Option<Work>,
    pub has_doubtful_timer: bool,
    pub has_connections: bool,
}

pub struct Scan {
    pub at: Instant,
    /// By pid and start time.
    pub processes: HashMap<(i32, u64), Seen>,
    /// Bytes that have gone to or from the disks, and bytes that have come from the network.
    pub disk_bytes: u64,
    pub network_bytes: u64,
    /// Whether any process is waiting for a model.
    pub has_callers: bool,
}

impl Role {
    /// Whether a wait is a job's countdown to its next step.
    fn counts_down(self, wait: Wait) -> bool {
        match (self, wait) {
            (_, Wait::Input) | (Self::Server, Wait::Timed(_)) => false,
            (Self::Server, Wait::Sleep(time)) => time > TICK && time < FOR_EVER,
            (Self::Client, Wait::Timed(time)) => time > TICK && time <= PATIENCE,
            (_, Wait::Sleep(time) | Wait::Timed(time)) => time < FOR_EVER,
        }
    }
}

impl Scan {
    /// `leaders` is set if the agent does not own the machine. It has the pids of the agent's commands, and only their
    /// groups and sessions, and the agent's own session, are then looked at. The agent's own group has only its helpers.
    pub fn take(leaders: Option<&[i32]>, is_awaited: bool, carried: &Carried) -> io::Result<Self> {
        let (at, own) = (Instant::now(), Pid::this());
        // This spares reading the state of each kernel thread, which has no session.
        let is_wanted = |pid: &Pid| match (getsid(Some(*pid)), leaders) {
            (Err(_), _) => false,
            (Ok(session), None) => session.as_raw() != 0,
            (Ok(session), Some(leaders)) => getpgid(Some(*pid)).is_ok_and(|group| {
                session == own && group != own
                    || [group, session].iter().any(|leader| leaders.contains(&leader.as_raw()))
            }),
        };
        let pids = std::fs::read_dir("/proc")?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let found = pids.map(Pid::from_raw).filter(|pid| *pid != own && is_wanted(pid));
        let stats: HashMap<_, _> =
            found.flat_map(|pid| Process::new(pid.as_raw())?.stat()).map(|stat| (stat.pid, stat)).collect();
        let looks: HashMap<_, _> =
            stats.keys().filter_map(|pid| Some((*pid, Look::at(*pid, carried)?))).collect();

        // A parent's pid may have been reused during the scan, and make a circle.
        let line =
            |pid| std::iter::successors(stats.get(&pid), |stat| stats.get(&stat.ppid)).take(stats.len());
        let is_a_fork = |stat: &&Stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
        let listens = |pid| looks.get(&pid).is_some_and(|look| look.sockets.contains(&Use::Listens));
        // A caller's ancestors are waiting for it, often with timeouts of their own.
        let callers = looks.iter().filter(|(_, look)| look.sockets.contains(&Use::Calls));
        let callers: HashSet<_> = callers.flat_map(|(pid, _)| line(*pid)).map(|stat| stat.pid).collect();
        let judge = |(pid, look): (&i32, &Look)| {
            let calls = callers.contains(pid);
            let serves = listens(*pid) || line(*pid).take_while(is_a_fork).any(|fork| listens(fork.ppid));
            ((*pid, stats[pid].starttime), look.judge(&stats[pid], serves || calls, is_awaited && !calls))
        };
        let processes = looks.iter().map(judge).collect();
        let (disk_bytes, network_bytes) = if leaders.is_none() { traffic() } else { (0, 0) };
        Ok(Self { at, processes, disk_bytes, network_bytes, has_callers: !callers.is_empty() })
    }
}

#[derive(Default)]
struct Look {
    cpu: Duration,
    states: Vec<char>,
    waits: Vec<Wait>,
    sockets: Vec<Use>,
}

impl Look {
    /// Gives nothing if the process has ended.
    fn at(pid: i32, carried: &Carried) -> Option<Self> {
        let (process, mut look) = (Process::new(pid).ok()?, Self::default());
        for task in process.tasks().ok()?.flatten() {
            let Ok(Stat { state, .. }) = task.stat() else { continue };
            let call = (state == 'S').then(|| task.syscall().ok()).flatten();
            // It may have been woken between the two reads, and not have had a CPU yet.
            look.states.push(if matches!(call, Some(Syscall::Running)) { 'R' } else { state });
            look.waits.extend(call.and_then(|call| waits::of(&process, call)));
        }
        for open in process.fd().into_iter().flatten().flatten() {
            match &open.target {
                FDTarget::AnonInode(kind) if kind == "[timerfd]" => {
                    look.waits.extend(waits::of_timerfd(pid, open.fd))
                }
                _ => look.sockets.extend(sockets::use_of(pid, &open, carried)),
            }
        }
        if look.states.iter().all(|state| *state == 'Z') {
            return None;
        }
        // Read last, so that a thread which woke during the look shows here.
        Some(Self { cpu: clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok()?.into(), ..look })
    }

    fn judge(&self, stat: &Stat, serves: bool, is_awaited: bool) -> Seen {
        let has_connections = self.sockets.iter().any(|socket| *socket != Use::Listens);
        // `tail -f /dev/null` keeps many containers alive, and looks at its file once a second.
        let (role, timers_as) = match serves || self.waits.contains(&Wait::Input) {
            _ if stat.comm == "tail" => (Role::Server, Role::Server),
            true => (Role::Server, if is_awaited { Role::Client } else { Role::Server }),
            false if has_connections => (Role::Client, Role::Client),
            false => (Role::Job, Role::Job),
        };
        let counts_down = |role: Role| self.waits.iter().any(|wait| role.counts_down(*wait));
        let work = [
            (role == Role::Job && self.states.contains(&'R'), Work::Cpu),
            (role == Role::Job && self.states.contains(&'D'), Work::Disk),
            (self.sockets.contains(&Use::Sends), Work::Network),
            (counts_down(timers_as), Work::Timer),
        ];
        let reaped = (stat.cutime + stat.cstime).cast_unsigned() * 1000 / procfs::ticks_per_second();
        Seen {
            name: format!("{} (pid {})", stat.comm, stat.pid),
            role,
            cpu: self.cpu + Duration::from_millis(reaped),
            is_active: self.states.iter().any(|state| matches!(state, 'R' | 'D')),
            work: work.into_iter().find_map(|(holds, work)| holds.then_some(work)),
            has_doubtful_timer: timers_as == Role::Client && counts_down(Role::Job),
            has_connections,
        }
    }
}

fn traffic() -> (u64, u64) {
    let disks = procfs::diskstats().into_iter().flatten().filter(|disk| disk.name.starts_with("vd"));
    let received = procfs::net::dev_status().ok().and_then(|links| Some(links.get("eth0")?.recv_bytes));
    (disks.map(|disk| (disk.sectors_read + disk.sectors_written) * 512).sum(), received.unwrap_or(0))
}
