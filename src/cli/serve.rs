//! `torpor serve`, and the one place that chooses between a real VMM and the stand-in.

use std::{
    io::IsTerminal,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use torpor_vmm::{Dialect, Program};
use tracing_subscriber::EnvFilter;

use crate::{config::Config, daemon::Daemon, e2b, sandbox::Services, sim, template::VmProfile};

#[derive(clap::Args)]
pub struct Settings {
    /// The config file [default: /etc/torpor/torpor.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where templates and sandboxes are kept [default: /var/lib/torpor]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The VMM's binary; `qemu`, which emulates where Linux does not boot on KVM; or `sim` or `sim:cube`, a simulated
    /// VMM for tests that isolates nothing [default: $CLOUD_HYPERVISOR, else cloud-hypervisor on PATH]
    #[arg(long, value_name = "PATH|qemu|sim")]
    vmm: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    settings: Settings,
    /// Also serve the e2b and cubesandbox SDKs on this loopback address. They must present the key in
    /// $TORPOR_E2B_API_KEY, or in the config's e2b.key_file
    #[arg(long, value_name = "127.0.0.1:PORT")]
    e2b_listen: Option<SocketAddr>,
    /// A cgroup v2 directory that is delegated to the daemon, for limits on VMMs
    #[arg(long, value_name = "DIR")]
    cgroup: Option<PathBuf>,
}

impl Settings {
    /// The command line wins over the file.
    pub fn load(self, socket: Option<PathBuf>) -> anyhow::Result<Config> {
        let config = Config::load(self.config.as_deref())?;
        Ok(Config {
            state_dir: self.state_dir.unwrap_or(config.state_dir),
            socket: socket.unwrap_or(config.socket),
            vmm: self.vmm.or(config.vmm),
            ..config
        })
    }
}

pub fn program(vmm: Option<&Path>) -> anyhow::Result<Program> {
    Ok(match vmm {
        Some(vmm) if vmm == "sim" => sim::program(Dialect::CloudHypervisor)?,
        Some(vmm) if vmm == "sim:cube" => sim::program(Dialect::CubeHypervisor)?,
        Some(vmm) => Program::at(vmm.into()),
        None => Program::preferred(),
    })
}

impl Serve {
    pub async fn run(self, socket: Option<PathBuf>) -> anyhow::Result<()> {
        let mut config = self.settings.load(socket)?;
        config.e2b.listen = self.e2b_listen.or(config.e2b.listen);
        config.confinement.cgroup = self.cgroup.or(config.confinement.cgroup);
        let program = program(config.vmm.as_deref())?;
        if config.vmm.is_some() {
            program.locate()?;
        }
        let adapter = e2b::Adapter::bind(&config.e2b).await?;
        tracing_subscriber::fmt()
            .with_env_filter(
                EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(&config.log)),
            )
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal())
            .with_target(false)
            .log_internal_errors(false)
            .init();

        let daemon = Daemon::start(config, program).await?;
        // With no usable VMM the daemon still lists, measures and kills what it has.
        if let Err(error) = prepare(&daemon.service).await {
            tracing::warn!("no sandbox can start until this is mended: {error:#}");
        }
        let Some(adapter) = adapter else { return daemon.serve().await };
        tokio::try_join!(adapter.serve(daemon.service.clone()), daemon.serve()).map(drop)
    }
}

async fn prepare(service: &std::sync::Arc<Services>) -> anyhow::Result<()> {
    let measures = service.binaries().starter.jail.measures();
    for measure in
        measures.iter().filter(|measure| !measure.in_force && service.binaries().caveat().is_none())
    {
        tracing::warn!("{}", measure.detail);
    }
    let vmm = service.binaries().proven().await?.vmm;
    service.remove_spare_vmms(&vmm);
    if let Some(cost) = vmm.cost() {
        tracing::warn!("{cost}");
    }
    let Some(caveat) = service.binaries().caveat() else { return Ok(()) };
    tracing::warn!("{caveat}");
    if service.templates.store.get("default").is_err() {
        let profile = VmProfile { shape: sim::DEFAULT_SHAPE, agent: true, ..VmProfile::default() };
        service
            .templates
            .build_with(
                crate::template::TemplateRecord { name: "default".into(), profile, ..Default::default() },
                false,
                |vm_dir, _| sim::default_payload(vm_dir),
            )
            .await?;
    }
    Ok(())
}
