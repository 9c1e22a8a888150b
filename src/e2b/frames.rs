//! The framing of a Connect stream: a flag byte, a four-byte big-endian length, and JSON.

use axum::http::{HeaderMap, HeaderName, header};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use torpor_system::error::{Code, Coded};

use super::{caller, not_supported};
use crate::api::extract;

pub const CONTENT_TYPE: [(HeaderName, &str); 1] = [(header::CONTENT_TYPE, "application/connect+json")];
pub const HEADER: usize = 5;
const MESSAGE: u8 = 0;
const COMPRESSED: u8 = 1;
const END: u8 = 2;

/// The request that opens a stream.
pub async fn request<T: DeserializeOwned>(headers: &HeaderMap, body: axum::body::Body) -> Result<T, Coded> {
    if caller::text(headers, "content-type").is_some_and(|kind| kind.ends_with("proto")) {
        return Err(not_supported("binary protobuf"));
    }
    extract::parse(only_message(&extract::collect(body, crate::api::wire::LARGEST_JSON + HEADER).await?)?)
}

/// The payload of a request, which is exactly one frame.
fn only_message(body: &[u8]) -> Result<&[u8], Coded> {
    let refuse =
        |cause: String| Code::BadRequest.with(format!("the request is not a Connect frame: {cause}"));
    let Some((&[flags, length @ ..], payload)) = body.split_first_chunk::<HEADER>() else {
        return Err(refuse(format!("it has {} bytes, and a header takes {HEADER}", body.len())));
    };
    match (flags, u32::from_be_bytes(length)) {
        (MESSAGE, length) if u32::try_from(payload.len()) == Ok(length) => Ok(payload),
        (MESSAGE, length) => {
            Err(refuse(format!("it announces {length} bytes, and {} follow", payload.len())))
        }
        (COMPRESSED, _) => Err(not_supported("a compressed frame")),
        _ => Err(refuse(format!("its flags are {flags:#04x}"))),
    }
}

pub fn message(message: &Value) -> Bytes {
    frame(MESSAGE, message)
}

pub fn event(event: Value) -> Bytes {
    frame(MESSAGE, &json!({ "event": event }))
}

/// The last frame of a stream that went well.
pub fn end() -> Bytes {
    frame(END, &json!({}))
}

/// The last frame of one that did not, with one of Connect's codes.
pub fn failure(code: &str, message: &str) -> Bytes {
    frame(END, &json!({ "error": { "code": code, "message": message } }))
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    let length = u32::try_from(json.len()).expect("a guest's frames are far smaller");
    [&[flags][..], &length.to_be_bytes(), json.as_bytes()].concat().into()
}

/// Cuts output between characters, since cubesandbox decodes each frame by itself.
#[derive(Default)]
pub struct WholeCharacters {
    held: Vec<u8>,
}

impl WholeCharacters {
    /// Gives all that has come, but for the start of a character whose end has not.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut ready = self.finish();
        ready.extend_from_slice(bytes);
        let tail = &ready[ready.len().saturating_sub(3)..];
        let tail = tail.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
            self.held = ready.split_off(ready.len() - tail.len());
        }
        ready
    }

    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};
    use torpor_fuzz::{config, mutated};

    use super::*;

    /// Text with stray bytes in it.
    fn output() -> impl Strategy<Value = Vec<u8>> {
        let piece =
            prop_oneof![any::<String>().prop_map(String::into_bytes), any::<[u8; 2]>().prop_map(Vec::from)];
        prop::collection::vec(piece, 0..6).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn a_frame_is_read_whole_or_not_at_all(
            text in any::<String>(),
            cut in any::<Index>(),
            extra in prop::collection::vec(any::<u8>(), 1..12),
            flags in 1..=u8::MAX,
        ) {
            let (message, wire) = (json!(text), frame(MESSAGE, &json!(text)));
            prop_assert_eq!(&serde_json::from_slice::<Value>(only_message(&wire).unwrap()).unwrap(), &message);
            prop_assert!(only_message(&wire[..cut.index(wire.len())]).is_err());
            prop_assert!(only_message(&[&wire[..], &extra].concat()).is_err());
            prop_assert!(only_message(&frame(flags, &message)).is_err());
        }

        #[test]
        fn fuzz_connect_frames(body in mutated(&[event(json!({ "start": { "pid": 7 } })), end()])) {
            let length = body.len().checked_sub(HEADER).map(|length| u32::try_from(length).unwrap().to_be_bytes());
            let fits = length.is_some_and(|length| body[0] == MESSAGE && body[1..HEADER] == length);
            prop_assert_eq!(only_message(&body).ok(), fits.then(|| &body[HEADER..]));
        }

        /// Small bytes, so that some of them make a header that fits.
        #[test]
        fn any_bytes_are_accepted_only_with_their_own_header(
            body in prop::collection::vec(prop_oneof![6 => Just(0), 3 => 1..4u8, 1 => any::<u8>()], 0..9),
        ) {
            let fits = body.len() >= HEADER && body[..4] == [0; 4] && usize::from(body[4]) == body.len() - HEADER;
            prop_assert_eq!(only_message(&body).ok(), fits.then(|| &body[HEADER..]));
        }

        #[test]
        fn output_decodes_the_same_in_pieces_as_whole(bytes in output(), size in 1..9usize) {
            let mut whole = WholeCharacters::default();
            let mut pieces: Vec<_> = bytes.chunks(size).map(|piece| whole.push(piece)).collect();
            pieces.push(whole.finish());
            let decoded: String = pieces.iter().map(|piece| String::from_utf8_lossy(piece)).collect();
            prop_assert_eq!(decoded, String::from_utf8_lossy(&bytes));
            prop_assert_eq!(pieces.concat(), bytes);
        }
    }
}
