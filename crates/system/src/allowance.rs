//! One bound on all that the daemon keeps of guests' output, for replies that are not streamed.

use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

/// Each reply may keep this much without asking, so no sandbox can spoil the others' short ones.
const FREE: usize = 64 << 10;
/// Shared by all replies.
static POOL: Semaphore = Semaphore::const_new(192 << 20);
/// Replies that each hold a part of the pool could wait for one another for ever. So one at a time may go
/// past it, as far as its own limit.
static OVERDRAFT: Semaphore = Semaphore::const_new(1);
/// The guest is held up meanwhile.
const PATIENCE: Duration = Duration::from_secs(10);

/// What one reply may keep, until this is dropped.
#[derive(Debug, Default)]
pub struct Allowance {
    used: usize,
    pooled: Option<SemaphorePermit<'static>>,
    overdraft: Option<SemaphorePermit<'static>>,
}

impl Allowance {
    /// Says whether `bytes` more may be kept.
    pub async fn grow(&mut self, bytes: usize) -> bool {
        if self.used + bytes > FREE && self.overdraft.is_none() {
            tokio::select! {
                biased;
                Ok(more) = POOL.acquire_many(bytes.try_into().unwrap_or(u32::MAX)) => match &mut self.pooled {
                    Some(pooled) => pooled.merge(more),
                    none => *none = Some(more),
                },
                Ok(overdraft) = OVERDRAFT.acquire() => self.overdraft = Some(overdraft),
                () = tokio::time::sleep(PATIENCE) => return false,
            }
        }
        self.used += bytes;
        true
    }
}
