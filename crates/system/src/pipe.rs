//! Streaming what a blocking writer writes.

use std::io::{self, Write};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio_util::io::{ReaderStream, SyncIoBridge};

const BUFFER: usize = 256 << 10;

/// Starts `write` on another thread. If it fails the stream ends with its error, so that a part does not pass for the whole.
pub fn written_by(
    write: impl FnOnce(&mut dyn Write) -> anyhow::Result<()> + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> + Send {
    let (to, from) = tokio::io::duplex(BUFFER);
    let mut to = io::BufWriter::with_capacity(BUFFER, SyncIoBridge::new(to));
    let writer = tokio::spawn(crate::blocking(move || write(&mut to).and_then(|()| Ok(to.flush()?))));
    let end = stream::once(async { writer.await?.map(|()| Bytes::new()).map_err(io::Error::other) });
    ReaderStream::with_capacity(from, BUFFER).chain(end)
}
