//! Errors, ids, sizes, and what a guest reports.

use crate::{
    guest::protocol::{Exit, FileEntry, FileKind, ProcessInfo, Resolved, SessionInfo, TerminalSize},
    host::{
        error::{Code, Coded},
        id::Id,
        size::Size,
    },
};

describe! {
    struct Exit for Exit {
        /// 124 after a timeout, and 128 plus the number after a signal.
        exit_code: i32,
        timed_out: bool,
        /// Present if the guest's kernel killed any of its processes for memory.
        #[serde(default)]
        out_of_memory: bool,
        /// Present if it failed, and the sandbox's disk was full while it ran.
        #[serde(default)]
        disk_full: bool,
        /// Present if its session had no shell, so that it ran in a new one.
        #[serde(default)]
        session_opened: bool,
        /// Present if its session's shell ended, as at `exit`.
        #[serde(default)]
        session_ended: bool,
    }
}

describe! {
    struct FileEntry for FileEntry {
        name: String,
        path: String,
        kind: FileKind,
        size_bytes: u64,
        /// Permission bits.
        mode: u32,
        owner: String,
        group: String,
        /// Seconds since 1970.
        modified: i64,
        modified_nanos: u32,
        /// The device and the inode of a file that has several names.
        shared_inode: Option<[u64; 2]>,
        is_fifo: bool,
        symlink_target: Option<String>,
        /// Present if the name is not UTF-8, so that `name` and `path` have U+FFFD in place of some bytes.
        name_bytes: Option<Vec<u8>>,
        /// Likewise.
        symlink_target_bytes: Option<Vec<u8>>,
        /// Present for a symlink that leads somewhere.
        resolved: Option<Resolved>,
        /// Its extended attributes under `user.e2b.`, if it has any.
        #[serde(default)]
        metadata: std::collections::BTreeMap<String, String>,
    }
}

describe! {
    struct Resolved for Resolved {
        path: String,
        kind: FileKind,
        mode: u32,
    }
}

describe! {
    struct Process for ProcessInfo {
        id: String,
        /// In the guest. A session's command has its shell's.
        pid: u32,
        /// Its first 1,000 bytes.
        command: String,
        session: Option<String>,
        terminal: bool,
        /// What an SDK started it with.
        label: Option<String>,
        /// The offset of the oldest byte that is kept.
        output_start: u64,
        /// How many bytes it has written, to both streams.
        output_end: u64,
        /// Null while it runs.
        exit: Option<Exit>,
    }
}

describe! {
    struct Session for SessionInfo {
        name: String,
        pid: u32,
        user: String,
        /// Whether it is running a command.
        is_busy: bool,
    }
}

describe! {
    struct TerminalSize for TerminalSize {
        rows: u16,
        cols: u16,
    }
}

describe! {
    #[serde(rename_all = "snake_case")]
    enum FileKind for FileKind {
        File,
        Directory,
        Symlink,
        Other,
    }
}

describe! {
    /// Why a request was not carried out.
    #[serde(rename_all = "snake_case")]
    enum Code for Code {
        BadRequest,
        Forbidden,
        SandboxNotFound,
        TemplateNotFound,
        FileNotFound,
    ProcessNotFound,
        RouteNotFound,
        MethodNotAllowed,
        Conflict,
        Interrupted,
        SandboxFailed,
        SnapshotDamaged,
        SnapshotIncompatible,
        TooLarge,
        NotSupported,
        Busy,
        NoMemory,
        NoDiskSpace,
        VmmUnavailable,
        VmmFailed,
        GuestFailed,
        NetworkUnavailable,
        CapeUnavailable,
        CapeFailed,
        /// Also stands for any code that a newer daemon has added.
        Internal,
    }
}

describe! {
    /// An error as clients get it.
    struct Error for Coded {
        code: Code,
        /// The cause and, where one exists, the remedy.
        message: String,
        /// Linux's number for why a call failed in the guest, such as 13 for EACCES. Only then is it there.
        errno: Option<i32>,
    }
}

describe!(@twin Id Id,
    /// Sixteen hexadecimal digits.
    struct Twin(String);
);

describe!(@twin Size Size,
    /// A number of bytes. As input it may also be text such as `512M` or `2GiB`; every unit is binary.
    struct Twin(u64);
);
