//! How a guest uses the files of a volume, or of a directory on the host.
//!
//! The guest agent serves each mount with FUSE, and turns the kernel's requests into [`Call`]s. They go to the host one
//! at a time, over one connection, the *line*. A call and its [`Answer`] are each a message and then one frame of data.
//!
//! The host remembers nothing between calls, since each names its file by a path. So all that is known of open files is in
//! the guest's RAM, and it lives through a pause, a fork and a new daemon.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Name;

/// The most data that a call or an answer carries.
pub const LARGEST_PIECE: u32 = 256 << 10;

/// A volume or a host directory, and where a guest has it. One of `volume` and `host_path` is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// A volume's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<String>,
    /// A directory under one of the daemon's `volumes.host_prefixes`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_path: Option<String>,
    /// An absolute path in the guest.
    pub path: String,
    #[serde(default)]
    pub read_only: bool,
}

impl Mount {
    pub fn source(&self) -> &str {
        self.volume.as_deref().or(self.host_path.as_deref()).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// The mount's path in the guest.
    pub mount: String,
    pub file: Place,
    pub action: Action,
    /// Set if a line broke after it was sent, so that it may have been carried out already.
    pub is_repeat: bool,
}

/// A file, by its path from the top of its mount.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub path: Name,
    /// Its [`Attributes::id`], if that is known. The call fails with `ESTALE` unless that file still has the path.
    pub id: Option<u64>,
}

/// An action that has a `name` is on that entry of a directory. None follows a symlink.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Stat,
    Lookup {
        name: Name,
    },
    /// `mode` has the file's type too. The data of a symlink is its target.
    Make {
        name: Name,
        mode: u32,
        uid: u32,
        gid: u32,
    },
    Remove {
        name: Name,
        is_dir: bool,
    },
    Rename {
        name: Name,
        to: Place,
        new_name: Name,
        replaces: bool,
    },
    Link {
        to: Place,
        new_name: Name,
    },
    Change(Changes),
    ReadLink,
    Read {
        offset: u64,
        size: u32,
    },
    /// If it `appends`, `offset` is only where the guest takes the end of the file to be.
    Write {
        offset: u64,
        appends: bool,
    },
    /// Gives some entries of a directory, from the start or after an [`Entry::next`].
    List {
        from: u64,
    },
    Sync,
    /// Makes all of the mount's files durable.
    SyncAll,
    Space,
    /// Gives an open file a hidden name of this sandbox's, which is the answer's data, before it loses its own.
    Hold,
    /// Removes that name.
    Release,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<Time>,
    pub modified: Option<Time>,
}

/// Seconds since 1970, and nanoseconds. The second may be `UTIME_NOW` in a change.
pub type Time = (i64, u32);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Attributes(Attributes),
    Entries(Vec<Entry>),
    /// In bytes.
    Space {
        total: u64,
        free: u64,
    },
    Done,
    Failed {
        errno: i32,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Attributes {
    /// Tells it from all other files, and from those that had its inode before. It is never 0 or 1.
    pub id: u64,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub blocks: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: Name,
    pub id: u64,
    pub mode: u32,
    pub next: u64,
}

impl Action {
    pub fn writes(&self) -> bool {
        use Action::*;
        match self {
            Stat | Lookup { .. } | ReadLink | Read { .. } | List { .. } | Sync | Space => false,
            Make { .. } | Remove { .. } | Rename { .. } | Link { .. } | Change(_) | Write { .. } => true,
            SyncAll | Hold | Release => true,
        }
    }
}
