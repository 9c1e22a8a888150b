//! Many streams over one serial line, for a VMM that has no vsock.
//!
//! The line has no connections. A pause may cut a frame in two, and the guest wakes with half of
//! it, under a host that never sent it. So each host begins a *session*: it sends zeros until the
//! guest's decoder must be between frames, then a random token, and it ignores all that the guest
//! says until that token comes back. Each stream has a window, so one that is not being read holds
//! up no other, and a hostile guest cannot make the host keep more than that.
//!
//! A guest agent lives on in every template built with it, so kinds of frame are only added.

mod frame;
mod state;
#[cfg(test)]
mod tests;

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use bytes::Buf;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use torpor_common::{lock, random};

use self::state::{Key, State};

/// The word on a kernel's command line that tells its agent to serve the serial line.
pub const KERNEL_WORD: &str = "torpor_channel=serial";

/// One end of the line.
#[derive(Clone, Debug)]
pub struct Mux(Arc<Mutex<State>>);

/// A connection. Dropping it, or either of its halves, closes it both ways.
#[derive(Debug)]
pub struct Stream {
    mux: Mux,
    key: Key,
}

impl Mux {
    /// The end that begins a session, and opens streams.
    pub fn host() -> Self {
        Self(Arc::new(State::host(random()).into()))
    }

    /// The end that accepts them.
    pub fn guest() -> Self {
        Self(Arc::default())
    }

    /// `None` once the session is over.
    pub fn open(&self) -> Option<Stream> {
        let key = lock(&self.0).open()?;
        Some(Stream { mux: self.clone(), key })
    }

    pub async fn accept(&self) -> Stream {
        let key = poll_fn(|context| lock(&self.0).poll_accept(context)).await;
        Stream { mux: self.clone(), key }
    }

    /// Closes every stream, and keeps the session.
    pub fn hang_up(&self) {
        lock(&self.0).hang_up();
    }

    /// While this is set, nothing is read from the line.
    pub fn hold(&self, is_held: bool) {
        lock(&self.0).hold(is_held);
    }

    /// Carries the streams until the line breaks or the other end breaks the rules, and then ends the session.
    pub async fn carry(&self, line: impl AsyncRead + AsyncWrite) -> io::Error {
        let (mut line, mut buffer) = (pin!(line), vec![0; 32 << 10]);
        let cause = poll_fn(|context| match self.turn(line.as_mut(), &mut buffer, context) {
            Ok(has_moved) => {
                // Other tasks get their turn between rounds, however fast the other end is.
                if has_moved {
                    context.waker().wake_by_ref();
                }
                Poll::Pending
            }
            Err(cause) => Poll::Ready(cause),
        })
        .await;
        lock(&self.0).end();
        cause
    }

    /// One read and one write. Both happen under the lock, so none is in flight when a hold begins.
    fn turn(
        &self,
        mut line: Pin<&mut (impl AsyncRead + AsyncWrite)>,
        buffer: &mut [u8],
        context: &mut Context<'_>,
    ) -> io::Result<bool> {
        let (mut state, mut buffer, mut has_moved) = (lock(&self.0), ReadBuf::new(buffer), false);
        state.carrier = Some(context.waker().clone());
        if state.is_listening() && line.as_mut().poll_read(context, &mut buffer)?.is_ready() {
            if buffer.filled().is_empty() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            state.receive(buffer.filled())?;
            has_moved = true;
        }
        state.check_backlog()?;
        if !state.outgoing.is_empty()
            && let Poll::Ready(count) = line.poll_write(context, &state.outgoing)?
        {
            state.outgoing.advance(count);
            state.wake_writers();
            has_moved = true;
        }
        Ok(has_moved)
    }
}

impl Stream {
    pub fn into_split(self) -> (Self, Self) {
        (Self { mux: self.mux.clone(), key: self.key }, self)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        lock(&self.mux.0).close(self.key);
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        lock(&self.mux.0).poll_read(self.key, context, buffer).map(Ok)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        lock(&self.mux.0).poll_write(self.key, context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        lock(&self.mux.0).close(self.key);
        Poll::Ready(Ok(()))
    }
}
