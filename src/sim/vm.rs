//! The stand-in's VM: its devices, and saving and restoring them.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use torpor_common::files;
use torpor_vmm::{CONFIG_FILE, Dialect, MEMORY_FILE, STATE_FILE, SnapshotType, VmState};

use super::{
    disk,
    guest::{FILES, Guest},
    ram::Ram,
};

/// The parts of the real configuration that the stand-in acts on.
#[derive(Deserialize)]
pub struct Config {
    #[serde(rename = "cpus")]
    _cpus: Option<serde_json::Map<String, Value>>,
    memory: Memory,
    disks: Option<Vec<Disk>>,
    vsock: Option<Socket>,
    serial: Option<Socket>,
}

#[derive(Deserialize)]
struct Memory {
    size: u64,
    zones: Option<[Zone; 1]>,
}

#[derive(Deserialize)]
struct Zone {
    size: u64,
    file: PathBuf,
    #[serde(default)]
    shared: bool,
}

#[derive(Deserialize)]
struct Disk {
    id: Option<String>,
    path: PathBuf,
    #[serde(default)]
    readonly: bool,
    image_type: Option<String>,
}

#[derive(Deserialize)]
struct Socket {
    socket: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct State {
    holds_memory: bool,
}

impl Config {
    pub fn memory_bytes(&self) -> u64 {
        self.zone().map_or(self.memory.size, |zone| zone.size)
    }

    fn zone(&self) -> Option<&Zone> {
        self.memory.zones.as_ref().map(|[zone]| zone)
    }

    fn map_memory(&self) -> anyhow::Result<Ram> {
        Ram::map(self.memory_bytes(), self.zone().map(|zone| (zone.file.as_path(), zone.shared)))
            .context("Error from memory manager")
    }
}

pub struct Vm {
    config: Config,
    ram: Arc<Ram>,
    guest: Guest,
    /// Locked, as the real VMM locks it.
    disk: Option<disk::Disk>,
    /// How much of it the archive takes.
    disk_bytes: u64,
    read_bytes: u64,
    write_bytes: u64,
}

impl Vm {
    pub fn boot(config: &Value) -> anyhow::Result<Self> {
        let config = Config::deserialize(config)?;
        let ram = config.map_memory()?;
        let mut vm = Self::assemble(config, ram)?;
        vm.resume()?;
        Ok(vm)
    }

    /// Leaves the VM paused.
    pub fn restore(
        dir: &Path,
        config: &Value,
        dialect: Dialect,
        volume: Option<PathBuf>,
    ) -> anyhow::Result<Self> {
        let config = Config::deserialize(config)?;
        let state: State = serde_json::from_slice(&std::fs::read(dir.join(STATE_FILE))?)?;
        let memory_file = volume.unwrap_or_else(|| dir.join(MEMORY_FILE));
        let ram = if dialect == Dialect::CubeHypervisor {
            Ram::map(config.memory_bytes(), Some((&memory_file, false))).context("Memory manager error")?
        } else {
            let ram = config.map_memory()?;
            if state.holds_memory {
                ram.overlay(&memory_file).context("Error from memory manager")?;
            }
            ram
        };
        Self::assemble(config, ram)
    }

    fn assemble(config: Config, ram: Ram) -> anyhow::Result<Self> {
        let mut writable = None;
        for disk in config.disks.iter().flatten() {
            let file =
                disk::Disk::open(&disk.path, disk.image_type.as_deref() == Some("Qcow2"), !disk.readonly);
            let file = file.context("Cannot open disk path").context("Error from device manager")?;
            if !disk.readonly {
                file.file
                    .try_lock()
                    .context("Error locking disk images: Another instance likely holds a lock")?;
                writable = Some(file);
            }
        }
        if config.vsock.is_some() || writable.is_some() {
            files::remove(Path::new(FILES))?;
            std::fs::create_dir(FILES)?;
        }
        let mut read_bytes = 0;
        if let Some(disk) = &writable {
            let mut archive = tar::Archive::new(disk.stream());
            archive.set_preserve_permissions(true);
            archive.set_preserve_ownerships(nix::unistd::geteuid().is_root());
            archive.unpack(FILES)?;
            read_bytes = archive.into_inner().at;
        }
        let ram = Arc::new(ram);
        let [vsock, serial] =
            [&config.vsock, &config.serial].map(|device| device.as_ref()?.socket.as_deref());
        let guest = Guest::start(ram.clone(), vsock, serial).context("Error from device manager")?;
        Ok(Self { config, ram, guest, disk: writable, disk_bytes: read_bytes, read_bytes, write_bytes: 0 })
    }

    pub fn state(&self) -> VmState {
        if self.guest.is_frozen() { VmState::Paused } else { VmState::Running }
    }

    fn expect(&self, state: VmState, action: &str) -> anyhow::Result<()> {
        let now = self.state();
        if now == state {
            return Ok(());
        }
        Err(anyhow!("Invalid transition: InvalidStateTransition({now:?}, {now:?})")
            .context(format!("Cannot {action} VM")))
    }

    pub fn pause(&mut self) -> anyhow::Result<()> {
        self.expect(VmState::Running, "pause")?;
        self.guest.freeze();
        self.save_disk().inspect_err(|_| self.guest.thaw())
    }

    pub fn resume(&mut self) -> anyhow::Result<()> {
        self.expect(VmState::Paused, "resume")?;
        self.guest.thaw();
        Ok(())
    }

    fn save_disk(&mut self) -> anyhow::Result<()> {
        let Some(disk) = &self.disk else { return Ok(()) };
        let mut archive = tar::Builder::new(disk.stream());
        archive.follow_symlinks(false);
        for entry in walkdir::WalkDir::new(FILES).min_depth(1).sort_by_file_name() {
            let entry = entry?;
            let kind = entry.file_type();
            if kind.is_file() || kind.is_dir() || kind.is_symlink() {
                archive.append_path_with_name(entry.path(), entry.path().strip_prefix(FILES)?)?;
            }
        }
        let mut stream = archive.into_inner()?;
        stream.flush()?;
        let before = std::mem::replace(&mut self.disk_bytes, stream.at);
        self.write_bytes += stream.at;
        std::io::copy(
            &mut std::io::Read::take(std::io::repeat(0), before.saturating_sub(stream.at)),
            &mut stream,
        )?;
        Ok(stream.flush()?)
    }

    /// Writes the three files in the real order, and like the real VMM never overwrites one.
    pub fn snapshot(
        &self,
        dir: &Path,
        config: &Value,
        dialect: Dialect,
        kind: SnapshotType,
        volume: Option<PathBuf>,
    ) -> anyhow::Result<()> {
        let holds_memory = !self.config.zone().is_some_and(|zone| zone.shared);
        let create = |name| File::create_new(dir.join(name));
        write!(create(CONFIG_FILE).context("Error creating VM config snapshot file")?, "{config}")?;
        write!(
            create(STATE_FILE).context("Error creating VM state snapshot file")?,
            "{}",
            json!(State { holds_memory })
        )?;
        let path = volume.clone().unwrap_or_else(|| dir.join(MEMORY_FILE));
        match dialect {
            _ if !holds_memory => {}
            // Soft-dirty is as on a kernel that cannot track it.
            Dialect::CubeHypervisor if kind != SnapshotType::Full => {
                ensure!(path.exists(), "Base snapshot file not found at {path:?}");
                self.ram.save_changed(&File::options().write(true).open(path)?)?;
            }
            Dialect::CubeHypervisor if volume.is_some() => {
                self.ram.save(&File::options().write(true).open(path)?)?
            }
            Dialect::CubeHypervisor => self.ram.save(&create(MEMORY_FILE)?)?,
            Dialect::CloudHypervisor | Dialect::Qemu => {
                self.ram.save(
                    &create(MEMORY_FILE).context(format!("Error creating memory snapshot file {path:?}"))?,
                )?;
            }
        }
        Ok(())
    }

    pub fn counters(&self, dialect: Dialect) -> Value {
        let disks = self.config.disks.iter().flatten().enumerate().map(|(index, disk)| {
            let (read, written) = if disk.readonly { (0, 0) } else { (self.read_bytes, self.write_bytes) };
            let mut counters = json!({
                "read_bytes": read, "read_ops": read.div_ceil(4096),
                "write_bytes": written, "write_ops": written.div_ceil(4096),
            });
            if dialect == Dialect::CloudHypervisor {
                counters["read_latency_min"] = u64::MAX.into();
            }
            (disk.id.clone().unwrap_or_else(|| format!("_disk{index}")), counters)
        });
        Value::Object(disks.collect())
    }
}
