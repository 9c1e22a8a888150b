//! The `raw_data/*.csv` files of agent-benchmark's `vm-monitor`, whose "MB" is a MiB.

use std::{
    collections::HashMap,
    fmt::Display,
    io,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::ensure;
use fs_err as fs;

use super::{Kind, census::Census, gauges::Dial, sampler::Sampler};
use crate::metrics::Memory;

const NODES: &str = "/sys/devices/system/node";
const UBLK_DAEMON: &str = "uvm-ublk-daemon";
const TICKS: &str = "user,nice,system,idle,iowait,irq,softirq,steal,guest,guest_nice";
const DISK: &str = "device,reads_completed,reads_merged,sectors_read,read_ms,writes_completed,writes_merged,\
    sectors_written,write_ms,inflight,ms_io,weighted_ms,discards_completed,discards_merged,sectors_discarded,\
    discard_ms,flush_requests,flush_ms";
const NUMA: &str = "node,total_mb,free_mb,available_mb,swap_cached_mb,active_mb,inactive_mb,anon_pages_mb,\
    file_pages_mb,used_mb,usage_pct";
const FILES: [&str; 10] = [
    "vm_cpu_raw.csv",
    "host_mem_raw.csv",
    "host_vmstat_raw.csv",
    "host_cpu_raw.csv",
    "host_percpu_raw.csv",
    "numa_mem_raw.csv",
    "disk_io_raw.csv",
    "hostproc_cpu_raw.csv",
    "ublk_cpu_raw.csv",
    "numa_cpu_map.csv",
];

/// Processes other than VMMs to record, written `COMM[:TEXT]`.
#[derive(Clone, Debug)]
pub struct HostProcess {
    name: String,
    /// Their command line must hold this.
    text: String,
}

pub struct Recorder {
    sampler: Sampler,
    wanted: Vec<HostProcess>,
    others: Census<(String, Dial)>,
    vms: Sheet,
    memory: Sheet,
    vmstat: Sheet,
    cpu: Sheet,
    cpus: Sheet,
    nodes: Sheet,
    disks: Sheet,
    processes: Sheet,
    ublk: Sheet,
}

/// A file whose rows start with a timestamp.
struct Sheet {
    writer: csv::Writer<fs::File>,
    columns: Vec<String>,
}

impl FromStr for HostProcess {
    type Err = &'static str;

    fn from_str(spec: &str) -> Result<Self, Self::Err> {
        let (name, text) = spec.split_once(':').unwrap_or((spec, ""));
        if name.is_empty() {
            Err("expected COMM[:TEXT]")
        } else {
            Ok(Self { name: name.into(), text: text.into() })
        }
    }
}

impl HostProcess {
    fn matches(&self, pid: i32, comm: &[u8]) -> bool {
        // The kernel keeps 15 bytes of a name.
        let has_text = |line: Vec<u8>| String::from_utf8_lossy(&line).replace('\0', " ").contains(&self.text);
        comm == &self.name.as_bytes()[..self.name.len().min(15)]
            && std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(has_text)
    }
}

impl Sheet {
    fn create<C: Into<String>>(path: &Path, columns: impl IntoIterator<Item = C>) -> anyhow::Result<Self> {
        let columns: Vec<String> = columns.into_iter().map(Into::into).collect();
        let mut writer = csv::Writer::from_writer(fs::File::create_new(path)?);
        writer.write_field("timestamp")?;
        writer.write_record(&columns)?;
        writer.flush()?;
        Ok(Self { writer, columns })
    }

    /// Cells that an older kernel lacks are left empty.
    fn row<C: AsRef<[u8]>>(&mut self, time: &str, cells: impl IntoIterator<Item = C>) -> csv::Result<()> {
        self.writer.write_field(time)?;
        let mut cells = cells.into_iter();
        for _ in 0..self.columns.len() {
            self.writer.write_field(cells.next().as_ref().map_or(&[][..], C::as_ref))?;
        }
        self.writer.write_record(None::<&[u8]>)
    }

    fn keyed_row(&mut self, time: &str, cells: Vec<(String, String)>) -> csv::Result<()> {
        // The kernel's keys change only if a module is loaded.
        if cells.iter().map(|(key, _)| key).eq(&self.columns) {
            return self.row(time, cells.into_iter().map(|(_, cell)| cell));
        }
        let mut cells: HashMap<_, _> = cells.into_iter().collect();
        let ordered: Vec<_> = self.columns.iter().map(|key| cells.remove(key).unwrap_or_default()).collect();
        self.row(time, ordered)
    }
}

impl Recorder {
    /// Makes `out/raw_data`, and refuses one that holds an earlier recording.
    pub fn prepare(out: &Path) -> anyhow::Result<PathBuf> {
        let dir = out.join("raw_data");
        fs::create_dir_all(&dir)?;
        let is_used = FILES.iter().any(|name| dir.join(name).symlink_metadata().is_ok());
        ensure!(!is_used, "{} holds a recording already; name another directory", dir.display());
        Ok(dir)
    }

    pub fn start(dir: &Path, mut wanted: Vec<HostProcess>) -> anyhow::Result<Self> {
        let [vms, memory, vmstat, cpu, cpus, nodes, disks, processes, ublk, map] =
            FILES.map(|name| dir.join(name));
        write_cpu_map(&map)?;
        wanted.push(HostProcess { name: UBLK_DAEMON.into(), text: String::new() });
        let keys = |cells: Vec<(String, String)>| cells.into_iter().map(|(key, _)| key);
        Ok(Self {
            sampler: Sampler::new(false),
            wanted,
            others: Census::new(),
            vms: Sheet::create(&vms, "pid,vm_name,utime,stime,pss_mb,rss_mb,memory_mb".split(','))?,
            memory: Sheet::create(&memory, keys(host_memory()?))?,
            vmstat: Sheet::create(&vmstat, keys(host_vmstat()?))?,
            cpu: Sheet::create(&cpu, keys(host_cpu(&fs::read_to_string("/proc/stat")?)))?,
            cpus: Sheet::create(&cpus, format!("cpu_id,{TICKS}").split(','))?,
            nodes: Sheet::create(&nodes, NUMA.split(','))?,
            disks: Sheet::create(&disks, DISK.split(','))?,
            processes: Sheet::create(&processes, "name,pid,utime,stime,pss_mb".split(','))?,
            ublk: Sheet::create(&ublk, "pid,utime,stime".split(','))?,
        })
    }

    /// Adds a row for each disk and host process and, if `whole`, for everything else. All have one
    /// timestamp, which the bench joins the files on.
    pub fn sample(&mut self, whole: bool) -> anyhow::Result<()> {
        let time = &jiff::ZonedDateTime::now().strftime("%Y-%m-%d %H:%M:%S%.6f").to_string();
        if whole {
            self.sample_vms(time)?;
            self.sample_host(time)?;
            self.find_processes()?;
        }
        self.sample_disks(time)?;
        self.sample_processes(time)?;
        let Self { vms, memory, vmstat, cpu, cpus, nodes, disks, processes, ublk, .. } = self;
        for sheet in [vms, memory, vmstat, cpu, cpus, nodes, disks, processes, ublk] {
            sheet.writer.flush()?;
        }
        Ok(())
    }

    fn sample_vms(&mut self, time: &str) -> anyhow::Result<()> {
        self.sampler.sample()?;
        for vmm in self.sampler.readings() {
            let name = match (&vmm.sandbox_id, vmm.kind) {
                (Some(id), _) => inert(id),
                (None, Kind::CloudHypervisor) => format!("ch-{}", vmm.pid),
                (None, Kind::Qemu) => format!("qemu-{}", vmm.pid),
                (None, _) => format!("cube-{}", vmm.pid),
            };
            let placed = vmm.numa_bytes.as_ref().map(|nodes| nodes.values().sum());
            let [pss, rss, placed] = [vmm.pss_bytes, Some(vmm.rss_bytes), placed].map(mib);
            let [user, system] = vmm.stat.own.map(|ticks| ticks.to_string());
            self.vms.row(time, [vmm.pid.to_string(), name, user, system, pss, rss, placed])?;
        }
        Ok(())
    }

    fn sample_host(&mut self, time: &str) -> anyhow::Result<()> {
        let stat = fs::read_to_string("/proc/stat")?;
        self.memory.keyed_row(time, host_memory()?)?;
        self.vmstat.keyed_row(time, host_vmstat()?)?;
        self.cpu.keyed_row(time, host_cpu(&stat))?;
        for line in
            stat.lines().filter_map(|line| line.strip_prefix("cpu")).filter(|line| !line.starts_with(' '))
        {
            self.cpus.row(time, line.split_ascii_whitespace())?;
        }
        for node in numbered(Path::new(NODES), "node") {
            let text = std::fs::read_to_string(format!("{NODES}/node{node}/meminfo")).unwrap_or_default();
            let bytes = |key: &str| {
                let (_, rest) = text.split_once(&format!(" {key}:"))?;
                Some(rest.split_ascii_whitespace().next()?.parse::<u64>().ok()? << 10)
            };
            let Some((total, free)) = bytes("MemTotal").zip(bytes("MemFree")) else { continue };
            let used = total.saturating_sub(free);
            let keys = [
                "MemTotal",
                "MemFree",
                "MemAvailable",
                "SwapCached",
                "Active",
                "Inactive",
                "AnonPages",
                "FilePages",
            ];
            // The kernel has no MemAvailable for a node. This is free memory, and what can be reclaimed.
            let available =
                ["MemFree", "Active(file)", "Inactive(file)", "SReclaimable"].into_iter().map(bytes).sum();
            let sizes = keys.map(|key| mib(if key == "MemAvailable" { available } else { bytes(key) }));
            let rest = [mib(Some(used)), hundredths(used * 100, total.max(1))];
            self.nodes.row(time, [node.to_string()].into_iter().chain(sizes).chain(rest))?;
        }
        Ok(())
    }

    fn sample_disks(&mut self, time: &str) -> anyhow::Result<()> {
        // This has the fields of /sys/block/DEVICE/stat for all devices in one read, and partitions too.
        for line in std::fs::read_to_string("/proc/diskstats").unwrap_or_default().lines() {
            let cells = line.split_ascii_whitespace().skip(2);
            let device = cells.clone().next().unwrap_or_default();
            let is_virtual = ["loop", "ram", "zram"].iter().any(|prefix| device.starts_with(prefix));
            if !is_virtual && Path::new("/sys/block").join(device.replace('/', "!")).exists() {
                self.disks.row(time, cells)?;
            }
        }
        Ok(())
    }

    fn find_processes(&mut self) -> io::Result<()> {
        self.others.scan(|pid| {
            if self.sampler.knows(pid) {
                return None;
            }
            let comm = std::fs::read(format!("/proc/{pid}/comm")).ok()?;
            let wanted = self.wanted.iter().find(|wanted| wanted.matches(pid, comm.trim_ascii_end()))?;
            Some((inert(&wanted.name), Dial::open(pid, "stat")?))
        })
    }

    fn sample_processes(&mut self, time: &str) -> csv::Result<()> {
        let mut read = Vec::new();
        self.others.members.retain(|pid, (name, dial)| {
            dial.stat().map(|stat| read.push((*pid, name.clone(), stat))).is_some()
        });
        for (pid, name, stat) in read {
            let ([user, system], [child_user, child_system]) = (stat.own, stat.children);
            if name == UBLK_DAEMON {
                self.ublk.row(time, cells([&pid, &user, &system]))?;
                continue;
            }
            let pss = mib(Memory::of(pid).map(|memory| memory.pss_bytes));
            self.processes.row(time, cells([&name, &pid, &user, &system, &pss]))?;
            // A VMM that no sample ever saw still leaves its CPU time with the daemon that started it.
            let name = format!("{name}-children");
            self.processes.row(time, cells([&name, &pid, &child_user, &child_system]))?;
        }
        Ok(())
    }
}

fn cells<const N: usize>(values: [&dyn Display; N]) -> [String; N] {
    values.map(ToString::to_string)
}

/// A spreadsheet would run text that starts like a formula.
fn inert(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}") } else { text.into() }
}

fn mib(bytes: Option<u64>) -> String {
    bytes.map(|bytes| hundredths(bytes, 1 << 20)).unwrap_or_default()
}

/// A quotient to two places. Integers print several times faster than floats.
fn hundredths(dividend: u64, divisor: u64) -> String {
    let rounded = (u128::from(dividend) * 100 + u128::from(divisor) / 2) / u128::from(divisor);
    format!("{}.{:02}", rounded / 100, rounded % 100)
}

/// The few lines with no unit count huge pages, and are left as they are.
fn host_memory() -> io::Result<Vec<(String, String)>> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let cells = text.lines().filter_map(|line| line.split_once(':')).map(|(key, value)| {
        let kib = value.strip_suffix(" kB").and_then(|kib| kib.trim().parse().ok());
        (key.into(), kib.map_or_else(|| value.trim().into(), |kib| hundredths(kib, 1 << 10)))
    });
    Ok(cells.collect())
}

fn host_vmstat() -> io::Result<Vec<(String, String)>> {
    let text = fs::read_to_string("/proc/vmstat")?;
    Ok(text
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(key, count)| (key.into(), count.into()))
        .collect())
}

fn host_cpu(stat: &str) -> Vec<(String, String)> {
    let line = |key: &str| {
        let rest = stat.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
        rest.unwrap_or_default().split_ascii_whitespace().map(String::from)
    };
    let ticks = TICKS.split(',').map(|name| format!("cpu_{name}")).zip(line("cpu"));
    let counts = ["ctxt", "btime", "processes", "procs_running", "procs_blocked"];
    let counts = counts.map(|key| (key.to_owned(), line(key).next().unwrap_or_default()));
    let softirqs =
        ["softirq_total".to_owned()].into_iter().chain((1..).map(|index| format!("softirq_{index}")));
    ticks.chain(counts).chain(softirqs.zip(line("softirq"))).collect()
}

fn write_cpu_map(path: &Path) -> anyhow::Result<()> {
    let mut writer = csv::Writer::from_writer(fs::File::create_new(path)?);
    writer.write_record(["node", "cpu"])?;
    for node in numbered(Path::new(NODES), "node") {
        for cpu in numbered(&Path::new(NODES).join(format!("node{node}")), "cpu") {
            writer.write_record(cells([&node, &cpu]))?;
        }
    }
    Ok(writer.flush()?)
}

/// The numbers of a directory's entries such as `node0`, in order.
fn numbered(dir: &Path, prefix: &str) -> Vec<u32> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let mut numbers: Vec<_> =
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}
