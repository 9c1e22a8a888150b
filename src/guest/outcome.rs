//! What the daemon gets back from a guest agent.

use std::{io, time::Duration};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use torpor_protocol::{Abilities, Exit, FileEntry, Refusal, Savings, VERSION};
use torpor_system::allowance::Allowance;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the guest agent did not answer within {}", humantime::format_duration(*.0))]
    Silent(Duration),
    #[error("lost the connection to the guest agent")]
    Lost(#[from] io::Error),
    #[error("the guest agent broke the protocol")]
    Confused,
    #[error("the guest agent speaks protocol {0}, and this torpor {VERSION}; upgrade torpor")]
    Newer(u32),
    #[error("the directory is too large to list: its entries take more than 32 MiB")]
    TooMany,
    #[error("temporarily unavailable: the daemon is holding as much of other replies as it may")]
    Crowded,
    #[error("the upload was cut short")]
    Upload(#[source] io::Error),
    #[error("{message}")]
    Refused { reason: Refusal, message: String, errno: Option<i32> },
}

#[derive(Default)]
pub struct Greeting {
    /// What the guest held, which is the new one if an earlier try got through.
    pub nonce: Option<String>,
    pub abilities: Abilities,
    pub savings: Option<Savings>,
}

#[derive(Debug)]
pub enum Output {
    Started {
        pid: u32,
    },
    Stdout(Bytes),
    Stderr(Bytes),
    /// This many bytes were gone before they were read.
    Dropped(u64),
    Exited(Exit),
}

impl Output {
    /// Stands for dropped bytes, in a stream that has no other way to tell of them.
    pub fn gap(count: u64) -> String {
        format!("\ntorpor: {count} bytes of output were dropped here\n")
    }

    /// The offset after this, if it came at `offset`.
    pub fn after(&self, offset: u64) -> u64 {
        offset.saturating_add(match self {
            Self::Stdout(bytes) | Self::Stderr(bytes) => bytes.len() as u64,
            Self::Dropped(count) => *count,
            Self::Started { .. } | Self::Exited(_) => 0,
        })
    }
}

/// The entries that a file action reports.
#[derive(Debug, Default)]
pub struct Listing {
    pub entries: Vec<FileEntry>,
    /// To be kept for as long as they are.
    pub allowance: Allowance,
}

/// What comes back through a forwarded connection.
#[derive(Debug)]
pub enum Flow {
    Data(Bytes),
    /// The guest's end will send no more.
    End,
    /// Both ends have finished.
    Closed,
}

/// Bytes on their way into the guest.
pub type Upload = BoxStream<'static, io::Result<Bytes>>;
