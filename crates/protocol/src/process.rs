//! What belongs to the guest and not to a connection: processes, sessions and watchers.
//!
//! A pause may cut any exchange, so the host names what it makes, and each request may be repeated.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Env, Exec, Exit, FileEntry, FileRequest};

/// The longest that a guest holds back its reply to a [`WatchAction::Take`].
pub const WATCH_WAIT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessRequest {
    Start(Box<Start>),
    List,
    /// The process is named by its id, or by its pid.
    Act(String, ProcessAction),
    Sessions,
    EndSession(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Start {
    pub id: String,
    pub exec: Exec,
    pub terminal: Option<TerminalSize>,
    pub session: Option<InSession>,
    /// A reader is on its way. Nothing is dropped before it comes, and the process is forgotten once it
    /// has read the exit.
    pub is_awaited: bool,
    /// It belongs to one client, as a plain exec does. It waits for that client to read its output, so none is
    /// dropped, and it is forgotten once that client has read the exit.
    #[serde(default)]
    pub is_tethered: bool,
    /// Kept for whoever lists it.
    pub label: Option<String>,
}

/// What the caller itself asked for. The [`Exec`]'s own fields are for a shell that must be opened.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InSession {
    pub name: String,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: Env,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct TerminalSize {
    pub rows: u16,
    pub cols: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessAction {
    Describe,
    /// The guest describes it, and sends its output. The host answers each `Alive`, and the exit, with an
    /// end mark once it has passed on all that came before.
    Read {
        offset: u64,
        follow: bool,
        /// Whether the reader is the client that a tethered process belongs to.
        #[serde(default)]
        is_owner: bool,
    },
    /// `Alive` in reply means that there was no room, and nothing was taken.
    Input {
        /// Tells a repeat from the same bytes sent again.
        token: String,
        base64: String,
        close: bool,
    },
    Signal(i32),
    Resize(TerminalSize),
    /// Kills it, and forgets it.
    Remove,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Process)]
pub struct ProcessInfo {
    pub id: String,
    /// In the guest. A session's command has its shell's.
    pub pid: u32,
    /// Its first 1,000 bytes.
    pub command: String,
    pub session: Option<String>,
    pub terminal: bool,
    /// For a process that the E2B adapter started: the SDK's own description of it, as JSON.
    pub label: Option<String>,
    /// The offset of the oldest byte that is kept.
    pub output_start: u64,
    /// How many bytes it has written, to both streams.
    pub output_end: u64,
    /// Null while it runs.
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Session)]
pub struct SessionInfo {
    pub name: String,
    pub pid: u32,
    pub user: String,
    /// Whether it is running a command.
    pub is_busy: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WatchAction {
    Create {
        dir: FileRequest,
        recursive: bool,
    },
    /// Forgets the changes before this number, and waits a while for a later one. With no number it takes
    /// all that there are, at once.
    Take(Option<u64>),
    Remove,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub kind: ChangeKind,
    /// From the watched directory.
    pub name: String,
    /// Unset if it is gone by now.
    pub entry: Option<FileEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}

/// As the guest's own kernel counts it. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Load {
    /// Since it was last asked.
    pub cpu_percent: f64,
    pub memory_used: u64,
    pub memory_cached: u64,
    pub memory_total: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}
