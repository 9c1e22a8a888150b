//! Running one command, for as long as its connection lasts.

use std::{io, time::Duration};

use futures_util::{SinkExt, StreamExt};
use tokio::{io::AsyncWriteExt, net::unix::pipe};
use torpor_protocol::{Exec, Exit, Frame, Reply};

use super::{
    Incoming, Outgoing, Server,
    relay::{self, Relay},
    shell::{Shell, Streams},
};

pub async fn run(
    server: &Server,
    exec: Exec,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
) -> io::Result<Exit> {
    let Shell { family, stdin, outputs, exited, .. } = Shell::start(server, &exec, Streams::Pipes)?;
    let relay = Relay {
        family: &family,
        timeout: exec.timeout,
        heartbeat: exec.stdin,
        linger: Duration::ZERO,
        owns_machine: server.platform.owns_machine(),
    };
    let outcome = async {
        let stdin = stdin.map(relay::writer).transpose()?;
        outgoing.send(Frame::Message(Reply::Started { pid: family.pid() })).await?;
        tokio::select! {
            exit = relay.run(outputs, exited, outgoing) => exit,
            () = feed(incoming, stdin) => Err(io::ErrorKind::ConnectionAborted.into()),
        }
    };
    outcome.await.inspect_err(|_| family.kill())
}

/// Passes input on, and returns when the host hangs up.
async fn feed(incoming: &mut Incoming, mut stdin: Option<pipe::Sender>) {
    while let Some(Ok(frame)) = incoming.next().await {
        let open = match (frame, &mut stdin) {
            (Frame::Data(bytes), Some(pipe)) => pipe.write_all(&bytes).await.is_ok(),
            _ => false,
        };
        stdin = stdin.filter(|_| open);
    }
}
