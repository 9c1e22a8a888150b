//! What one end knows about the line and its streams. Nothing here does I/O.

use std::{
    collections::{HashMap, VecDeque},
    io,
    task::{Context, Poll, Waker},
};

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::ReadBuf;

use super::frame::{self, Frame, Token};

/// The most of one stream that may be sent and not yet read.
pub const WINDOW: usize = 256 << 10;
/// Writers wait while this much is queued for the line, so that a new request is never far back.
const QUEUE: usize = 64 << 10;
/// Frames other than data cannot wait. An end that leaves this much unread is not reading at all.
const BACKLOG: usize = 1 << 20;

/// A stream's number, which is used again in every session, and its session's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    session: u64,
    stream: u32,
}

#[derive(Debug, Default)]
pub struct State {
    pub outgoing: BytesMut,
    pub carrier: Option<Waker>,
    incoming: BytesMut,
    pipes: HashMap<Key, Pipe>,
    session: u64,
    is_host: bool,
    /// The host's hello, until it has come back.
    echo: Option<BytesMut>,
    last_opened: u32,
    unaccepted: VecDeque<Key>,
    acceptor: Option<Waker>,
    is_held: bool,
    is_over: bool,
}

#[derive(Debug, Default)]
struct Pipe {
    inbox: BytesMut,
    /// Read from the inbox, and not yet credited to the other end.
    taken: usize,
    /// Sent, and not yet credited by the other end.
    in_flight: usize,
    is_closed: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

fn wake(waker: &mut Option<Waker>) {
    waker.take().into_iter().for_each(Waker::wake);
}

impl Pipe {
    fn close(&mut self) {
        self.is_closed = true;
        wake(&mut self.reader);
        wake(&mut self.writer);
    }
}

impl State {
    pub fn host(token: Token) -> Self {
        let (mut hello, mut outgoing) = (BytesMut::new(), BytesMut::zeroed(frame::LONGEST));
        Frame::Hello(token).encode(&mut hello);
        outgoing.put_slice(&hello);
        Self { outgoing, echo: Some(hello), is_host: true, ..Self::default() }
    }

    fn send(&mut self, frame: Frame) {
        if !self.is_over {
            frame.encode(&mut self.outgoing);
            wake(&mut self.carrier);
        }
    }

    fn key(&self, stream: u32) -> Key {
        Key { session: self.session, stream }
    }

    /// A host that has asked nothing reads nothing, so a guest that babbles costs it nothing.
    pub fn is_listening(&self) -> bool {
        !(self.is_held || self.is_host && self.pipes.is_empty())
    }

    pub fn hold(&mut self, is_held: bool) {
        self.is_held = is_held;
        wake(&mut self.carrier);
    }

    pub fn check_backlog(&self) -> io::Result<()> {
        if self.outgoing.len() > BACKLOG {
            Err(io::Error::other("the other end reads nothing"))
        } else {
            Ok(())
        }
    }

    pub fn wake_writers(&mut self) {
        if self.outgoing.len() < QUEUE {
            self.pipes.values_mut().for_each(|pipe| wake(&mut pipe.writer));
        }
    }

    pub fn open(&mut self) -> Option<Key> {
        self.last_opened = self.last_opened.checked_add(1).filter(|_| !self.is_over)?;
        let key = self.key(self.last_opened);
        self.pipes.insert(key, Pipe::default());
        self.send(Frame::Open(key.stream));
        Some(key)
    }

    pub fn close(&mut self, key: Key) {
        let Some(mut pipe) = self.pipes.remove(&key) else { return };
        if !pipe.is_closed {
            self.send(Frame::Close(key.stream));
        }
        pipe.close();
    }

    pub fn hang_up(&mut self) {
        self.pipes.keys().copied().collect::<Vec<_>>().into_iter().for_each(|key| self.close(key));
    }

    pub fn end(&mut self) {
        self.is_over = true;
        self.pipes.values_mut().for_each(Pipe::close);
    }

    pub fn receive(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.incoming.put_slice(bytes);
        if let Some(echo) = &self.echo {
            let Some(at) = self.incoming.windows(echo.len()).position(|window| window == echo) else {
                self.incoming.advance(self.incoming.len().saturating_sub(echo.len()));
                return Ok(());
            };
            self.incoming.advance(at + echo.len());
            self.echo = None;
        }
        while let Some(frame) = Frame::decode(&mut self.incoming) {
            self.take_in(frame)?;
        }
        Ok(())
    }

    fn take_in(&mut self, frame: Frame) -> io::Result<()> {
        match frame {
            Frame::Hello(_) | Frame::Open(_) if self.is_host => {}
            Frame::Hello(_) => {
                self.hang_up();
                self.session += 1;
                self.outgoing.clear();
                self.send(frame);
            }
            Frame::Open(stream) => {
                self.pipes.insert(self.key(stream), Pipe::default());
                self.unaccepted.push_back(self.key(stream));
                wake(&mut self.acceptor);
            }
            Frame::Data(stream, bytes) => {
                let Some(pipe) = self.pipe(stream) else { return Ok(()) };
                if pipe.inbox.len() + pipe.taken + bytes.len() > WINDOW {
                    return Err(io::Error::other("the other end sent more than it had credit for"));
                }
                pipe.inbox.put_slice(&bytes);
                wake(&mut pipe.reader);
            }
            Frame::Credit(stream, bytes) => {
                let Some(pipe) = self.pipe(stream) else { return Ok(()) };
                pipe.in_flight = pipe.in_flight.saturating_sub(bytes as usize);
                wake(&mut pipe.writer);
            }
            Frame::Close(stream) => self.pipe(stream).into_iter().for_each(Pipe::close),
        }
        Ok(())
    }

    fn pipe(&mut self, stream: u32) -> Option<&mut Pipe> {
        let key = self.key(stream);
        self.pipes.get_mut(&key).filter(|pipe| !pipe.is_closed)
    }

    pub fn poll_accept(&mut self, context: &Context<'_>) -> Poll<Key> {
        self.acceptor = Some(context.waker().clone());
        self.unaccepted.pop_front().map_or(Poll::Pending, Poll::Ready)
    }

    pub fn poll_read(&mut self, key: Key, context: &Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<()> {
        let Some(pipe) = self.pipes.get_mut(&key) else { return Poll::Ready(()) };
        if pipe.inbox.is_empty() && !pipe.is_closed {
            pipe.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        let count = pipe.inbox.len().min(buffer.remaining());
        buffer.put_slice(&pipe.inbox[..count]);
        pipe.inbox.advance(count);
        pipe.taken += count;
        if pipe.taken >= WINDOW / 4 && !pipe.is_closed {
            let taken = u32::try_from(std::mem::take(&mut pipe.taken)).unwrap_or(u32::MAX);
            self.send(Frame::Credit(key.stream, taken));
        }
        Poll::Ready(())
    }

    pub fn poll_write(&mut self, key: Key, context: &Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Some(pipe) = self.pipes.get_mut(&key).filter(|pipe| !pipe.is_closed) else {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        };
        if pipe.in_flight == WINDOW || self.outgoing.len() >= QUEUE {
            pipe.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        let count = bytes.len().min(WINDOW - pipe.in_flight).min(QUEUE);
        pipe.in_flight += count;
        frame::put_data(&mut self.outgoing, key.stream, &bytes[..count]);
        wake(&mut self.carrier);
        Poll::Ready(Ok(count))
    }
}
