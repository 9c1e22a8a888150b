//! The frames on the wire: a kind byte, a stream's number, a length, a payload and an end mark.
//!
//! Zero bytes between frames are padding, and a frame whose end mark is wrong is dropped. So a run
//! of zeros as long as the longest frame puts a reader at the start of one, wherever it had got to.

use bytes::{Buf, BufMut, Bytes, BytesMut};

pub const LARGEST_PAYLOAD: usize = 8 << 10;
const HEADER: usize = 7;
const END_MARK: u8 = b'\n';
pub const LONGEST: usize = HEADER + LARGEST_PAYLOAD + 1;

pub type Token = [u8; 16];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Starts a session, and ends every stream of the one before. The guest echoes it.
    Hello(Token),
    Open(u32),
    Data(u32, Bytes),
    /// The stream's reader has taken this many bytes, so as many more may be sent.
    Credit(u32, u32),
    Close(u32),
}

impl Frame {
    pub fn encode(&self, wire: &mut BytesMut) {
        match self {
            Self::Hello(token) => put(wire, b'H', 0, token),
            Self::Open(stream) => put(wire, b'O', *stream, &[]),
            Self::Data(stream, bytes) => put_data(wire, *stream, bytes),
            Self::Credit(stream, bytes) => put(wire, b'C', *stream, &bytes.to_be_bytes()),
            Self::Close(stream) => put(wire, b'X', *stream, &[]),
        }
    }

    /// Takes the next sound frame off the wire, with whatever is in its way.
    pub fn decode(wire: &mut BytesMut) -> Option<Self> {
        loop {
            wire.advance(wire.iter().take_while(|byte| **byte == 0).count());
            let mut header = wire.get(..HEADER)?;
            let (kind, stream, length) = (header.get_u8(), header.get_u32(), usize::from(header.get_u16()));
            let length = length.min(LARGEST_PAYLOAD);
            let is_whole = *wire.get(HEADER + length)? == END_MARK;
            let payload = wire.split_to(HEADER + length + 1).freeze().slice(HEADER..HEADER + length);
            let frame = match kind {
                b'H' => payload[..].try_into().ok().map(Self::Hello),
                b'O' => Some(Self::Open(stream)),
                b'D' => Some(Self::Data(stream, payload)),
                b'C' => {
                    payload[..].try_into().ok().map(|bytes| Self::Credit(stream, u32::from_be_bytes(bytes)))
                }
                b'X' => Some(Self::Close(stream)),
                _ => None,
            };
            if is_whole && frame.is_some() {
                return frame;
            }
        }
    }
}

/// Encodes any amount of data, in as many frames as it takes.
pub fn put_data(wire: &mut BytesMut, stream: u32, bytes: &[u8]) {
    bytes.chunks(LARGEST_PAYLOAD).for_each(|piece| put(wire, b'D', stream, piece));
}

fn put(wire: &mut BytesMut, kind: u8, stream: u32, payload: &[u8]) {
    wire.put_u8(kind);
    wire.put_u32(stream);
    wire.put_uint(payload.len() as u64, 2);
    wire.put_slice(payload);
    wire.put_u8(END_MARK);
}
