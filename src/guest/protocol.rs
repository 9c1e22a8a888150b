//! What the daemon and the guest agent say to each other.
//!
//! A connection carries one request. A frame is a four-byte big-endian length, a kind byte and a
//! payload. The host sends a [`Request`], and for an exec, a write or a forward, data and an end mark.
//! The guest sends data and [`Reply`] messages, and for a forward an end mark too, since not every
//! VMM's vsock carries a half-close. The host closes, and closing early kills a command or resets a connection.
//!
//! An agent lives on in every template built with it, so fields and operations are only added.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    marker::PhantomData,
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

pub const VERSION: u32 = 1;
/// The most data that a sender puts in one frame.
pub const DATA_BYTES: usize = 64 << 10;
/// Room for the largest request that the API admits, with the sandbox's own environment.
const LARGEST_FRAME: usize = 4 << 20;

pub type Env = BTreeMap<String, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    pub operation: Operation,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Hello(Hello),
    Exec(Exec),
    File(FileRequest),
    /// Connects to a TCP port on the guest's loopback.
    Forward {
        port: u16,
    },
}

/// Something that an agent may be able to do. A template keeps the agent that it was built with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ability {
    Exec,
    Files,
    Forward,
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
        Self::default()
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
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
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
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exec {
    pub command: String,
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: Env,
    pub timeout: Option<Duration>,
    /// Whether input follows. If not, the command reads `/dev/null`.
    pub stdin: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileRequest {
    pub action: FileAction,
    /// If relative, from `cwd` or else the user's home.
    pub path: String,
    /// Owns whatever is created.
    pub user: Option<String>,
    pub cwd: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileAction {
    Read,
    Write { mode: Option<u32> },
    Stat,
    List,
    MakeDir,
    Symlink { target: String },
    Rename { to: String },
    Remove,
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
    Done,
    Refused {
        reason: Refusal,
        message: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub exit_code: i32,
    pub timed_out: bool,
}

impl Exit {
    pub const TIMED_OUT: Self = Self { exit_code: 124, timed_out: true };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    NotFound,
    Exists,
    Unsupported,
    /// A forwarded connection could not be made, or broke.
    Unreachable,
    #[serde(other)]
    Invalid,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileEntry {
    pub name: String,
    pub path: String,
    pub kind: FileKind,
    pub size_bytes: u64,
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub modified: i64,
    pub symlink_target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Frame<M> {
    Message(M),
    /// Standard input or output, a file's contents, or a connection's bytes.
    Data(Bytes),
    Stderr(Bytes),
    End,
}

/// Decodes frames that hold `M`, and encodes frames that hold anything.
pub struct Codec<M>(LengthDelimitedCodec, PhantomData<M>);

impl<M> Default for Codec<M> {
    fn default() -> Self {
        Self(LengthDelimitedCodec::builder().max_frame_length(LARGEST_FRAME).new_codec(), PhantomData)
    }
}

impl<M: DeserializeOwned> Decoder for Codec<M> {
    type Item = Frame<M>;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame<M>>> {
        let Some(mut payload) = self.0.decode(buffer)? else { return Ok(None) };
        Ok(Some(match payload.try_get_u8() {
            Ok(b'M') => Frame::Message(
                serde_json::from_slice(&payload)
                    .map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))?,
            ),
            Ok(b'1') => Frame::Data(payload.freeze()),
            Ok(b'2') => Frame::Stderr(payload.freeze()),
            Ok(b'.') => Frame::End,
            _ => return Err(io::Error::new(io::ErrorKind::InvalidData, "a frame of no known kind")),
        }))
    }
}

impl<M, Sent: Serialize> Encoder<Frame<Sent>> for Codec<M> {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame<Sent>, buffer: &mut BytesMut) -> io::Result<()> {
        let (kind, payload) = match frame {
            Frame::Message(message) => (b'M', serde_json::to_vec(&message)?.into()),
            Frame::Data(bytes) => (b'1', bytes),
            Frame::Stderr(bytes) => (b'2', bytes),
            Frame::End => (b'.', Bytes::new()),
        };
        self.0.encode(Bytes::from([&[kind], &*payload].concat()), buffer)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn frames() -> impl Strategy<Value = Frame<String>> {
        let bytes = || any::<Vec<u8>>().prop_map(Bytes::from);
        prop_oneof![
            any::<String>().prop_map(Frame::Message),
            bytes().prop_map(Frame::Data),
            bytes().prop_map(Frame::Stderr),
            Just(()).prop_map(|()| Frame::End),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn frames_survive_any_split(sent in prop::collection::vec(frames(), 0..8), piece in 1..40usize) {
            let (mut codec, mut wire) = (Codec::<String>::default(), BytesMut::new());
            for frame in &sent {
                codec.encode(frame.clone(), &mut wire).unwrap();
            }
            let (mut received, mut buffer) = (Vec::new(), BytesMut::new());
            for part in wire.chunks(piece) {
                buffer.extend_from_slice(part);
                received.extend(std::iter::from_fn(|| codec.decode(&mut buffer).unwrap()));
            }
            prop_assert_eq!(received, sent);
        }
    }

    #[test]
    fn a_huge_length_is_refused_before_its_payload_arrives() {
        assert!(Codec::<Reply>::default().decode(&mut BytesMut::from(&[0xff; 4][..])).is_err());
    }
}
