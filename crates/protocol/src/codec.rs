//! Frames on the wire: a four-byte big-endian length, a kind byte and a payload.

use std::{io, marker::PhantomData};

use bytes::{Buf, Bytes, BytesMut};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

/// Room for the largest request that the API admits, with the sandbox's own environment.
const LARGEST_FRAME: usize = 4 << 20;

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
        assert!(Codec::<String>::default().decode(&mut BytesMut::from(&[0xff; 4][..])).is_err());
    }
}
