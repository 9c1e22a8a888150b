//! Pausing, saving and restoring a VM that this process did not start.

use std::{
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use procfs::process::{MMPermissions, MMapPath, Process};
use torpor_system::{blocking, durable};
use torpor_vmm::{
    CONFIG_FILE, Client, Deadlines, Dialect, Info, MEMORY_FILE, Overrides, STATE_FILE, SnapshotType, VmState,
    check_json,
};

use super::{
    Found, Kind,
    discovery::{Owner, SHIM_SOCKET},
    line::{Api, Line, pin},
};

/// In the order that they are put in place. A directory with the last is a whole snapshot.
const FILES: [&str; 3] = [MEMORY_FILE, STATE_FILE, CONFIG_FILE];

pub struct Foreign {
    line: Line,
    /// Unknown if the socket's listener is in another pid namespace.
    process: Option<Found>,
    dialect: Dialect,
    pub owner: Option<Owner>,
}

/// How to take a snapshot.
pub struct Saving {
    pub kind: SnapshotType,
    /// The snapshot that a soft-dirty one builds on.
    pub base: Option<PathBuf>,
    /// Whether to leave the VMM empty afterwards.
    pub delete: bool,
}

impl Foreign {
    /// `target` is a socket's path, a pid, or a sandbox's id or a unique prefix of one.
    pub async fn find(target: &str, deadlines: Deadlines) -> anyhow::Result<Self> {
        let is_socket = std::fs::metadata(target).is_ok_and(|found| found.file_type().is_socket());
        let (line, process, owner) = if is_socket || target.contains('/') {
            let is_qemu =
                |peer: Option<i32>| peer.and_then(Found::of).is_some_and(|found| found.kind == Kind::Qemu);
            let line = async { Line::through(pin(Path::new(target))?, deadlines, is_qemu).await }.await;
            let line = line.with_context(|| format!("cannot connect to {target}"))?;
            let process = line.peer.and_then(Found::of);
            let by_name = fs::canonicalize(target).is_ok_and(|path| path.ends_with(SHIM_SOCKET));
            let owner = process.as_ref().and_then(|found| found.owner).or(by_name.then_some(Owner::Cube));
            (line, process, owner)
        } else {
            let found = select(target.trim(), Found::all()?)?;
            let line =
                found.reach(deadlines).await.with_context(|| format!("cannot use VMM {}", found.pid))?;
            let owner = found.owner;
            (line, Some(found), owner)
        };
        let (dialect, _) = line.identify().await?;
        Ok(Self { line, process, dialect, owner })
    }

    pub async fn pause(&self) -> anyhow::Result<()> {
        self.booted().await?;
        Ok(self.line.pause().await?)
    }

    pub async fn resume(&self) -> anyhow::Result<()> {
        self.booted().await?;
        Ok(self.line.resume().await?)
    }

    /// Saves memory and device state, durably, in a directory that is new or empty.
    ///
    /// The VM is left running or paused as it was. After a failure no snapshot is left.
    pub async fn snapshot(&self, dir: &Path, saving: Saving) -> anyhow::Result<()> {
        let api = self.http()?;
        self.permit(&saving)?;
        self.booted().await?;
        let info = api.info().await?.context("the VMM holds no VM")?;
        ensure!(
            !info.logs_dirty_pages(),
            "refused: this VM has memory.dirty_log on, as Cube's template builds do. Any snapshot uses that \
             log up, so this one or its owner's next would silently lack pages"
        );
        let base = self.base(&saving, &info)?;

        let is_new = !dir.exists();
        fs::create_dir_all(dir)?;
        ensure!(fs::read_dir(dir)?.next().is_none(), "{} is not empty; name a new directory", dir.display());
        let saved = self.save(dir, saving, base, info.state).await;
        if saved.is_err() && is_new {
            let _ = fs::remove_dir(dir);
        }
        saved
    }

    /// Loads a snapshot into an empty VMM, and leaves the VM running in either dialect.
    pub async fn restore(&self, dir: &Path, mut overrides: Overrides) -> anyhow::Result<()> {
        let api = self.http()?;
        match self.owner {
            Some(Owner::Cube) => bail!(
                "refused: Cube owns this VMM. Its shim would not know of the VM, and its own resume would \
                 then fail; resume the sandbox through CubeAPI"
            ),
            Some(Owner::Torpor) => bail!("refused: a torpor daemon owns this VMM; use `torpor rollback`"),
            None => {}
        }
        ensure!(
            self.dialect == Dialect::CubeHypervisor || overrides == Overrides::default(),
            "only cube-hypervisor takes overrides; for Cloud Hypervisor, edit the snapshot's {CONFIG_FILE}"
        );
        ensure!(api.state().await?.is_none(), "the VMM holds a VM already; restore into an empty one");
        let dir = self.shared(dir)?;
        let config = serde_json::from_slice(&fs::read(dir.join(CONFIG_FILE))?);
        overrides
            .check(&config.with_context(|| format!("{CONFIG_FILE} in {} is damaged", dir.display()))?)?;
        for path in overrides.disks.iter_mut().map(|(_, path)| path).chain(&mut overrides.memory) {
            *path = self.shared(path)?;
        }
        overrides.vsock = overrides.vsock.map(std::path::absolute).transpose()?;
        api.restore_with(&dir, &overrides).await?;
        Ok(api.resume().await?)
    }

    async fn booted(&self) -> anyhow::Result<()> {
        let state = self.line.state().await?.context("the VMM holds no VM")?;
        ensure!(matches!(state, VmState::Running | VmState::Paused), "the VM has not been booted");
        Ok(())
    }

    fn http(&self) -> anyhow::Result<&Client> {
        match &self.line.api {
            Api::Http(api) => Ok(api),
            Api::Qmp(_) => bail!(
                "this is QEMU, whose snapshots need the command line that it was started with; for a sandbox, use \
                 `torpor snapshot` and `torpor rollback`"
            ),
        }
    }

    fn permit(&self, saving: &Saving) -> anyhow::Result<()> {
        match (self.owner, saving.kind, saving.delete) {
            (Some(Owner::Cube), _, true) => bail!(
                "refused: Cube owns this VM. Its shim would see the VM go and mark the sandbox as exited; \
                 pause the sandbox through CubeAPI"
            ),
            (Some(Owner::Cube), SnapshotType::SoftDirty, _) => bail!(
                "refused: Cube owns this VM. A soft-dirty snapshot resets the page tracking that Cubelet's \
                 next snapshot relies on, which would then silently lack pages; take a full one"
            ),
            (Some(Owner::Torpor), _, true) => {
                bail!("refused: a torpor daemon owns this VM; use `torpor pause`")
            }
            // Upstream would ignore the type, and take a full one.
            (_, SnapshotType::Incremental | SnapshotType::SoftDirty, _)
                if self.dialect != Dialect::CubeHypervisor =>
            {
                bail!("only cube-hypervisor takes incremental and soft-dirty snapshots")
            }
            _ => Ok(()),
        }
    }

    /// The memory that Cube is to write changed pages over. It reports success with a wrong one.
    fn base(&self, saving: &Saving, info: &Info) -> anyhow::Result<Option<std::fs::File>> {
        match (saving.kind, &saving.base) {
            (SnapshotType::Full, None) => Ok(None),
            (SnapshotType::Incremental, None) => self.mapped_base(info).map(Some).context(
                "cannot find the memory file that the VM was restored from; take a full snapshot instead",
            ),
            (SnapshotType::SoftDirty, Some(dir)) => {
                let base = fs::File::open(dir.join(MEMORY_FILE))?;
                let is_as_large = base.metadata()?.len() == info.memory_actual_size;
                ensure!(is_as_large, "{} is not the size of this VM's memory", base.path().display());
                Ok(Some(base.into_file()))
            }
            (SnapshotType::SoftDirty, None) => {
                bail!("a soft-dirty snapshot needs --base, the VM's latest snapshot")
            }
            (_, Some(_)) => bail!("--base is only for a soft-dirty snapshot"),
        }
    }

    /// The one file that is mapped privately and is as large as guest RAM.
    fn mapped_base(&self, info: &Info) -> anyhow::Result<std::fs::File> {
        let process = self.process.as_ref().context("the VMM's process is not visible from here")?;
        let inode =
            |path: &Path| process.pin(path).and_then(|file| file.metadata()).ok().map(|file| file.ino());
        let devices: Vec<_> = info.pmem_files().filter_map(inode).collect();
        let maps = Process::new(process.pid)?.maps()?.into_iter().filter(|map| {
            map.perms.contains(MMPermissions::PRIVATE | MMPermissions::WRITE)
                && map.offset == 0
                && !devices.contains(&map.inode)
        });
        let mut files = maps.filter_map(|map| {
            let MMapPath::Path(path) = &map.pathname else { return None };
            let pinned = process.pin(path).ok()?;
            let found = pinned.metadata().ok()?;
            (found.ino() == map.inode && found.len() == info.memory_actual_size).then_some(pinned)
        });
        match (files.next(), files.next()) {
            (Some(pinned), None) => Ok(std::fs::File::open(format!("/proc/self/fd/{}", pinned.as_raw_fd()))?),
            (None, _) => bail!("the VM was booted, or that file has been deleted"),
            _ => bail!("several mapped files could be it"),
        }
    }

    async fn save(
        &self,
        dir: &Path,
        saving: Saving,
        base: Option<std::fs::File>,
        state: VmState,
    ) -> anyhow::Result<()> {
        // A snapshot that fails at its memory leaves two files that pass for a whole one.
        let staging = tempfile::Builder::new().prefix(".partial").tempdir_in(dir)?;
        let partial = self.shared(staging.path())?;
        if let Some(mut base) = base {
            // The kernel makes this a reflink where it can.
            let mut copy = fs::File::create_new(partial.join(MEMORY_FILE))?.into_file();
            copy.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
            blocking(move || io::copy(&mut base, &mut copy)).await.context("cannot copy the base")?;
        }
        self.hand_over(&partial);

        let api = self.http()?;
        let thaw = async || if state == VmState::Running { api.resume().await } else { Ok(()) };
        api.pause().await?;
        let written = api.snapshot_as(&partial, saving.kind).await;
        // A VM that is to be deleted must not touch its disks again.
        let thawed = if saving.delete { Ok(()) } else { thaw().await };
        let kept = async {
            written?;
            let dir = dir.to_owned();
            blocking(move || commit(staging, &dir)).await
        };
        match kept.await {
            Ok(()) if saving.delete => {
                api.delete().await.context("the snapshot is whole, but the VM remains")
            }
            Ok(()) => thawed.context("the snapshot is whole, but the VM is still paused"),
            Err(error) if thaw().await.is_err() => Err(error.context("the VM may still be paused")),
            Err(error) => Err(error),
        }
    }

    /// Lets a VMM that runs as another user write there. If it cannot, it will say so.
    fn hand_over(&self, dir: &Path) {
        let user = self.process.as_ref().and_then(|found| Process::new(found.pid).ok()?.status().ok());
        for path in [&dir.join(MEMORY_FILE), dir] {
            let _ = std::os::unix::fs::lchown(path, user.as_ref().map(|status| status.fuid), None);
        }
    }

    /// A path that means the same to the VMM as it does here.
    fn shared(&self, path: &Path) -> anyhow::Result<PathBuf> {
        let path = fs::canonicalize(path)?;
        ensure!(path.to_str().is_some(), "the VMM takes only UTF-8 paths, and {path:?} is not one");
        ensure!(
            !self.process.as_ref().is_some_and(|process| process.is_blind_to(&path)),
            "the VMM is in another mount namespace, and cannot see {}; use a directory that both have",
            path.display()
        );
        Ok(path)
    }
}

fn commit(staging: tempfile::TempDir, dir: &Path) -> anyhow::Result<()> {
    for name in [CONFIG_FILE, STATE_FILE] {
        check_json(&fs::read(staging.path().join(name))?)
            .with_context(|| format!("the VMM left {name} incomplete; is the disk full?"))?;
    }
    // Memory that is a shared file's is not in the snapshot.
    for name in FILES.into_iter().filter(|name| staging.path().join(name).exists()) {
        fs::File::open(staging.path().join(name))?.sync_all()?;
        fs::rename(staging.path().join(name), dir.join(name))?;
    }
    staging.close()?;
    fs::File::open(dir)?.sync_all()?;
    Ok(durable::sync_parent(&fs::canonicalize(dir)?)?)
}

fn select(target: &str, mut all: Vec<Found>) -> anyhow::Result<Found> {
    let pid = target.parse::<i32>().ok();
    let is_named = |found: &Found| pid == Some(found.pid) || found.sandbox_id.as_deref() == Some(target);
    // A mistyped pid must not pass for the start of some sandbox's id.
    if all.iter().any(is_named) || pid.is_some() || target.is_empty() {
        all.retain(is_named);
    } else {
        all.retain(|found| found.sandbox_id.as_ref().is_some_and(|id| id.starts_with(target)));
    }
    match all.len() {
        0 => bail!("no VMM has the socket, pid or sandbox id {target:?}; see `torpor vmm ls`"),
        1 => Ok(all.remove(0)),
        count => bail!("{target:?} is ambiguous: it names {count} VMMs; use a pid"),
    }
}
