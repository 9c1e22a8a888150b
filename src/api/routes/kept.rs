//! A command's output, kept for one reply. As JSON it can be six times as long, so it is never held that way.

use std::{convert::Infallible, iter};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use serde_json::{Value, json};
use torpor_protocol::Exit;
use torpor_system::allowance::Allowance;

use crate::api::wire::KEPT_OUTPUT;

pub const STDOUT: usize = 0;
pub const STDERR: usize = 1;
const PIECE: usize = 16 << 10;

#[derive(Default)]
pub struct Kept {
    streams: [Vec<u8>; 2],
    allowance: Allowance,
    pub truncated: bool,
    /// Once the allowance has been refused, nothing more is kept.
    is_closed: bool,
}

impl Kept {
    pub async fn add(&mut self, stream: usize, bytes: &[u8]) {
        let kept = &mut self.streams[stream];
        let fitting = &bytes[..bytes.len().min(KEPT_OUTPUT - kept.len())];
        self.is_closed = self.is_closed || !fitting.is_empty() && !self.allowance.grow(fitting.len()).await;
        self.truncated |= self.is_closed || fitting.len() < bytes.len();
        if !self.is_closed {
            kept.reserve_exact(fitting.len());
            kept.extend_from_slice(fitting);
        }
    }

    /// An `ExecReply`.
    pub async fn into_reply(self, exit: Exit) -> Response {
        let mut head = json!(exit);
        if let Some(explanation) = exit.explanation() {
            head["explanation"] = explanation.into();
        }
        head["truncated"] = self.truncated.into();
        let head = head.to_string().trim_end_matches('}').to_owned() + r#","stdout":""#;
        let [stdout, stderr] = self.streams.map(|bytes| escaped(bytes.into()));
        let pieces = iter::once(head)
            .chain(stdout)
            .chain([r#"","stderr":""#.into()])
            .chain(stderr)
            .chain([r#""}"#.into()]);
        let mut length = 0;
        for piece in pieces.clone() {
            length += piece.len();
            tokio::task::coop::consume_budget().await;
        }
        let allowance = self.allowance;
        let pieces = pieces.inspect(move |_| _ = &allowance).map(Ok::<_, Infallible>);
        let headers =
            [(header::CONTENT_TYPE, "application/json".into()), (header::CONTENT_LENGTH, length.to_string())];
        (headers, Body::from_stream(futures_util::stream::iter(pieces))).into_response()
    }
}

/// The inside of a JSON string, in pieces that do not cut a character.
fn escaped(mut rest: Bytes) -> impl Iterator<Item = String> + Clone {
    iter::from_fn(move || {
        let starts_a_character = |at: &usize| rest.get(*at).is_none_or(|byte| byte & 0xc0 != 0x80);
        let end = (PIECE..PIECE + 3).find(starts_a_character).unwrap_or(PIECE + 3).min(rest.len());
        let quoted = Value::from(String::from_utf8_lossy(&rest.split_to(end))).to_string();
        (end > 0).then(|| quoted[1..quoted.len() - 1].to_owned())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use torpor_fuzz::{config, mutated};

    use super::*;

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn pieces_read_as_the_whole_would(middle in mutated(&["a\u{1f4a4}é\u{20ac}\"\n"]), before in 0..12usize) {
            let bytes = [vec![b'x'; PIECE - before], middle].concat();
            let text = format!("\"{}\"", escaped(bytes.clone().into()).collect::<String>());
            prop_assert_eq!(serde_json::from_str::<String>(&text).unwrap(), String::from_utf8_lossy(&bytes));
        }
    }
}
