//! What the daemon and the guest agent say to each other.
//!
//! A connection carries one request, in [`Frame`]s.
//! The host sends a [`Request`], and for a write or a forward, data and an end mark.
//! The guest sends data and [`Reply`] messages, and for a forward an end mark too, since not every
//! VMM's vsock carries a half-close. The host closes, and closing early resets a forwarded connection.
//!
//! An agent lives on in every template built with it, so fields and operations are only added.

mod address;
mod codec;
pub mod gateway;
pub mod mounts;
pub mod mux;
mod process;
mod secret;
mod survey;

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::Path,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    address::*,
    codec::{Codec, Frame},
    process::*,
    secret::Secret,
    survey::{Findings, Survey, Work},
};

pub const VERSION: u32 = 1;
/// The most data that a sender puts in one frame.
pub const DATA_BYTES: usize = 64 << 10;
/// Linux takes no single argument or variable of 128 KiB or more, and the agent adds a few words.
pub const LONGEST_ARGUMENT: usize = 127 << 10;

pub type Env = BTreeMap<String, String>;
/// A file's extended attributes under `user.e2b.`, by the rest of their names.
pub type Metadata = BTreeMap<String, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    pub operation: Operation,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Hello(Hello),
    /// Runs a command for as long as this connection lasts. Only agents that lack [`Ability::Tethering`] take it.
    Exec(Exec),
    File(FileRequest),
    /// Connects to a TCP port on the guest's loopback.
    Forward {
        port: u16,
    },
    /// Sent once, as a template is built. Unlike a request's, these variables yield to a login profile.
    SetImageEnv(Env),
    Process(ProcessRequest),
    /// With the watcher's id.
    Watch(String, WatchAction),
    Load,
    /// Writes all files out to the disk. After the reply, writers wait until this connection closes or the next
    /// handshake comes.
    Flush,
    Survey(Survey),
    /// After [`Reply::Attached`], the connection carries the gateway's tunnel.
    Attach(gateway::Attach),
    /// Ends a build's step. It kills every process, and empties the page cache.
    Settle,
    /// Mounts and unmounts until the guest has just these.
    Mount(Vec<mounts::Mount>),
    /// The connection then carries the guest's calls about its mounts' files.
    AnswerCalls,
}

/// Something that an agent may be able to do. A template keeps the agent that it was built with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ability {
    Exec,
    Files,
    Forward,
    /// Runs an image as a container runtime would.
    Containers,
    /// Keeps processes, sessions and watchers that outlive their connections.
    Processes,
    /// Answers [`Operation::Flush`].
    Flush,
    /// Heeds [`FileRequest::is_limited`], and makes hard links and special files, and sets attributes.
    Rights,
    /// Heeds [`Start::is_tethered`].
    Tethering,
    /// Answers [`Operation::Survey`], and heeds [`Hello::slept`].
    Surveys,
    /// Answers [`Operation::Attach`], and heeds [`Hello::gateway`].
    Gateway,
    /// Answers [`Operation::Settle`] and [`FileAction::Unpack`].
    Builds,
    /// Heeds [`Exec::program`], runs a command that is longer than [`LONGEST_ARGUMENT`], and answers [`FileAction::Pack`].
    Programs,
    /// Answers [`Operation::Mount`] and [`Operation::AnswerCalls`].
    Mounts,
    /// One that a later torpor has added.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Abilities(BTreeSet<Ability>);

impl Ability {
    pub fn description(self) -> &'static str {
        match self {
            Self::Exec => "running commands",
            Self::Files => "file operations",
            Self::Forward => "port forwarding",
            Self::Containers => {
                "the behaviour of a container (the profile's PATH, ending all of a command, writing through links, \
                 kernel modules, and why a command died)"
            }
            Self::Processes => "sessions, detached processes, terminals and the rest of the E2B SDKs' calls",
            Self::Flush => "a journal on its disk, and giving the space of deleted files back to the host",
            Self::Rights => {
                "file calls with a user's own rights, copies that keep times and hard links, and keeping more than \
                 1 MiB of a process's output"
            }
            Self::Tethering => "a plain exec that lives through a pause",
            Self::Surveys => {
                "staying awake for a job that is counting down, and sleeping while a command only waits"
            }
            Self::Gateway => "the gateway (models, secrets and outbound rules)",
            Self::Builds => "use as the base of a Dockerfile",
            Self::Programs => "argument lists, commands of over 127 KiB, and copying a directory in one call",
            Self::Mounts => "volumes and host directories",
            Self::Unknown => "something that this torpor does not know",
        }
    }
}

/// What an agent that lists none can do.
impl Default for Abilities {
    fn default() -> Self {
        Self([Ability::Exec, Ability::Files, Ability::Forward].into())
    }
}

impl Abilities {
    /// Of the agent in this release.
    pub fn current() -> Self {
        use Ability::*;
        Self(
            [
                Exec, Files, Forward, Containers, Processes, Flush, Rights, Tethering, Surveys, Gateway,
                Builds, Programs, Mounts,
            ]
            .into(),
        )
    }

    pub fn has(&self, ability: Ability) -> bool {
        self.0.contains(&ability)
    }

    /// What a rebuild would bring.
    pub fn lacking(&self) -> Vec<String> {
        Self::current().0.difference(&self.0).map(|ability| ability.description().into()).collect()
    }
}

/// How a guest keeps its RAM small, where its kernel allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Savings {
    /// It maps the shared root, and keeps no copy of what it reads there.
    pub root_by_dax: bool,
    pub zeroes_freed_memory: bool,
}

/// Sent after every restore, before any command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// Mixed into the kernel's generator, whose state clones would otherwise share.
    pub entropy: [u8; 32],
    pub unix_time: Duration,
    /// Kept in RAM only, and given back at the next handshake.
    pub nonce: String,
    /// The VM has a network device, which the agent waits for and sets up if it has not yet.
    #[serde(default)]
    pub network: bool,
    /// The sandbox's id. A guest that is told another than before is a copy.
    #[serde(default)]
    pub sandbox: Option<String>,
    /// Set at the first handshake after a fork, a rollback or a restart of the daemon. No client is then waiting
    /// for any tethered process, so the agent kills them.
    #[serde(default)]
    pub ends_tethers: bool,
    /// Set with that after a fork or a rollback. A guest that is waiting for a model then sends its call again, so its
    /// tethered processes are detached and not killed.
    #[serde(default)]
    pub spares_callers: bool,
    /// For how long the guest has just been asleep with nothing to do. Commands' timeouts count that time.
    #[serde(default)]
    pub slept: Duration,
    /// Set if the guest's connections are to go through the gateway. That cannot be undone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<gateway::Setup>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exec {
    pub command: String,
    /// If this is not empty, it is run in place of `command`, with no shell.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub program: Vec<String>,
    /// Whether that program gets no variables but `env` and `HOME`, as under a container runtime.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_bare: bool,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: Env,
    pub timeout: Option<Duration>,
    /// Whether input follows. If not, the command reads `/dev/null`.
    pub stdin: bool,
}

/// A path. The first release's agent knows only those that are text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

impl<T: Into<Vec<u8>>> From<T> for Name {
    fn from(bytes: T) -> Self {
        String::from_utf8(bytes.into()).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
    }
}

impl Name {
    pub fn path(&self) -> &Path {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Bytes(bytes) => OsStr::from_bytes(bytes).as_ref(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileRequest {
    pub action: FileAction,
    /// If relative, from `cwd` or else the user's home.
    pub path: Name,
    /// Owns whatever is created.
    pub user: Option<String>,
    pub cwd: Option<String>,
    /// Whether it may do only what `user` may. If not, it has the agent's rights.
    #[serde(default)]
    pub is_limited: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileAction {
    Read,
    Write {
        mode: Option<u32>,
    },
    Stat,
    List,
    MakeDir,
    /// The same, with the permission bits for the last directory if it is new.
    MakeDirWith {
        mode: u32,
    },
    Symlink {
        target: Name,
    },
    /// Makes the path another name for a file.
    Link {
        original: Name,
    },
    /// Makes a FIFO or a device, as `mknod` does.
    MakeNode {
        mode: u32,
        device: u64,
    },
    /// Changes those that are given, without following a symlink.
    SetAttributes {
        mode: Option<u32>,
        /// Seconds since 1970, and nanoseconds.
        modified: Option<(i64, u32)>,
        /// The value of `security.capability`.
        capabilities: Option<Vec<u8>>,
    },
    Rename {
        to: Name,
    },
    Remove,
    /// Replaces a file's metadata.
    Annotate(Metadata),
    /// Answered as a read is, with a tar archive of the files, directories and symlinks in a directory.
    Pack,
    /// Unpacks the tar archive that follows into a directory, which is made if need be.
    Unpack {
        /// `USER[:GROUP]`, in place of the archive's owners. Empty text is the agent's own user.
        owner: Option<String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Welcome {
        version: u32,
        nonce: Option<String>,
        #[serde(default)]
        abilities: Abilities,
        /// Unset by an agent that makes none of these savings, or is in no VM.
        #[serde(default)]
        savings: Option<Savings>,
    },
    Started {
        pid: u32,
    },
    Connected,
    /// Sent while input is open, since only a write notices a host that left behind unread input.
    Alive,
    Exited(Exit),
    Entry(FileEntry),
    Process(ProcessInfo),
    Processes(Vec<ProcessInfo>),
    Sessions(Vec<SessionInfo>),
    /// This many bytes of output are no longer kept.
    Dropped(u64),
    Changes(Vec<Change>),
    Load(Load),
    Findings(Findings),
    Attached {
        /// Whether the agent did not know the session.
        is_new: bool,
    },
    Done,
    Refused {
        reason: Refusal,
        message: String,
        #[serde(default)]
        errno: Option<i32>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Exit {
    /// 124 after a timeout, and 128 plus the number after a signal.
    pub exit_code: i32,
    pub timed_out: bool,
    /// Present if the guest's kernel killed any of its processes for memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub out_of_memory: bool,
    /// Present if it failed, and the sandbox's disk was full while it ran.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disk_full: bool,
    /// Present if its session had no shell, so that it ran in a new one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub session_opened: bool,
    /// Present if its session's shell ended, as at `exit`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub session_ended: bool,
}

impl Exit {
    pub const TIMED_OUT: Self = Self { timed_out: true, ..Self::with(124) };

    pub const fn with(exit_code: i32) -> Self {
        Self {
            exit_code,
            timed_out: false,
            out_of_memory: false,
            disk_full: false,
            session_opened: false,
            session_ended: false,
        }
    }

    /// What the command ran out of, and the setting that gives it more.
    pub fn explanation(self) -> Option<String> {
        let causes = [
            (self.timed_out, "the command timed out, and was killed; raise --timeout (timeout_s)"),
            (
                self.out_of_memory,
                "the sandbox ran out of memory, and its kernel killed a process of this command; create or \
                 reboot it with a larger --memory",
            ),
            (self.disk_full, DISK_FULL),
            (self.session_ended, "the session's shell has ended, so its next command starts a new one"),
        ];
        let found = Vec::from_iter(causes.into_iter().filter_map(|(holds, words)| holds.then_some(words)));
        (!found.is_empty()).then(|| found.join(". Also, "))
    }
}

pub const DISK_FULL: &str =
    "the sandbox's disk filled up; remove files in it, or reboot it with a larger --disk";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    NotFound,
    Exists,
    Unsupported,
    NoSpace,
    /// Or no such session or watcher.
    NoProcess,
    /// It has as many of something as it may.
    Limit,
    /// A forwarded connection could not be made, or broke.
    Unreachable,
    #[serde(other)]
    Invalid,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FileEntry {
    pub name: String,
    pub path: String,
    pub kind: FileKind,
    pub size_bytes: u64,
    /// Permission bits.
    pub mode: u32,
    pub owner: String,
    pub group: String,
    /// Seconds since 1970.
    pub modified: i64,
    #[serde(default)]
    #[schema(required)]
    pub modified_nanos: u32,
    /// The device and the inode of a file that has several names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_inode: Option<[u64; 2]>,
    #[serde(default)]
    #[schema(required)]
    pub is_fifo: bool,
    pub symlink_target: Option<String>,
    /// Present if the name is not UTF-8, so that `name` and `path` have U+FFFD in place of some bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name_bytes: Option<Vec<u8>>,
    /// Present if the symlink's target is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub symlink_target_bytes: Option<Vec<u8>>,
    /// Present for a symlink that leads somewhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved: Option<Resolved>,
    /// Its extended attributes under `user.e2b.`, if it has any.
    #[serde(default, skip_serializing_if = "Metadata::is_empty")]
    #[schema(value_type = BTreeMap<String, String>)]
    pub metadata: Metadata,
}

/// Where a symlink leads.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Resolved {
    pub path: String,
    pub kind: FileKind,
    pub mode: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}
