//! One VMM's figures, in three groups by what they cost to read.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use nix::{
    time::{ClockId, clock_getcpuclockid},
    unistd::Pid,
};
use serde::Serialize;
use torpor_vmm::{Deadlines, DeviceCounters, VmState};
use utoipa::ToSchema;

use super::{Found, Kind, discovery::threads};
use crate::metrics::Memory;

/// A VMM answers nothing while it saves or hangs, and must not hold up the others' figures.
const PATIENCE: Deadlines = Deadlines { call: Duration::from_secs(1), snapshot: Duration::ZERO };

/// A VMM process. A figure is null if it has not been read yet, or this user may not read it.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Vmm)]
pub struct Reading {
    pub pid: i32,
    pub kind: Kind,
    /// Whether the process is torpor's simulated VMM, imitating a VMM of this `kind`.
    pub stand_in: bool,
    pub version: Option<String>,
    /// Cube's or torpor's.
    pub sandbox_id: Option<String>,
    /// A path through `/proc` if the socket is in another mount namespace.
    pub api_socket: Option<String>,
    /// `running`, `paused`, `created`, `shutdown`, `breakpoint`, `empty` (it holds no VM),
    /// `unresponsive`, or `unknown` (its API cannot be reached).
    pub state: &'static str,
    /// Why the state is `unresponsive` or `unknown`.
    pub error: Option<String>,
    /// The VMM's counters, by device and by name.
    #[schema(value_type = Option<BTreeMap<String, BTreeMap<String, u64>>>)]
    pub devices: Option<DeviceCounters>,
    /// The age of `state` and `devices`.
    pub api_age_s: Option<f64>,
    pub cpu_seconds: f64,
    /// The part of `cpu_seconds` spent by vCPU threads.
    pub vcpu_seconds: f64,
    /// The part spent by all other threads.
    pub other_cpu_seconds: f64,
    pub rss_bytes: u64,
    /// The part of RSS that is anonymous.
    pub private_bytes: u64,
    pub minor_faults: u64,
    pub major_faults: u64,
    /// From storage, not counting what the page cache had.
    pub read_bytes: Option<u64>,
    pub write_bytes: Option<u64>,
    pub pss_bytes: Option<u64>,
    pub swap_bytes: Option<u64>,
    /// Resident memory, by NUMA node.
    pub numa_bytes: Option<BTreeMap<u32, u64>>,
    /// The age of `pss_bytes`, `swap_bytes` and `numa_bytes`.
    pub memory_age_s: Option<f64>,
    #[serde(skip)]
    pub stat: Stat,
}

impl Reading {
    /// For where there is no room for a column that marks the stand-in.
    pub fn kind_name(&self) -> &'static str {
        if self.stand_in { torpor_vmm::STAND_IN } else { self.kind.name() }
    }
}

/// The few fields of `/proc/PID/stat` that are wanted. Times are in clock ticks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stat {
    minor_faults: u64,
    major_faults: u64,
    /// User and system.
    pub own: [u64; 2],
    /// Of the children that have ended and been waited for.
    pub children: [u64; 2],
    threads: u64,
}

/// A short file in `/proc/PID`. Held open it is cheaper to read, and never becomes another process's.
pub(super) struct Dial(File);

pub(super) struct Gauges {
    pub reading: Reading,
    pub first_seen: Instant,
    /// When the page tables were last walked, and the API last asked.
    pub walked: Option<Instant>,
    pub asked: Option<Instant>,
    found: Found,
    detailed: bool,
    stat: Dial,
    statm: Dial,
    clock: ClockId,
    cpu: Duration,
    /// Each vCPU thread's time when it was last read, and the sum for those that have ended.
    vcpus: BTreeMap<i32, Duration>,
    ended_vcpus: Duration,
}

impl Dial {
    pub fn open(pid: i32, name: &str) -> Option<Self> {
        File::open(format!("/proc/{pid}/{name}")).ok().map(Self)
    }

    /// The first `N` numbers in the file.
    fn numbers<const N: usize>(&self) -> Option<[u64; N]> {
        let mut text = [0; 256];
        let len = self.0.read_at(&mut text, 0).ok()?;
        let words = str::from_utf8(&text[..len]).ok()?.split_ascii_whitespace();
        take(words.filter_map(|word| word.parse().ok()))
    }

    pub fn stat(&self) -> Option<Stat> {
        let mut text = [0; 512];
        let len = self.0.read_at(&mut text, 0).ok()?;
        // The program's name comes first, and may hold anything.
        let fields = &text[text[..len].iter().rposition(|byte| *byte == b')')? + 1..len];
        let fields = str::from_utf8(fields).ok()?.split_ascii_whitespace().skip(7);
        let [minor_faults, _, major_faults, _, user, system, child_user, child_system, _, _, threads] =
            take(fields.map(|field| field.parse().unwrap_or_default()))?;
        Some(Stat {
            minor_faults,
            major_faults,
            own: [user, system],
            children: [child_user, child_system],
            threads,
        })
    }
}

fn take<const N: usize>(mut numbers: impl Iterator<Item = u64>) -> Option<[u64; N]> {
    let mut taken = [0; N];
    for slot in &mut taken {
        *slot = numbers.next()?;
    }
    Some(taken)
}

impl Gauges {
    /// `None` if the process is not a VMM, or is gone. Unless `detailed`, its vCPU time and I/O are not read.
    pub fn of(pid: i32, detailed: bool) -> Option<Box<Self>> {
        let found = Found::of(pid)?;
        let reading = Reading {
            pid,
            kind: found.kind,
            stand_in: found.stand_in,
            version: None,
            sandbox_id: found.sandbox_id.clone(),
            api_socket: None,
            state: "unknown",
            error: None,
            devices: None,
            api_age_s: None,
            cpu_seconds: 0.0,
            vcpu_seconds: 0.0,
            other_cpu_seconds: 0.0,
            rss_bytes: 0,
            private_bytes: 0,
            minor_faults: 0,
            major_faults: 0,
            read_bytes: None,
            write_bytes: None,
            pss_bytes: None,
            swap_bytes: None,
            numa_bytes: None,
            memory_age_s: None,
            stat: Stat::default(),
        };
        let mut gauges = Box::new(Self {
            reading,
            first_seen: Instant::now(),
            walked: None,
            asked: None,
            found,
            detailed,
            stat: Dial::open(pid, "stat")?,
            statm: Dial::open(pid, "statm")?,
            clock: clock_getcpuclockid(Pid::from_raw(pid)).ok()?,
            cpu: Duration::MAX,
            vcpus: BTreeMap::new(),
            ended_vcpus: Duration::ZERO,
        });
        gauges.glance().map(|()| gauges)
    }

    /// Reads the kernel's counters, in microseconds. `None` once the process has ended.
    pub fn glance(&mut self) -> Option<()> {
        let cpu = Duration::from(self.clock.now().ok()?);
        // Read second, this proves that the pid was still the VMM's. A zombie has no size.
        let [_, resident, shared] = self.statm.numbers().filter(|[size, _, _]| *size > 0)?;
        let page = procfs::page_size();
        self.reading.rss_bytes = resident * page;
        self.reading.private_bytes = resident.saturating_sub(shared) * page;
        // The kernel can take pages from a process that has not run. Nothing else of it can change.
        if std::mem::replace(&mut self.cpu, cpu) == cpu {
            return Some(());
        }

        let stat = self.stat.stat()?;
        if self.detailed && stat.threads != self.reading.stat.threads {
            self.find_vcpus();
        }
        let vcpu = self.vcpu_time();
        let io = self.detailed.then(|| Dial::open(self.found.pid, "io")?.numbers::<6>()).flatten();
        let reading = &mut self.reading;
        reading.cpu_seconds = cpu.as_secs_f64();
        reading.vcpu_seconds = vcpu.min(cpu).as_secs_f64();
        // The two clocks are read moments apart, and a counter must not fall.
        reading.other_cpu_seconds = reading.other_cpu_seconds.max(cpu.saturating_sub(vcpu).as_secs_f64());
        (reading.minor_faults, reading.major_faults) = (stat.minor_faults, stat.major_faults);
        (reading.read_bytes, reading.write_bytes) = io.map(|[.., read, written]| (read, written)).unzip();
        reading.stat = stat;
        Some(())
    }

    fn find_vcpus(&mut self) {
        for (thread, _) in threads(self.found.pid).filter(|(_, name)| torpor_vmm::is_vcpu(name)) {
            self.vcpus.entry(thread).or_default();
        }
    }

    fn vcpu_time(&mut self) -> Duration {
        let (pid, before) = (self.found.pid, self.vcpus.len());
        self.vcpus.retain(|thread, time| {
            let read = Dial::open(pid, &format!("task/{thread}/schedstat")).and_then(|dial| dial.numbers());
            match read {
                Some([nanoseconds]) => *time = Duration::from_nanos(nanoseconds),
                None => self.ended_vcpus += *time,
            }
            read.is_some()
        });
        // Cube's rollback gives the process a new VM, with as many threads as the last.
        if self.vcpus.len() < before {
            self.find_vcpus();
        }
        self.ended_vcpus + self.vcpus.values().sum::<Duration>()
    }

    /// Has the kernel walk the page tables twice, which takes milliseconds for each GiB.
    pub fn walk(&mut self) {
        let memory = Memory::of(self.found.pid);
        self.reading.pss_bytes = memory.map(|memory| memory.pss_bytes);
        self.reading.swap_bytes = memory.map(|memory| memory.swap_bytes);
        let maps = fs::read(format!("/proc/{}/numa_maps", self.found.pid));
        self.reading.numa_bytes = maps.ok().map(|maps| placement(&String::from_utf8_lossy(&maps)));
        self.walked = Some(Instant::now());
        // A thread takes its name a moment after it starts, so the first look may have missed it.
        if self.detailed {
            self.find_vcpus();
        }
    }

    /// Asks the VMM, and changes nothing.
    pub async fn ask(&mut self) {
        self.reading.api_socket = self.found.api_socket().map(|path| path.to_string_lossy().into_owned());
        self.reading.devices = None;
        (self.reading.state, self.reading.error) = match self.interview().await {
            Ok(state) => (state, None),
            Err(error) => {
                let is_hung = matches!(error.downcast_ref(), Some(torpor_vmm::Error::Timeout { .. }));
                (if is_hung { "unresponsive" } else { "unknown" }, Some(format!("{error:#}")))
            }
        };
        self.asked = Some(Instant::now());
    }

    async fn interview(&mut self) -> anyhow::Result<&'static str> {
        let (line, reading) = (self.found.reach(PATIENCE).await?, &mut self.reading);
        if reading.version.is_none() {
            let (dialect, version) = line.identify().await?;
            reading.version = Some(format!("{version:.64}"));
            if reading.kind != Kind::CubeShim {
                reading.kind = dialect.into();
            }
        }
        let state = line.state().await?;
        if matches!(state, Some(VmState::Running | VmState::Paused)) {
            reading.devices = line.counters().await.ok();
        }
        Ok(match state {
            None => "empty",
            Some(VmState::Created) => "created",
            Some(VmState::Running) => "running",
            Some(VmState::Shutdown) => "shutdown",
            Some(VmState::Paused) => "paused",
            Some(VmState::BreakPoint) => "breakpoint",
        })
    }

    pub fn state_ages(&mut self, now: Instant) {
        let age = |then: Instant| ((now - then).as_secs_f64() * 1e3).round() / 1e3;
        self.reading.api_age_s = self.asked.map(age);
        self.reading.memory_age_s = self.walked.filter(|_| self.reading.pss_bytes.is_some()).map(age);
    }
}

/// Each mapping's line ends with its pages on each node, and then their size: `N0=5 N1=2 kernelpagesize_kB=4`.
fn placement(numa_maps: &str) -> BTreeMap<u32, u64> {
    let mut nodes = BTreeMap::new();
    for line in numa_maps.lines() {
        let mut words = line.rsplit(' ');
        let page = words.next().and_then(|word| word.strip_prefix("kernelpagesize_kB=")?.parse::<u64>().ok());
        let Some(page_kib) = page else { continue };
        let counts = words.map_while(|word| {
            let (node, pages) = word.strip_prefix('N')?.split_once('=')?;
            Some((node.parse().ok()?, pages.parse::<u64>().ok()?))
        });
        counts.for_each(|(node, pages)| *nodes.entry(node).or_default() += pages * page_kib * 1024);
    }
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placement_weighs_pages_by_their_size_on_every_node() {
        let maps = "7f00 default file=/a\\040N7=9 mapped=5 N0=3 N1=2 kernelpagesize_kB=4\n\
                    7f10 bind:1 huge dirty=2 N1=2 kernelpagesize_kB=2048\n\
                    7f20 default\n";
        assert_eq!(placement(maps), BTreeMap::from([(0, 12 << 10), (1, (8 << 10) + (4 << 20))]));
    }
}
