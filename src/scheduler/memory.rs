//! How much memory VMMs hold, and how much the host can give them.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use procfs::{Current, Meminfo, process::Process};
use torpor_system::size::Size;

const CGROUPS: &str = "/sys/fs/cgroup";
/// How fast guests may fill memory, in bytes a second for each core, and the most cores that add to that.
const FASTEST: (u64, usize) = (2 << 30, 8);
const LOOK: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));

/// What one VMM has that the kernel cannot take back, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Held {
    /// Its anonymous pages and its page tables.
    pub resident: u64,
    pub swapped: u64,
}

#[derive(Clone, Debug)]
pub struct HostMemory {
    /// The setting `memory_budget`.
    pub setting: Option<Size>,
    /// The cgroup that is delegated for VMMs. Without one, they are in this process's.
    pub cgroup: Option<PathBuf>,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    /// What VMMs may hold between them now.
    pub now: u64,
    /// What they could hold before the kernel ran out.
    pub physical: u64,
    /// The most that `now` can ever be.
    pub ceiling: u64,
}

impl Held {
    /// From counters, so it costs the same for any size of guest.
    pub fn by(pid: i32) -> Option<Self> {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| Some(number_after(name, &status)? << 10);
        Some(Self { resident: field("RssAnon:")? + field("VmPTE:")?, swapped: field("VmSwap:")? })
    }
}

impl HostMemory {
    /// `used` is what VMMs hold now. A tenth of what they could have is left to the kernel and to other programs.
    pub fn budget(&self, used: u64) -> anyhow::Result<Budget> {
        let host = Meminfo::current()?;
        let own = (host.mem_total, host.mem_available.unwrap_or(host.mem_free));
        let limits = self.cgroups().into_iter().filter_map(|dir| limit_of(&dir));
        let (total, available) = limits.fold(own, |least, next| (least.0.min(next.0), least.1.min(next.1)));
        let (physical, ceiling) =
            (available + used, self.setting.map_or(total / 10 * 9, |setting| setting.0));
        Ok(Budget { now: ceiling.min(physical / 10 * 9), physical, ceiling })
    }

    /// The VMMs' cgroup and all above it, in version 1 or 2.
    fn cgroups(&self) -> Vec<PathBuf> {
        let own = Process::myself().and_then(|process| process.cgroups()).into_iter().flatten();
        let own =
            own.filter(|cgroup| cgroup.hierarchy == 0 || cgroup.controllers == ["memory"]).map(|cgroup| {
                Path::new(CGROUPS)
                    .join(cgroup.controllers.concat())
                    .join(cgroup.pathname.trim_start_matches('/'))
            });
        let lowest = self.cgroup.clone().map_or_else(|| own.collect(), |delegated| vec![delegated]);
        let all = lowest.iter().flat_map(|dir| dir.ancestors().take_while(|dir| dir.starts_with(CGROUPS)));
        all.map(Path::to_owned).collect()
    }
}

impl Budget {
    /// What one VMM may hold if it is the only one.
    pub fn alone(&self) -> u64 {
        self.physical / 20 * 19
    }

    /// How much more VMMs may come to hold before anything has to be done.
    pub fn spare(&self, used: u64) -> u64 {
        (self.now + self.now / 32).saturating_sub(used)
    }
}

/// Nothing signals that a guest is growing. It must be looked at again before it can have taken `spare` bytes.
pub fn time_to_fill(spare: u64) -> Duration {
    static CORES: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        std::thread::available_parallelism().map_or(FASTEST.1, usize::from).min(FASTEST.1)
    });
    Duration::from_millis(spare / (FASTEST.0 * *CORES as u64 / 1000)).clamp(LOOK.0, LOOK.1)
}

/// A cgroup's limit, and how much of that is free or only holds the page cache.
fn limit_of(dir: &Path) -> Option<(u64, u64)> {
    let read = |name| std::fs::read_to_string(dir.join(name)).ok();
    let number = |name| read(name)?.trim().parse::<u64>().ok();
    let limit =
        ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter().filter_map(number).min()?;
    let (used, prefix) = number("memory.current")
        .map(|used| (used, ""))
        .or_else(|| Some((number("memory.usage_in_bytes")?, "total_")))?;
    let stat = read("memory.stat")?;
    let cached =
        ["active_file ", "inactive_file "].map(|name| number_after(&format!("{prefix}{name}"), &stat));
    Some((limit, limit.saturating_sub(used.saturating_sub(cached.into_iter().flatten().sum()))))
}

fn number_after(name: &str, text: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
