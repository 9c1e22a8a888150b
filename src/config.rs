//! The daemon's settings. `systemd/torpor.toml` lists every key with its default.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use torpor_snapshot::Method;
use torpor_system::{from_home, size::Size};
use torpor_vmm::{Deadlines, QemuSettings, jail, net};
use utoipa::ToSchema;

pub const DEFAULT_FILE: &str = "/etc/torpor/torpor.toml";
pub const DEFAULT_SOCKET: &str = "/run/torpor/torpor.sock";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    /// A path, a name on PATH, `qemu`, or the stand-in. Unset, it is `cloud-hypervisor` if there is one.
    pub vmm: Option<PathBuf>,
    /// Unset, it is the `torpor-guest` beside this program.
    pub guest_agent: Option<PathBuf>,
    pub cape: crate::backend::cape::Settings,
    pub log: String,
    pub metrics: crate::observe::Settings,
    pub cube: crate::observe::cube::Settings,
    pub qemu: QemuSettings,
    pub snapshots: Snapshots,
    pub build: Build,
    pub volumes: torpor_volumes::Settings,
    pub admission: crate::scheduler::Settings,
    pub idle: Idle,
    pub network: net::Settings,
    pub gateway: torpor_gateway::Settings,
    pub confinement: jail::Settings,
    pub e2b: E2b,
    pub timeouts: Timeouts,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Snapshots {
    pub method: Method,
    pub merge_threshold: Size,
    #[serde(with = "humantime_serde")]
    pub pack_after: Duration,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Build {
    /// For cached steps, sizes and uploads.
    #[serde(with = "humantime_serde")]
    pub keep_unused: Duration,
    /// Those that any client may pull from, besides the host's default one.
    pub registries: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Idle {
    #[serde(with = "humantime_serde")]
    pub ttl: Option<Duration>,
    pub action: IdleAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum IdleAction {
    #[default]
    Pause,
    Kill,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct E2b {
    /// For plain HTTP. If this and `https` are unset, the adapter is off.
    pub listen: Option<SocketAddr>,
    pub key_file: Option<PathBuf>,
    pub domain: Option<String>,
    /// Zero is never.
    #[serde(with = "humantime_serde")]
    pub sleep_after: Duration,
    pub https: Option<Https>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Https {
    pub listen: SocketAddr,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    #[serde(with = "humantime_serde")]
    pub vmm_call: Duration,
    #[serde(with = "humantime_serde")]
    pub vmm_snapshot: Duration,
    #[serde(with = "humantime_serde")]
    pub guest: Duration,
    #[serde(with = "humantime_serde")]
    pub boot: Duration,
    #[serde(with = "humantime_serde")]
    pub build: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/torpor".into(),
            socket: DEFAULT_SOCKET.into(),
            vmm: None,
            guest_agent: None,
            cape: Default::default(),
            log: "info".into(),
            metrics: Default::default(),
            cube: Default::default(),
            qemu: Default::default(),
            snapshots: Snapshots::default(),
            build: Build::default(),
            volumes: Default::default(),
            admission: Default::default(),
            idle: Idle::default(),
            network: Default::default(),
            gateway: Default::default(),
            confinement: Default::default(),
            e2b: Default::default(),
            timeouts: Timeouts::default(),
        }
    }
}

impl Default for Build {
    fn default() -> Self {
        Self { keep_unused: Duration::from_secs(7 * 24 * 3600), registries: Vec::new() }
    }
}

impl Default for Snapshots {
    fn default() -> Self {
        Self { method: Method::Diff, merge_threshold: Size::mib(32), pack_after: Duration::from_secs(300) }
    }
}

impl Default for E2b {
    fn default() -> Self {
        Self { listen: None, key_file: None, domain: None, sleep_after: Duration::from_secs(2), https: None }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        let [vmm_call, vmm_snapshot, guest, boot, build] = [30, 300, 30, 180, 7200].map(Duration::from_secs);
        Self { vmm_call, vmm_snapshot, guest, boot, build }
    }
}

impl Config {
    /// Reads `file`, or else the default file if there is one.
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let Some(file) = file.or(Some(Path::new(DEFAULT_FILE)).filter(|file| file.exists())) else {
            return Ok(Self::default());
        };
        let read = || {
            let text = String::from_utf8(std::fs::read(file)?).context("it is not UTF-8 text")?;
            let mut config: Self = toml::from_str(&text)?;
            let Self { state_dir, socket, vmm, guest_agent, e2b, volumes, .. } = &mut config;
            for path in [state_dir, socket]
                .into_iter()
                .chain(vmm)
                .chain(guest_agent)
                .chain(&mut e2b.key_file)
                .chain(&mut volumes.host_prefixes)
            {
                *path = from_home(&path);
            }
            for Https { cert_file, key_file, .. } in e2b.https.iter_mut() {
                (*cert_file, *key_file) = (from_home(&cert_file), from_home(&key_file));
            }
            config.check()?;
            anyhow::Ok(config)
        };
        read().with_context(|| format!("cannot use the config file {}", file.display()))
    }

    fn check(&self) -> anyhow::Result<()> {
        let Timeouts { vmm_call, vmm_snapshot, guest, boot, build } = self.timeouts;
        for (key, value) in [
            ("timeouts.vmm_call", Some(vmm_call)),
            ("timeouts.vmm_snapshot", Some(vmm_snapshot)),
            ("timeouts.guest", Some(guest)),
            ("timeouts.boot", Some(boot)),
            ("timeouts.build", Some(build)),
            ("admission.wait", Some(self.admission.wait)),
            ("admission.evict_after", Some(self.admission.evict_after)),
            ("gateway.deliver_within", Some(self.gateway.deliver_within)),
            ("idle.ttl", self.idle.ttl),
        ] {
            let fits = |value: Duration| !value.is_zero() && value <= torpor_system::LONGEST_WAIT;
            ensure!(value.is_none_or(fits), "{key} must be more than zero, and at most a year");
        }
        ensure!(
            self.admission.memory_budget != Some(Size(0)),
            "admission.memory_budget must be more than zero"
        );
        for (key, value) in
            [("snapshots.pack_after", self.snapshots.pack_after), ("e2b.sleep_after", self.e2b.sleep_after)]
        {
            ensure!(value <= torpor_system::LONGEST_WAIT, "{key} must be at most a year");
        }
        self.log.parse::<tracing_subscriber::EnvFilter>().context("log is not a filter such as \"info\"")?;
        self.network.check()?;
        self.confinement.check()
    }

    pub fn guest_agent(&self) -> std::io::Result<PathBuf> {
        self.guest_agent
            .clone()
            .map_or_else(|| Ok(std::env::current_exe()?.with_file_name("torpor-guest")), Ok)
    }

    pub fn deadlines(&self) -> Deadlines {
        Deadlines { call: self.timeouts.vmm_call, snapshot: self.timeouts.vmm_snapshot }
    }
}
