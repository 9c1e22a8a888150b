//! A call to a model. The gateway goes on reading the reply while the guest sleeps, and wakes it when that is whole.

mod log;
mod usage;

use std::{io, pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, TryStreamExt};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, mpsc, oneshot},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use torpor_protocol::gateway::{Note, Piece, RequestHead};
use torpor_system::output::tame;

pub use self::log::{Call, Log};
use self::{log::Bodies, usage::Ends};
use crate::{exchange::Feeder, gate::Visit, terms::Terms};

/// The most of its replies that one sandbox may have waiting for it, and the most of its calls that is held to be kept.
pub const BUFFER_BYTES: usize = 32 << 20;
/// What a piece costs of a buffer besides its bytes.
const OVERHEAD: usize = 128;
/// A model that says nothing for this long is given up on. Its client's own timeout does not run while it sleeps.
const LONGEST_SILENCE: Duration = Duration::from_secs(900);
/// A guest with an idle TTL of up to the first time is about to sleep, and is sent nothing for the TTL and the second.
/// So it sleeps sooner, and a fork of it has seen none of the reply.
const HOLD: (Duration, Duration) = (Duration::from_secs(2), Duration::from_millis(500));

/// A piece of a reply that waits for the guest, and its room in the sandbox's buffer.
type Queued<'a> = (Piece, SemaphorePermit<'a>);

/// A request's or a reply's body, for a sandbox that keeps its calls.
struct Transcript {
    /// Unset if nothing is kept.
    room: Option<Arc<Semaphore>>,
    bytes: Vec<u8>,
    permits: Option<OwnedSemaphorePermit>,
    is_cut: bool,
}

impl Transcript {
    fn new(room: Option<Arc<Semaphore>>) -> Self {
        Self { room, bytes: Vec::new(), permits: None, is_cut: false }
    }

    fn add(&mut self, bytes: &[u8]) {
        let Some(room) = self.room.clone().filter(|_| !self.is_cut) else { return };
        match (room.try_acquire_many_owned(bytes.len().try_into().unwrap_or(u32::MAX)), &mut self.permits) {
            (Err(_), _) => return self.is_cut = true,
            (Ok(more), Some(permits)) => permits.merge(more),
            (Ok(more), none) => *none = Some(more),
        }
        self.bytes.extend_from_slice(bytes);
    }
}

/// Carries a call from its request to the last piece of its reply, and records it.
pub async fn carry(
    visit: &Visit,
    model: &str,
    head: &RequestHead,
    feeder: Feeder,
    pieces: impl Stream<Item = io::Result<Piece>>,
    still_passes: impl Fn(Terms) -> io::Result<()>,
) -> io::Result<()> {
    let Visit { gate, hooks, .. } = visit;
    let (start, slept, waiting) = (Instant::now(), hooks.time_paused(), hooks.wait_for_model());
    let (keep, mut call) = (gate.terms().policy.keep_calls, gate.log.begin(model, &head.target));
    let [mut request, mut reply] =
        [(); 2].map(|()| Transcript::new((keep > 0).then(|| gate.transcripts.clone())));
    let (number, mut ends) = (call.number, Ends::default());
    let ((queue, queued), (sent, is_sent)) = (mpsc::unbounded_channel(), oneshot::channel());
    // It is cancelled once the guest has to run, to take what has come.
    let is_due = CancellationToken::new();

    let exchanged = async {
        let pieces = pieces.inspect_ok(|piece| match piece {
            Piece::Data(bytes) => {
                ends.add(bytes);
                reply.add(bytes);
            }
            Piece::Note(note) if let Note::Response { status, .. } = **note => call.status = Some(status),
            _ => {}
        });
        let fed = async {
            feeder.run(visit, |bytes| request.add(bytes)).await?;
            let _ = sent.send(());
            std::future::pending().await
        };
        let both = async {
            tokio::select! {
                biased;
                outcome = fed => outcome,
                outcome = read(visit, pieces, queue, &is_due) => outcome,
            }
        };
        let outcome = gate.for_as_long_as(still_passes, visit.unless_closed(both)).await;
        drop(waiting);
        is_due.cancel();
        (call.input_tokens, call.output_tokens) = ends.tokens();
        call.duration_s = Some(start.elapsed().as_secs_f64());
        call.asleep_s = hooks.time_paused().saturating_sub(slept).as_secs_f64();
        call.error = outcome.as_ref().err().map(|error| tame(&format!("{:.400}", error.to_string())));
        let is_cut = request.is_cut || reply.is_cut;
        gate.log
            .end(call, (keep > 0).then(|| Bodies::of(&request.bytes, &reply.bytes, is_cut).ok()).flatten());
        outcome
    };
    let delivered = async {
        // The checkpoint must be of a guest that has sent all of its request, and has had none of the reply.
        if keep > 0 && is_sent.await.is_ok() {
            hooks.keep(number, keep).await;
        }
        if let Some(ttl) = hooks.idle_ttl().filter(|ttl| *ttl <= HOLD.0) {
            is_due.run_until_cancelled(sleep(ttl + HOLD.1)).await;
        }
        deliver(visit, queued, &is_due).await
    };
    let (outcome, delivered, ()) = tokio::join!(exchanged, delivered, gate.log.store(number));
    // The guest need not wait for the disk.
    hooks.stir();
    gate.log.retire(number, keep).await;
    outcome.and(delivered)
}

/// Reads the whole reply into the sandbox's buffer, whether or not the guest is taking it.
async fn read<'a>(
    Visit { gate, hooks, .. }: &'a Visit,
    pieces: impl Stream<Item = io::Result<Piece>>,
    queue: mpsc::UnboundedSender<Queued<'a>>,
    is_due: &CancellationToken,
) -> io::Result<()> {
    let mut pieces = pin!(pieces);
    let silent = |_| io::Error::other("the model has said nothing for 15 minutes");
    while let Some(piece) = timeout(LONGEST_SILENCE, pieces.try_next()).await.map_err(silent)?? {
        let cost = OVERHEAD + if let Piece::Data(bytes) = &piece { bytes.len() } else { 0 };
        if hooks.is_watched() || gate.buffer.available_permits() < cost {
            is_due.cancel();
        }
        let room = gate.buffer.acquire_many(cost.try_into().map_err(io::Error::other)?).await;
        let _ = queue.send((piece, room.map_err(io::Error::other)?));
    }
    Ok(())
}

/// A guest that is awake gets each piece as it comes, but that neither keeps it awake nor wakes it until the reply `is_due`.
async fn deliver(
    Visit { gate, hooks, stream }: &Visit,
    mut queued: mpsc::UnboundedReceiver<Queued<'_>>,
    is_due: &CancellationToken,
) -> io::Result<()> {
    let send_all = async {
        while let Some((piece, _room)) = queued.recv().await {
            stream.send(piece).await?;
            if is_due.is_cancelled() {
                hooks.stir();
            }
        }
        Ok(())
    };
    // A client's timeout may go by the time of day, which does not stop while its guest sleeps.
    let remind = async {
        while is_due.run_until_cancelled(sleep(gate.deliver_within())).await.is_some() {
            if hooks.is_paused() && !stream.is_settled() {
                hooks.stir();
            }
        }
        hooks.stir();
        std::future::pending().await
    };
    tokio::select! {
        sent = send_all => sent,
        never = remind => never,
    }
}
