//! Files as envd describes them.

use jiff::Timestamp;
use serde_json::{Value, json};
use torpor_protocol::{FileEntry, FileKind};

/// A symlink that leads somewhere has its target's type and mode.
pub fn describe(entry: &FileEntry) -> Value {
    let names = |kind| match kind {
        FileKind::File | FileKind::Other => ("FILE_TYPE_FILE", '-'),
        FileKind::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        FileKind::Symlink => ("FILE_TYPE_SYMLINK", 'L'),
    };
    let resolved = entry.resolved.as_ref();
    let (kind, letter) = (names(resolved.map_or(entry.kind, |target| target.kind)).0, names(entry.kind).1);
    let bits =
        "rwxrwxrwx".char_indices().map(|(at, bit)| if entry.mode & (0o400 >> at) == 0 { '-' } else { bit });
    // One time that protobuf cannot hold would make e2b refuse the whole listing.
    let modified = Timestamp::from_second(entry.modified.max(0)).ok();
    json!({
        "name": entry.name,
        "path": entry.path,
        "type": kind,
        "size": entry.size_bytes.to_string(),
        "mode": resolved.map_or(entry.mode, |target| target.mode),
        "permissions": std::iter::once(letter).chain(bits).collect::<String>(),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": modified.map(|time| time.to_string()),
        "isSymlink": entry.kind == FileKind::Symlink,
        "symlinkTarget": resolved.map(|target| &target.path).or(entry.symlink_target.as_ref()),
        "metadata": entry.metadata,
    })
}
