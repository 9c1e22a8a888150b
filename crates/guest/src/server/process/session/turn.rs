//! One command in a session, from its place in the queue to its status.

use std::{io, sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use nix::sys::signal::{SIGINT, SIGKILL, SIGURG, Signal, kill};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use torpor_common::lock;
use torpor_protocol::Exit;

use super::{Session, dialogue::Dialogue, streams::Ends};
use crate::server::{
    Server,
    clock::Deadline,
    family::Family,
    process::{Controls, feed},
    relay::{KILLED, Relay},
};

/// The first wait for a shell that was interrupted, and how many there are. Each is twice the last.
const INTERRUPTS: (Duration, u32) = (Duration::from_millis(100), 7);

/// A command that has yet to run.
pub struct Turn {
    pub(super) session: Arc<Session>,
    pub(super) script: String,
    pub(super) has_input: bool,
    pub(super) deadline: Option<Deadline>,
    pub(super) opened: bool,
}

impl Turn {
    pub fn pid(&self) -> u32 {
        self.session.family.pid()
    }

    pub async fn run(self, server: Arc<Server>, controls: Controls) -> io::Result<Exit> {
        let Controls { log, input, mut signals } = controls;
        let mut line = tokio::select! {
            biased;
            line = self.session.line.lock() => line,
            exit = self.cut_short(&mut signals, None) => return Ok(exit),
        };
        if !self.opened && self.session.has_ended() {
            return Err(io::Error::other("the session ended before this command's turn"));
        }
        let ((dialogue, fifos), owns_machine) = (&mut *line, server.platform.owns_machine());
        let Ends { input: stdin, outputs, held_input, held_outputs } = fifos.lay_out(&self.script)?;
        let input_inode = Some(nix::sys::stat::fstat(&held_input)?.st_ino);
        let family =
            self.session.family.branch(owns_machine.then(|| server.cgroups.create()).flatten(), input_inode);
        let (late, sandbox) = (fifos.take_late_output().await, lock(&server.sandbox).clone());

        let converse = async {
            let finished = async {
                let over = dialogue.begin(self.has_input, sandbox).await;
                tokio::select! {
                    status = dialogue.hear(&over) => Exit::with(status),
                    never = feed(input, Some(stdin)) => match never {},
                }
            };
            let exit = tokio::select! {
                exit = finished => return exit,
                exit = self.cut_short(&mut signals, Some(&family)) => exit,
            };
            self.interrupt(dialogue, &family).await;
            exit
        };
        let (ended, exited) = oneshot::channel();
        let drive = async {
            let exit = tokio::select! {
                exit = converse => exit,
                code = self.session.exited.clone() => Exit { session_ended: true, ..Exit::with(code.unwrap_or(KILLED)) },
            };
            drop(held_outputs);
            let _ = ended.send(exit.exit_code);
            exit
        };
        let relay = async {
            for frame in late {
                log.put(frame).await;
            }
            let relay = Relay { family: &family, timeout: None, linger: Duration::ZERO, owns_machine };
            relay.run(outputs, exited, &log).await
        };
        let (relayed, exit) = tokio::join!(relay, drive);
        dialogue.status = exit.exit_code;
        fifos.keep_late_output()?;
        Ok(Exit {
            timed_out: exit.timed_out,
            session_ended: exit.session_ended,
            session_opened: self.opened,
            ..relayed?
        })
    }

    /// Ends the command, and waits until the shell is back at its prompt. One that does not come is killed.
    async fn interrupt(&self, dialogue: &mut Dialogue, command: &Family) {
        let _awake = Deadline::after(Duration::ZERO);
        for round in 0..INTERRUPTS.1 {
            let _ = kill(self.session.family.leader, SIGURG);
            command.kill();
            if timeout(INTERRUPTS.0 * (1 << round), dialogue.regain()).await.is_ok() {
                return;
            }
        }
        self.session.family.kill();
        std::future::pending().await
    }

    /// Waits for the timeout, or a signal that ends the command. Any other is passed on to it.
    async fn cut_short(
        &self,
        signals: &mut mpsc::UnboundedReceiver<Signal>,
        command: Option<&Family>,
    ) -> Exit {
        loop {
            tokio::select! {
                Some(()) = OptionFuture::from(self.deadline.as_ref().map(Deadline::passed)) => return Exit::TIMED_OUT,
                signal = signals.recv() => match (signal.unwrap_or(SIGKILL), command) {
                    (signal @ (SIGKILL | SIGINT), _) | (signal, None) => return Exit::with(128 + signal as i32),
                    (signal, Some(command)) => command.signal(signal),
                },
            }
        }
    }
}
