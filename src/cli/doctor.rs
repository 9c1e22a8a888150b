//! `torpor doctor`: tries what the daemon will need, and leaves nothing behind.

use std::{path::PathBuf, process::ExitCode};

use fs_err as fs;
use serde::Serialize;
use torpor_common::files::free_space;
use torpor_snapshot::Method;
use torpor_system::{filesystem, output, sparse};
use torpor_vmm::{
    Kvm, Release, Starter,
    jail::{Jail, Measure},
    net,
};

use super::serve::{Settings, program};
use crate::{
    api::{
        Client,
        wire::{Health, Template},
    },
    backend::cape,
    binaries,
    config::Config,
};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Check {
    name: String,
    status: Status,
    detail: String,
}

impl Status {
    pub fn check(self, name: &str, detail: impl ToString) -> Check {
        Check { name: name.into(), status: self, detail: detail.to_string() }
    }
}

pub async fn run(settings: Settings, socket: Option<PathBuf>, json: bool) -> anyhow::Result<ExitCode> {
    let mut config = settings.load(socket)?;
    let program = program(config.vmm.as_deref())?;
    // The daemon's cgroup is the daemon's to use.
    config.confinement.cgroup = None;
    let starter = crate::daemon::starter(&config, program);
    let (mut checks, release) = vmm_and_disk(&config, &starter).await;
    if starter.program.caveat.is_none() {
        let cost = release.as_ref().and_then(Release::cost);
        checks.insert(0, kvm(cost.is_some()));
        checks.extend(release.map(|release| match cost {
            Some(cost) => {
                Status::Warn.check("accelerator", format!("{}: {cost}", release.accelerator().name()))
            }
            None => Status::Ok.check("accelerator", release.accelerator().name()),
        }));
    }
    checks.extend([template_tools(&config), adoption(), network(&config.network)]);
    checks.extend(firewalld());
    checks.extend(cape(&config.cape).await);
    checks.extend(daemon(&config, &starter.jail).await);

    let healthy = checks.iter().all(|check| check.status != Status::Fail);
    if json {
        output::json(&serde_json::json!({ "ok": healthy, "checks": checks }))?;
    } else {
        let rows = checks.into_iter().map(|Check { name, status, detail }| {
            [name, ["ok", "warn", "FAIL"][status as usize].into(), detail]
        });
        output::table(["CHECK", "RESULT", "DETAIL"], rows)?;
    }
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// An emulator needs no KVM, but its user may want to know why there is none.
fn kvm(is_emulated: bool) -> Check {
    let kvm = Kvm::find();
    let status = match kvm {
        Kvm::Usable => Status::Ok,
        Kvm::Unusable(_) if !is_emulated => Status::Fail,
        Kvm::Unusable(_) | Kvm::Pvm => Status::Warn,
    };
    status.check("kvm", kvm.obstacle().unwrap_or("/dev/kvm is usable".into()))
}

async fn vmm_and_disk(config: &Config, starter: &Starter) -> (Vec<Check>, Option<Release>) {
    let state_dir = std::path::absolute(&config.state_dir).unwrap_or_default();
    let nearest = state_dir.ancestors().find(|dir| dir.exists()).unwrap_or(&state_dir);
    // Deep enough that a daemon which starts meanwhile does not take these VMMs for its own.
    let scratch = tempfile::Builder::new().prefix(".doctor").tempdir_in(nearest).and_then(|scratch| {
        let dir = scratch.path().join("a/b");
        fs::create_dir_all(&dir).map(|()| (scratch, dir))
    });
    let (_scratch, dir) = match scratch {
        Ok(scratch) => scratch,
        Err(error) => {
            let detail = format!(
                "cannot write in {}: {}; run as the daemon's user, or pass --state-dir",
                nearest.display(),
                error.kind()
            );
            return (vec![Status::Fail.check("state directory", detail)], None);
        }
    };
    let mut checks = vec![disk(config, &dir)];
    checks.extend(
        filesystem::shortfalls(&dir).into_iter().map(|words| Status::Warn.check("state directory", words)),
    );
    let report = binaries::prove(starter, &dir, config.snapshots.method).await;
    let release = report.as_ref().ok().map(|report| report.proven.vmm.clone());
    match report {
        Err(error) => checks.push(Status::Fail.check("vmm", format!("{error:#}"))),
        Ok(report) => {
            checks.push(match starter.program.caveat {
                Some(caveat) => Status::Warn.check("vmm", caveat),
                None => Status::Ok.check("vmm", format!("{} boots and snapshots a VM", report.proven.vmm)),
            });
            checks.push(match (report.proven.method, report.shortfall) {
                (Method::Diff, _) => {
                    Status::Ok.check("snapshots", "diff: a pause writes only the pages that changed")
                }
                (Method::Full, None) => Status::Ok.check("snapshots", "full, as configured"),
                (Method::Full, Some(why)) => {
                    Status::Warn.check("snapshots", format!("full, which is slow: {why}"))
                }
            });
        }
    }
    (checks, release)
}

fn disk(config: &Config, scratch: &std::path::Path) -> Check {
    let measured = || {
        let (original, copy) = (scratch.join("original"), fs::File::create(scratch.join("copy"))?);
        fs::write(&original, [1; 4096])?;
        let reflinks = sparse::reflink(&fs::File::open(original)?, &copy).is_ok();
        anyhow::Ok((torpor_system::size::Size(free_space(scratch)?), reflinks))
    };
    match measured() {
        Err(error) => Status::Fail.check("state directory", format!("{error:#}")),
        Ok((free, reflinks)) => {
            let status = if free > config.admission.disk_reserve { Status::Ok } else { Status::Fail };
            let copies = if reflinks { "has reflinks" } else { "has no reflinks, so a fork copies its disk" };
            status.check(
                "state directory",
                format!("{} has {free} free, and {copies}", config.state_dir.display()),
            )
        }
    }
}

fn template_tools(config: &Config) -> Check {
    match (config.guest_agent().and_then(fs::metadata), crate::template::find_mke2fs()) {
        (Ok(_), Ok(_)) => Status::Ok.check("templates", "torpor-guest and mke2fs are there"),
        (Err(error), _) => Status::Warn.check(
            "templates",
            format!("{}; install torpor-guest, or set guest_agent", torpor_common::in_full(error)),
        ),
        (_, Err(error)) => Status::Warn.check("templates", error),
    }
}

fn network(settings: &net::Settings) -> Check {
    match (net::rehearse(settings), settings.resolver()) {
        (Err(error), _) => Status::Warn.check("network", format!("guests can have none: {error:#}")),
        (Ok(()), None) => Status::Warn
            .check("network", "guests have no DNS, since the host's is on loopback; set network.dns"),
        (Ok(()), Some(resolver)) => {
            Status::Ok.check("network", format!("guests can have one, with DNS from {resolver}"))
        }
    }
}

fn firewalld() -> Option<Check> {
    let state = std::process::Command::new("firewall-cmd").arg("--state").output().ok()?;
    let detail = "it drops guests' traffic, unless you have run `firewall-cmd --permanent --zone=trusted \
                  --add-interface=torpor-+` and reloaded it";
    state.status.success().then(|| Status::Warn.check("firewalld", detail))
}

/// A restarted daemon is no longer its VMMs' parent, which Yama minds.
fn adoption() -> Check {
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    let status = procfs::process::Process::myself().and_then(|myself| myself.status());
    let capable = status.is_ok_and(|status| status.capeff & CAP_SYS_PTRACE != 0);
    match fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").as_deref().map(str::trim) {
        Ok("1" | "2") if capable => {}
        Ok("0") | Err(_) => {}
        Ok(_) => {
            let detail =
                "without CAP_SYS_PTRACE, a sandbox's first pause after a daemon restart is a full snapshot";
            return Status::Warn.check("restarts", detail);
        }
    }
    Status::Ok.check("restarts", "a restarted daemon can read its VMMs' memory")
}

async fn cape(settings: &cape::Settings) -> Vec<Check> {
    if !settings.is_wanted() {
        return vec![Status::Ok.check("cape", "not set up; only the backend cape needs it")];
    }
    let checks = cape::check(settings).await.into_iter().map(|(name, outcome)| match outcome {
        Ok(detail) => Status::Ok.check(name, detail),
        Err(error) => Status::Fail.check(name, format!("{error:#}")),
    });
    checks.collect()
}

/// With what confines its VMMs; or if it does not answer, what would.
async fn daemon(config: &Config, jail: &Jail) -> Vec<Check> {
    let (client, mut measures, mut old_vmms) =
        (Client::new(config.socket.clone()), jail.measures(), Vec::new());
    let daemon = match tokio::time::timeout(config.timeouts.vmm_call, client.get::<Health>("/v1/health"))
        .await
    {
        Ok(Ok(Health { version, warning, confinement, old_vmms: old, .. })) => {
            (measures, old_vmms) = (confinement, old);
            match warning {
                Some(warning) => Status::Warn.check("daemon", format!("{version}: {warning}")),
                None => Status::Ok.check("daemon", format!("{version} is on {}", config.socket.display())),
            }
        }
        Ok(Err(error)) => Status::Warn.check("daemon", format!("{error:#}")),
        Err(_) => Status::Fail.check("daemon", format!("{} does not answer", config.socket.display())),
    };
    let measures = measures.into_iter().map(|Measure { name, in_force, detail }| {
        if in_force { Status::Ok } else { Status::Warn }.check(&name, detail)
    });
    let templates =
        tokio::time::timeout(config.timeouts.vmm_call, client.get::<Vec<Template>>("/v1/templates")).await;
    let templates = templates.ok().and_then(Result::ok).unwrap_or_default();
    let built = templates.iter().filter(|template| template.sandbox.is_none());
    let advice = built.flat_map(super::template::advice).map(|advice| Status::Warn.check("template", advice));
    let old = old_vmms.into_iter().map(|old| Status::Warn.check("old vmm", old));
    measures.chain([daemon]).chain(advice).chain(old).collect()
}
