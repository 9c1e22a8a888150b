//! The text of `/metrics`. What is not known has no series, rather than a zero.

use std::{collections::BTreeMap, fmt, net::SocketAddr, time::Duration};

use anyhow::Context;
use procfs::{CpuPressure, Current, IoPressure, Meminfo, MemoryPressure};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, prometheus_text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use serde::Deserialize;
use tokio::net::TcpListener;
use torpor_snapshot::Sizes;
use torpor_system::blocking;

use super::{Ask, Reading, readings};
use crate::metrics::OPERATIONS;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where to serve `/metrics` over TCP.
    pub listen: Option<SocketAddr>,
}

impl Settings {
    pub async fn bind(&self) -> anyhow::Result<Option<TcpListener>> {
        let Some(address) = self.listen else { return Ok(None) };
        let listener = TcpListener::bind(address).await;
        listener.map(Some).with_context(|| format!("cannot listen on {address}, which is metrics.listen"))
    }
}

/// One of the daemon's own sandboxes, with or without a VMM.
#[derive(Debug)]
pub struct SandboxFigures {
    pub id: String,
    pub state: String,
    pub cpu: Duration,
    pub snapshot: Option<Sizes>,
}

type Labels = Vec<(&'static str, String)>;

#[derive(Debug, Default)]
struct Page(Vec<Family>);

#[derive(Debug)]
struct Family {
    /// A counter's ends in `_total`.
    name: &'static str,
    help: &'static str,
    series: Vec<(Labels, f64)>,
}

/// `states` are all that a sandbox can be in.
pub async fn scrape(states: Vec<String>, sandboxes: Vec<SandboxFigures>) -> anyhow::Result<String> {
    let vmms = readings(Ask::InTurn).await?;
    blocking(move || {
        let mut page = Page::default();
        page.host()?;
        page.sandboxes(states, &sandboxes);
        page.vmms(&vmms);
        let (mut registry, mut text) = (Registry::with_prefix("torpor"), String::new());
        OPERATIONS.register(&mut registry);
        registry.register_collector(Box::new(page));
        prometheus_text::encode(&mut text, &registry)?;
        Ok(text)
    })
    .await
}

impl Page {
    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        self.0.push(Family { name, help, series: series.into_iter().collect() });
    }

    fn host(&mut self) -> procfs::ProcResult<()> {
        let memory = Meminfo::current()?;
        for (name, help, bytes) in [
            ("host_memory_total_bytes", "The host's RAM.", Some(memory.mem_total)),
            ("host_memory_available_bytes", "RAM that can be had without swapping.", memory.mem_available),
            ("host_memory_cached_bytes", "The page cache.", Some(memory.cached)),
            ("host_memory_dirty_bytes", "Page cache that awaits writing.", Some(memory.dirty)),
            (
                "host_swap_used_bytes",
                "Swap in use.",
                Some(memory.swap_total.saturating_sub(memory.swap_free)),
            ),
        ] {
            self.add(name, help, bytes.map(|bytes| (Labels::new(), bytes as f64)));
        }
        let (memory, io) = (MemoryPressure::current().ok(), IoPressure::current().ok());
        let stalls = [
            ("cpu", "some", CpuPressure::current().ok().map(|cpu| cpu.some.total)),
            ("memory", "some", memory.as_ref().map(|memory| memory.some.total)),
            ("memory", "full", memory.as_ref().map(|memory| memory.full.total)),
            ("io", "some", io.as_ref().map(|io| io.some.total)),
            ("io", "full", io.as_ref().map(|io| io.full.total)),
        ];
        let stalls = stalls.into_iter().filter_map(|(resource, tasks, microseconds)| {
            Some((vec![("resource", resource.into()), ("tasks", tasks.into())], microseconds? as f64 / 1e6))
        });
        self.add("host_pressure_seconds_total", "Time for which some or all tasks were stalled.", stalls);
        Ok(())
    }

    fn sandboxes(&mut self, states: Vec<String>, sandboxes: &[SandboxFigures]) {
        let counts = states.into_iter().map(|state| {
            let count = sandboxes.iter().filter(|sandbox| sandbox.state == state).count();
            (vec![("state", state)], count as f64)
        });
        self.add("sandboxes", "This daemon's sandboxes.", counts);
        let mut each = |name, help, value: fn(&SandboxFigures) -> Option<f64>| {
            let series =
                |sandbox: &SandboxFigures| Some((vec![("sandbox_id", sandbox.id.clone())], value(sandbox)?));
            self.add(name, help, sandboxes.iter().filter_map(series));
        };
        each("sandbox_cpu_seconds_total", "CPU time of all the VMMs that it has had.", |sandbox| {
            Some(sandbox.cpu.as_secs_f64())
        });
        each("sandbox_snapshot_disk_bytes", "What its last pause's own files take up.", |sandbox| {
            Some(sandbox.snapshot.as_ref()?.disk_bytes as f64)
        });
    }

    /// A sandbox has a new VMM after each pause, and these series stay the same.
    fn guests(&mut self, vmms: &[Reading]) {
        let by_id = BTreeMap::from_iter(vmms.iter().filter_map(|vmm| Some((vmm.sandbox_id.clone()?, vmm))));
        let each = |value: fn(&Reading) -> Option<u64>| {
            by_id
                .iter()
                .filter_map(move |(id, vmm)| Some((vec![("sandbox_id", id.clone())], value(vmm)? as f64)))
        };
        self.add(
            "guest_rss_bytes",
            "Its VMM's resident memory, shared pages included.",
            each(|vmm| Some(vmm.rss_bytes)),
        );
        self.add(
            "guest_private_bytes",
            "Its VMM's resident anonymous memory.",
            each(|vmm| Some(vmm.private_bytes)),
        );
        self.add(
            "guest_pss_bytes",
            "Its VMM's resident memory, with shared pages divided.",
            each(|vmm| vmm.pss_bytes),
        );
        for (name, help, unit) in [
            ("guest_device_bytes_total", "Moved by each device since the last resume.", "_bytes"),
            ("guest_device_operations_total", "Requests to each disk since the last resume.", "_ops"),
            ("guest_device_frames_total", "Moved by each network device since the last resume.", "_frames"),
        ] {
            let devices = by_id
                .iter()
                .flat_map(|(id, vmm)| vmm.devices.iter().flatten().map(move |device| (id, device)));
            let series = devices.flat_map(|(id, (device, counters))| {
                counters.iter().filter_map(move |(counter, count)| {
                    let direction = counter.strip_suffix(unit)?.into();
                    Some((
                        vec![
                            ("sandbox_id", id.clone()),
                            ("device", device.clone()),
                            ("direction", direction),
                        ],
                        *count as f64,
                    ))
                })
            });
            self.add(name, help, series);
        }
    }

    fn vmms(&mut self, vmms: &[Reading]) {
        self.guests(vmms);
        self.add(
            "vmms",
            "VMM processes on the host, whoever started them.",
            [(Labels::new(), vmms.len() as f64)],
        );
        let mut each = |name, help, series: &dyn Fn(&Reading) -> Vec<(Labels, f64)>| {
            let labelled = vmms.iter().flat_map(|vmm| {
                let id = vmm.sandbox_id.clone().unwrap_or_default();
                let own =
                    [("pid", vmm.pid.to_string()), ("kind", vmm.kind.name().into()), ("sandbox_id", id)];
                series(vmm).into_iter().map(move |(more, value)| ([&own[..], &more].concat(), value))
            });
            self.add(name, help, labelled);
        };
        let one = |value: Option<u64>| Vec::from_iter(value.map(|value| (Labels::new(), value as f64)));
        let by = |label, values: [(&str, Option<f64>); 2]| {
            Vec::from_iter(
                values.into_iter().filter_map(|(name, value)| Some((vec![(label, name.into())], value?))),
            )
        };

        each("vmm_info", "Always 1.", &|vmm| {
            let version = vmm.version.clone().unwrap_or_default();
            vec![(
                vec![
                    ("version", version),
                    ("state", vmm.state.into()),
                    ("stand_in", vmm.stand_in.to_string()),
                ],
                1.0,
            )]
        });
        each("vmm_cpu_seconds_total", "CPU time of vCPU threads, and of all others.", &|vmm| {
            by("threads", [("vcpu", Some(vmm.vcpu_seconds)), ("other", Some(vmm.other_cpu_seconds))])
        });
        each("vmm_rss_bytes", "Resident memory, shared pages included.", &|vmm| one(Some(vmm.rss_bytes)));
        each("vmm_private_bytes", "Resident anonymous memory.", &|vmm| one(Some(vmm.private_bytes)));
        each("vmm_pss_bytes", "Resident memory, with shared pages divided.", &|vmm| one(vmm.pss_bytes));
        each("vmm_swap_bytes", "Memory that is swapped out.", &|vmm| one(vmm.swap_bytes));
        each("vmm_numa_bytes", "Resident memory on each NUMA node.", &|vmm| {
            let nodes = vmm.numa_bytes.iter().flatten();
            nodes.map(|(node, bytes)| (vec![("node", node.to_string())], *bytes as f64)).collect()
        });
        each("vmm_page_faults_total", "Page faults on the host.", &|vmm| {
            by("type", [("minor", Some(vmm.minor_faults as f64)), ("major", Some(vmm.major_faults as f64))])
        });
        each("vmm_read_bytes_total", "Read from the host's storage.", &|vmm| one(vmm.read_bytes));
        each("vmm_write_bytes_total", "Written to the host's storage.", &|vmm| one(vmm.write_bytes));
        each("vmm_device_total", "The VMM's own counters for each device.", &|vmm| {
            let counters = vmm.devices.iter().flatten().flat_map(|(device, counters)| {
                let labels = |name: &String| vec![("device", device.clone()), ("counter", name.clone())];
                counters.iter().map(move |(name, count)| (labels(name), *count as f64))
            });
            counters.collect()
        });
        each(
            "vmm_age_seconds",
            "Age of PSS, swap and NUMA (memory), and of state and devices (api).",
            &|vmm| by("figures", [("memory", vmm.memory_age_s), ("api", vmm.api_age_s)]),
        );
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, series } in self.0.iter().filter(|family| !family.series.is_empty()) {
            let counter = name.strip_suffix("_total");
            let kind = if counter.is_some() { MetricType::Counter } else { MetricType::Gauge };
            let mut family = encoder.encode_descriptor(counter.unwrap_or(name), help, None, kind)?;
            for (labels, value) in series {
                let series = family.encode_family(labels)?;
                match counter {
                    Some(_) => ConstCounter::new(*value).encode(series)?,
                    None => ConstGauge::new(*value).encode(series)?,
                }
            }
        }
        Ok(())
    }
}
