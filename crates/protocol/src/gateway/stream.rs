//! One stream of the tunnel. Its pieces are numbered, and their sender keeps them until they have been read.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
};

use bytes::{BufMut, Bytes};
use futures_util::TryStreamExt;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::Notify,
};
use tokio_util::io::ReaderStream;
use torpor_common::{in_memory, lock};

use super::{Note, Piece, Tunnel, out_of_place};
use crate::DATA_BYTES;

/// A sender waits while it has this much that has not been read.
const WINDOW: usize = 256 << 10;
const LARGEST_PIECE: usize = 128 << 10;
/// What a piece costs of the window besides its bytes.
const OVERHEAD: usize = 64;
/// The most that is kept of a request so that a copy of the guest can send it again.
const LARGEST_RESENT: usize = 32 << 20;

// A packet is one of these bytes, a stream's number, a piece's number and the piece.
const DATA: u8 = b'D';
const NOTE: u8 = b'N';
const END: u8 = b'.';
/// All pieces before that number have been read.
pub(super) const ACK: u8 = b'A';
pub(super) const CLOSE: u8 = b'X';
pub(super) const HEADER: usize = 17;

pub(super) fn packet(kind: u8, stream: u64, number: u64, payload: &[u8]) -> Bytes {
    let mut packet = Vec::with_capacity(HEADER + payload.len());
    packet.put_u8(kind);
    packet.put_u64(stream);
    packet.put_u64(number);
    packet.put_slice(payload);
    packet.into()
}

/// Dropping it closes it in both directions, and discards what has not been sent.
pub struct Stream {
    pub(super) id: u64,
    pub(super) shared: Arc<Shared>,
    pub(super) tunnel: Tunnel,
}

#[derive(Default)]
pub(super) struct Shared {
    flow: Mutex<Flow>,
    changed: Notify,
}

#[derive(Default)]
pub(super) struct Flow {
    /// The packets that the other end has not read, and the number of the first.
    outbox: VecDeque<Bytes>,
    acked: u64,
    outbox_cost: usize,
    /// The number of the next packet to go over the present line.
    next: u64,
    has_sent: bool,
    /// Those that it has read, and their cost, for as long as the stream could begin again.
    history: Option<(Vec<Bytes>, usize)>,
    inbox: VecDeque<(u8, Bytes)>,
    inbox_cost: usize,
    read: u64,
    owes_ack: bool,
    is_closed: bool,
}

fn cost(payload: usize) -> usize {
    payload + OVERHEAD
}

impl Shared {
    pub fn new(may_resend: bool) -> Arc<Self> {
        let flow = Flow { history: may_resend.then(Default::default), ..Flow::default() };
        Arc::new(Self { flow: flow.into(), changed: Notify::new() })
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Flow) -> T) -> T {
        let outcome = change(&mut lock(&self.flow));
        self.changed.notify_waiters();
        outcome
    }

    pub fn is_settled(&self) -> bool {
        lock(&self.flow).outbox.is_empty()
    }

    /// Adds the packets that are due: an acknowledgement, and one piece, so that streams take turns.
    pub fn take_due(&self, id: u64, packets: &mut Vec<Bytes>) {
        let flow = &mut *lock(&self.flow);
        let on_the_way = in_memory(flow.next - flow.acked);
        // Only a stream that has begun again has more than a window in its outbox.
        let has_room = || {
            flow.outbox_cost < WINDOW
                || flow
                    .outbox
                    .iter()
                    .take(on_the_way)
                    .map(|packet| cost(packet.len() - HEADER))
                    .sum::<usize>()
                    < WINDOW
        };
        if let Some(piece) = flow.outbox.get(on_the_way).filter(|_| has_room()) {
            packets.push(piece.clone());
            (flow.next, flow.has_sent) = (flow.next + 1, true);
        }
        if std::mem::take(&mut flow.owes_ack) {
            packets.push(packet(ACK, id, flow.read, &[]));
        }
    }
}

impl Flow {
    pub fn close(&mut self) {
        (self.is_closed, self.outbox, self.history) = (true, VecDeque::new(), None);
    }

    /// For a new line. Whatever was on its way over the last one may have been lost.
    pub fn reconnect(&mut self) {
        (self.next, self.owes_ack) = (self.acked, true);
    }

    /// For a host that has never heard of the stream. Says whether it can go on.
    pub fn begin_again(&mut self, resends: bool) -> bool {
        let Some((history, bytes)) = self.history.as_mut().filter(|_| resends) else { return !self.has_sent };
        history.drain(..).rev().for_each(|packet| self.outbox.push_front(packet));
        (self.outbox_cost, self.acked) = (self.outbox_cost + std::mem::take(bytes), 0);
        true
    }

    pub fn acknowledge(&mut self, count: u64) {
        while self.acked < count
            && let Some(packet) = self.outbox.pop_front()
        {
            let freed = cost(packet.len() - HEADER);
            (self.acked, self.outbox_cost) = (self.acked + 1, self.outbox_cost - freed);
            if let Some((history, bytes)) = &mut self.history {
                history.push(packet);
                *bytes += freed;
            }
            self.history.take_if(|(_, bytes)| *bytes > LARGEST_RESENT);
        }
        self.next = self.next.max(self.acked);
    }

    pub fn receive(&mut self, kind: u8, number: u64, payload: &[u8]) -> io::Result<()> {
        let expected = self.read + self.inbox.len() as u64;
        if number < expected {
            return Ok(());
        }
        if number > expected || self.inbox_cost >= WINDOW || payload.len() > LARGEST_PIECE {
            return Err(out_of_place());
        }
        // A copy does not keep the line's whole buffer alive.
        self.inbox.push_back((kind, Bytes::copy_from_slice(payload)));
        (self.inbox_cost, self.history) = (self.inbox_cost + cost(payload.len()), None);
        Ok(())
    }
}

fn closed() -> io::Error {
    io::Error::new(
        io::ErrorKind::ConnectionReset,
        "the connection between the sandbox and its gateway was closed",
    )
}

impl Stream {
    async fn when<T>(&self, mut ready: impl FnMut(&mut Flow) -> Option<T>) -> T {
        loop {
            let changed = self.shared.changed.notified();
            if let Some(value) = ready(&mut lock(&self.shared.flow)) {
                return value;
            }
            changed.await;
        }
    }

    /// Waits only for room in the window. The piece is delivered once there is a line.
    pub async fn send(&self, piece: impl Into<Piece>) -> io::Result<()> {
        match piece.into() {
            Piece::Note(note) => self.push(NOTE, &serde_json::to_vec(&note)?).await,
            Piece::End => self.push(END, &[]).await,
            Piece::Data(bytes) => {
                for part in bytes.chunks(DATA_BYTES) {
                    self.push(DATA, part).await?;
                }
                Ok(())
            }
        }
    }

    async fn push(&self, kind: u8, payload: &[u8]) -> io::Result<()> {
        if payload.len() > LARGEST_PIECE {
            return Err(io::Error::other("the headers are larger than the limit of 128 KiB"));
        }
        let push = |flow: &mut Flow| {
            if flow.is_closed {
                return Some(Err(closed()));
            }
            (flow.outbox_cost < WINDOW).then(|| {
                flow.outbox.push_back(packet(kind, self.id, flow.acked + flow.outbox.len() as u64, payload));
                flow.outbox_cost += cost(payload.len());
                Ok(())
            })
        };
        self.when(push).await.inspect(|()| self.tunnel.has_news())
    }

    /// Fails once the stream is closed and all that came before has been read. Dropping this is harmless.
    pub async fn receive(&self) -> io::Result<Piece> {
        let take = |flow: &mut Flow| match flow.inbox.pop_front() {
            Some((kind, payload)) => {
                (flow.read, flow.owes_ack) = (flow.read + 1, true);
                flow.inbox_cost -= cost(payload.len());
                Some(Ok((kind, payload)))
            }
            None => flow.is_closed.then(|| Err(closed())),
        };
        let (kind, payload) = self.when(take).await?;
        self.tunnel.has_news();
        match kind {
            DATA => Ok(Piece::Data(payload)),
            END => Ok(Piece::End),
            NOTE => serde_json::from_slice(&payload).map(Piece::Note).map_err(|_| out_of_place()),
            _ => Err(out_of_place()),
        }
    }

    pub async fn receive_note(&self) -> io::Result<Note> {
        let Piece::Note(note) = self.receive().await? else { return Err(out_of_place()) };
        Ok(*note)
    }

    /// Whether the other end has read all that was sent, or never will.
    pub fn is_settled(&self) -> bool {
        self.shared.is_settled()
    }

    pub fn has_unread(&self) -> bool {
        !lock(&self.shared.flow).inbox.is_empty()
    }

    /// Waits until the other end has read more, and says whether there is still more for it to read.
    pub async fn progress(&self) -> bool {
        let before = lock(&self.shared.flow).acked;
        self.when(|flow| (flow.outbox.is_empty() || flow.acked > before).then_some(!flow.outbox.is_empty()))
            .await
    }

    /// Waits until the other end has closed it, or the session has ended.
    pub async fn closed(&self) {
        self.when(|flow| flow.is_closed.then_some(())).await;
    }

    /// Sends all that `from` gives, and then the end mark. It calls `sent` after each piece.
    pub async fn copy_from(&self, from: impl AsyncRead + Unpin, sent: impl Fn()) -> io::Result<()> {
        let mut from = ReaderStream::with_capacity(from, DATA_BYTES);
        while let Some(bytes) = from.try_next().await? {
            self.send(Piece::Data(bytes)).await?;
            sent();
        }
        self.send(Piece::End).await.inspect(|()| sent())
    }

    /// Writes all that arrives to `to`, and shuts that down at the end mark.
    pub async fn copy_to(&self, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
        while let Some(frame) = self.receive().await?.into_frame()? {
            to.write_all(frame.data_ref().ok_or_else(out_of_place)?).await?;
            to.flush().await?;
        }
        to.shutdown().await
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.tunnel.forget(self.id, &self.shared);
    }
}
