//! Running a command for one client. It is a process in the guest, which is killed if that client leaves.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::task::AbortOnDropHandle;
use torpor_protocol::{Ability, Exec, Operation, ProcessAction, ProcessRequest, Start};
use torpor_system::{
    detached,
    error::{Code, Coded},
    id::Id,
};

use super::{Handle, Outputs, Parting, Reading};
use crate::guest::{Output, Upload};

impl Handle {
    /// Runs a command, in a session if one is named. Dropping the stream before [`Output::Exited`] kills it.
    pub async fn exec(self: &Arc<Self>, start: Start, input: Option<Upload>) -> anyhow::Result<Outputs> {
        let (mut client, is_tethered) = (self.client().await?, start.session.is_none());
        if is_tethered && !client.can(Ability::Tethering) {
            return Ok(client.exec_on_connection(start.exec, input).await?.boxed());
        }
        let (id, limit) = (Id::random().to_string(), start.exec.timeout);
        let exec = Exec { stdin: input.is_some(), ..start.exec };
        let (sandbox, start) =
            (self.clone(), Start { id: id.clone(), exec, is_awaited: true, is_tethered, ..start });
        let (pid, mut leash) = detached(async move {
            let started = sandbox.spawn(start).await?;
            let kill = Operation::Process(ProcessRequest::Act(started.id, ProcessAction::Remove));
            anyhow::Ok((started.pid, Parting::new(&sandbox, kill)))
        })
        .await?;
        let waiting = self.attend();
        let feeder =
            input.map(|input| AbortOnDropHandle::new(tokio::spawn(self.clone().feed(id.clone(), input))));
        let reading = Reading { process: id, offset: 0, follow: true, is_passive: true };
        let explain = move |error| if is_tethered { as_interruption(error) } else { error };
        let outputs = self
            .read_as(reading, is_tethered, limit, (waiting, feeder, client.seat.take()))
            .await
            .map_err(explain)?
            .1;
        drop(client);
        let outputs = outputs.map_err(explain).inspect_ok(move |output| {
            // A guest that has not said so itself may still be running it.
            if matches!(output, Output::Exited(exit) if !exit.timed_out) {
                leash.cancel();
            }
        });
        Ok(stream::iter([Ok(Output::Started { pid })]).chain(outputs).boxed())
    }

    async fn feed(self: Arc<Self>, process: String, mut input: Upload) -> anyhow::Result<()> {
        // Waking goes through the owner, and so would make a running command's input wait for a snapshot to finish.
        let must_wake = || self.client_if_running().is_none();
        while let Some(bytes) = input.try_next().await? {
            self.push_input(&process, &bytes, false, Id::random().as_str(), must_wake()).await?;
        }
        self.push_input(&process, &[], true, "end", must_wake()).await
    }
}

/// A plain exec's client never learns its process's id, so to that client a process that is gone was interrupted.
fn as_interruption(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Coded>() {
        Some(Coded { code: Code::ProcessNotFound, .. }) => Code::Interrupted
            .error("the sandbox lost this command before it finished, as it does at a rollback or a reboot"),
        Some(Coded { code: Code::SandboxFailed, message, .. }) => Code::Interrupted.error(message),
        _ => error,
    }
}
