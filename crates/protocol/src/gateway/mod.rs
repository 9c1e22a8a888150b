//! How a guest's outbound connections reach the gateway on the host.
//!
//! The guest agent holds the far end of each connection, and opens a stream of the [`Tunnel`] for it. The stream begins
//! with [`Note::Dial`]. The host either connects and passes bytes on, or says [`Note::Opened`]. The agent then speaks TLS and
//! HTTP to its client itself, and sends each request on a stream of its own. So all of a connection's state is in the
//! guest's RAM, and a copy of the guest can send a request again on the same connection.

mod stream;
#[cfg(test)]
mod tests;
mod tunnel;

use std::{fmt, io, net::Ipv4Addr};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use hyper::body::Frame;
use serde::{Deserialize, Serialize};

pub use self::{
    stream::Stream,
    tunnel::{MOST_STREAMS, Tunnel},
};

/// A model named `gpt` answers at `gpt.torpor.internal`.
pub const MODEL_DOMAIN: &str = ".torpor.internal";
/// The /16 whose addresses stand for names in a guest.
pub const NAMES: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

/// What a handshake tells a guest whose traffic goes through the gateway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// Whether the guest's programs must trust certificates that its agent makes.
    pub opens_tls: bool,
    /// Ranges, with the lengths of their prefixes, to which a `connect` is to fail at once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub closed: Vec<(Ipv4Addr, u8)>,
}

/// Asks the agent to carry the tunnel over this connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attach {
    /// If this differs from the last one, the host knows none of the guest's streams.
    pub session: String,
    /// Whether calls that an earlier session left unanswered are to be sent again, as in a fork.
    pub resends: bool,
}

/// What a stream carries, in either direction.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Note(Box<Note>),
    Data(Bytes),
    /// The sender has no more to say.
    End,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    Dial(Destination),
    /// The connection's bytes follow, in both directions.
    Connected,
    /// The host takes only HTTP requests for that destination.
    Opened {
        is_model: bool,
    },
    Request(RequestHead),
    /// After status 101, a connection's bytes follow in both directions.
    Response {
        status: u16,
        headers: Headers,
        has_body: bool,
    },
    Trailers(Headers),
    /// With the rule that forbids it.
    Refused(String),
    Failed(String),
}

/// A name or an IPv4 address as a program in the guest dialled it, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destination {
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestHead {
    pub destination: Destination,
    /// Set if the request came over TLS. It is empty if the client named no server there.
    pub server_name: Option<String>,
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub headers: Headers,
    pub has_body: bool,
}

/// Each byte of a value is one character, since a value need not be UTF-8.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Headers(Vec<(String, String)>);

impl From<&HeaderMap> for Headers {
    fn from(map: &HeaderMap) -> Self {
        let text = |value: &HeaderValue| value.as_bytes().iter().copied().map(char::from).collect();
        Self(map.iter().map(|(name, value)| (name.to_string(), text(value))).collect())
    }
}

impl Headers {
    pub fn into_map(self) -> io::Result<HeaderMap> {
        let mut map = HeaderMap::new();
        for (name, text) in self.0 {
            let bytes =
                text.chars().map(u8::try_from).collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
            let name = HeaderName::try_from(name).map_err(io::Error::other)?;
            map.try_append(name, bytes.try_into().map_err(io::Error::other)?).map_err(io::Error::other)?;
        }
        Ok(map)
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.253}:{}", self.host, self.port)
    }
}

impl From<Note> for Piece {
    fn from(note: Note) -> Self {
        Self::Note(note.into())
    }
}

impl From<Frame<Bytes>> for Piece {
    fn from(frame: Frame<Bytes>) -> Self {
        match frame.trailers_ref() {
            Some(trailers) => Note::Trailers(trailers.into()).into(),
            None => Self::Data(frame.into_data().unwrap_or_default()),
        }
    }
}

impl Piece {
    /// Takes it as the next part of a body, and gives nothing at the end of that.
    pub fn into_frame(self) -> io::Result<Option<Frame<Bytes>>> {
        match self {
            Self::Data(bytes) => Ok(Some(Frame::data(bytes))),
            Self::End => Ok(None),
            Self::Note(note) => match *note {
                Note::Trailers(headers) => Ok(Some(Frame::trailers(headers.into_map()?))),
                Note::Refused(why) | Note::Failed(why) => Err(io::Error::other(why)),
                _ => Err(out_of_place()),
            },
        }
    }
}

/// For a piece that the other end had no reason to send.
pub fn out_of_place() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the other end of the tunnel does not follow its protocol")
}
