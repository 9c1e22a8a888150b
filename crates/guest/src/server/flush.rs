//! Keeping the disk and the mounts complete and still while the host saves the VM.

use std::{
    io,
    sync::{Arc, Mutex, mpsc},
};

use futures_util::{SinkExt, StreamExt};
use tokio::sync::oneshot;
use torpor_common::lock;
use torpor_protocol::{Frame, Reply};

use super::{Incoming, Outgoing, Server};
use crate::blocking;

#[derive(Default)]
pub struct Flushes {
    /// Ends the latest flush.
    release: Mutex<Option<mpsc::Sender<()>>>,
    /// Held from a freeze until its thaw.
    turn: Mutex<()>,
}

impl Flushes {
    /// Lets writers go on. A flush that is still under way does so as soon as it has finished.
    pub fn release(&self) {
        let _ = lock(&self.release).take().map(|release| release.send(()));
    }
}

pub async fn run(server: &Arc<Server>, incoming: &mut Incoming, outgoing: &mut Outgoing) -> io::Result<()> {
    let ((release, released), (report, outcome)) = (mpsc::channel(), oneshot::channel());
    server.flushes.release();
    *lock(&server.flushes.release) = Some(release.clone());
    // The thaw has a thread to itself, so nothing that waits for the disk can keep it from happening.
    let server = server.clone();
    drop(blocking(move || {
        let _turn = lock(&server.flushes.turn);
        let still_mounts = server.mounts.flush();
        server.platform.flush(Box::new(move |disk| {
            still_mounts(Box::new(move |mounts| {
                let _ = report.send(disk.and(mounts));
                let _ = released.recv();
            }));
        }));
    }));
    let answered = async {
        outcome.await.map_err(io::Error::other)??;
        outgoing.send(Frame::Message(Reply::Done)).await?;
        incoming.next().await;
        Ok(())
    };
    let answered = answered.await;
    let _ = release.send(());
    answered
}
