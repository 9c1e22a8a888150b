//! Work that runs beside an operation, and belongs to it.
//!
//! Dropping a future does not stop the threads that it started. So an operation that can be cut short
//! runs under [`until`], which returns only once all of its jobs have ended.

use std::panic::{AssertUnwindSafe, resume_unwind};

use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

tokio::task_local! {
    static JOBS: TaskTracker;
}

pub enum Ending<T, S> {
    Done(T),
    Stopped(S),
    Panicked,
}

/// Runs an operation until it ends or `stop` completes, and then waits for its jobs.
pub async fn until<T, S>(stop: impl Future<Output = S>, operation: impl Future<Output = T>) -> Ending<T, S> {
    let jobs = TaskTracker::new();
    let run = async {
        tokio::select! {
            biased;
            why = stop => Ending::Stopped(why),
            outcome = AssertUnwindSafe(operation).catch_unwind() => outcome.map_or(Ending::Panicked, Ending::Done),
        }
    };
    let ending = JOBS.scope(jobs.clone(), run).await;
    jobs.close();
    jobs.wait().await;
    ending
}

fn enlist() -> Option<TaskTrackerToken> {
    JOBS.try_with(TaskTracker::token).ok()
}

async fn join<T>(job: JoinHandle<T>) -> T {
    job.await.unwrap_or_else(|failure| resume_unwind(failure.into_panic()))
}

/// Starts file or process work, at once, where it cannot hold up other sandboxes.
pub fn blocking<T, F>(work: F) -> impl Future<Output = T> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let job = enlist();
    join(tokio::task::spawn_blocking(move || {
        let _job = job;
        work()
    }))
}

/// For work that changes nothing, and may hang on a file system that is not torpor's. No operation waits for it.
pub async fn disposable<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join(tokio::task::spawn_blocking(work)).await
}

/// Starts work that a destructor cannot wait for.
pub fn aftermath(work: impl Future<Output: Send> + Send + 'static) {
    let job = enlist();
    tokio::spawn(async move {
        let _job = job;
        work.await;
    });
}

/// Runs work to its end even if the caller stops waiting.
pub async fn detached<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    join(tokio::spawn(work)).await
}
