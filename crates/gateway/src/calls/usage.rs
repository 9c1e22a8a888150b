//! Finding the count of tokens in a reply.

use std::collections::VecDeque;

use memchr::memmem;
use serde_json::Value;

const KEPT: usize = 16 << 10;
/// Inside a JSON string the quotes would be escaped, so this is always a key.
const KEY: &[u8] = b"\"usage\":";

/// The start and the end of a reply. OpenAI's and Anthropic's APIs give the counts there, whether or not they stream.
#[derive(Default)]
pub struct Ends {
    start: Vec<u8>,
    end: VecDeque<u8>,
}

impl Ends {
    pub fn add(&mut self, bytes: &[u8]) {
        self.start.extend_from_slice(&bytes[..bytes.len().min(KEPT - self.start.len())]);
        self.end.extend(&bytes[bytes.len().saturating_sub(KEPT)..]);
        self.end.drain(..self.end.len().saturating_sub(KEPT));
    }

    /// The tokens of the input, with those that were cached, and of the output.
    pub fn tokens(&mut self) -> (Option<u64>, Option<u64>) {
        let parts = [&self.start[..], self.end.make_contiguous()];
        let rests =
            parts.into_iter().flat_map(|part| memmem::find_iter(part, KEY).map(|at| &part[at + KEY.len()..]));
        let usages =
            Vec::from_iter(rests.filter_map(|rest| {
                serde_json::Deserializer::from_slice(rest).into_iter::<Value>().next()?.ok()
            }));
        // A stream gives running totals.
        let most = |keys: &[&str]| {
            let total =
                |usage: &Value| keys.iter().filter_map(|key| usage[key].as_u64()).reduce(u64::saturating_add);
            usages.iter().filter_map(total).max()
        };
        let input = most(&["prompt_tokens"]).or(most(&[
            "input_tokens",
            "cache_creation_input_tokens",
            "cache_read_input_tokens",
        ]));
        (input, most(&["completion_tokens"]).or(most(&["output_tokens"])))
    }
}
