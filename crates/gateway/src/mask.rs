//! Keeping secrets out of replies. Servers repeat a key that they refuse, and some repeat every header.

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderValue};
use memchr::memmem;

/// A shorter key, such as the `EMPTY` that local servers take, could be in a reply by chance.
const SHORTEST: usize = 8;

/// Overwrites each secret with as many asterisks, so that no length changes.
pub struct Mask {
    secrets: Vec<String>,
    /// The end of the last piece, which may be the start of a secret.
    held: BytesMut,
}

impl Mask {
    pub fn new(mut secrets: Vec<String>) -> Self {
        secrets.retain(|secret| secret.len() >= SHORTEST);
        Self { secrets, held: BytesMut::new() }
    }

    fn overwrite(&self, bytes: &mut [u8]) {
        for secret in &self.secrets {
            for at in Vec::from_iter(memmem::find_iter(bytes, secret)) {
                bytes[at..][..secret.len()].fill(b'*');
            }
        }
    }

    pub fn headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut().filter(|_| !self.secrets.is_empty()) {
            let mut bytes = value.as_bytes().to_vec();
            self.overwrite(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// Gives as much of a body as is safe to pass on, now that `piece` has come.
    pub fn pass(&mut self, piece: Bytes) -> Bytes {
        if self.secrets.is_empty() {
            return piece;
        }
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend_from_slice(&piece);
        self.overwrite(&mut bytes);
        let longest = self.secrets.iter().map(String::len).max().unwrap_or_default();
        // What is held must not depend on a secret's characters, or a guest could guess those one at a time. No secret
        // has a line break, so a server-sent event is never held.
        let held = bytes.iter().rev().take(longest - 1).take_while(|byte| !byte.is_ascii_control()).count();
        self.held = bytes.split_off(bytes.len() - held);
        bytes.freeze()
    }

    /// For a WebSocket, whose messages cannot be held back. It misses a secret that is split between two pieces.
    pub fn pass_at_once(&self, piece: Bytes) -> Bytes {
        let mut bytes = BytesMut::from(piece);
        self.overwrite(&mut bytes);
        bytes.freeze()
    }

    /// Gives what is left at the end of the body.
    pub fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.held).freeze()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn what_is_held_back_does_not_show_whether_a_guess_was_right() {
        let passed =
            ["line\nsk-a", "line\nsk-b"].map(|guess| Mask::new(vec!["sk-abcdef".into()]).pass(guess.into()));
        assert_eq!(passed, ["line\n"; 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_secret_is_masked_however_the_body_is_split(body in "(sk-sk-key|sk-|s|key|\n){0,20}", size in 1..30usize) {
            let mut mask = Mask::new(vec!["sk-sk-key".into(), "key".into()]);
            let mut passed = Vec::from_iter(body.as_bytes().chunks(size).flat_map(|piece| mask.pass(piece.to_vec().into())));
            passed.extend(mask.finish());
            prop_assert_eq!(String::from_utf8(passed).unwrap(), body.replace("sk-sk-key", "*********"));
        }
    }
}
