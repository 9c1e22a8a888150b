//! Joining this terminal to a process in a guest, through pauses and restarts of the daemon.

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use axum::body::Body;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{TryStreamExt, future::select_all};
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ratatui::crossterm::terminal;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::Instant,
};
use tokio_util::io::ReaderStream;
use torpor_protocol::{DATA_BYTES, Exit, TerminalSize};
use torpor_system::{
    error::{Code, Coded},
    id::Id,
    output,
};

use crate::api::{Client, wire::OutputLine};

/// Ctrl-].
const DETACH: u8 = 0x1d;
/// How long a daemon may be away, and how often it is tried meanwhile.
const ABSENCE: (Duration, Duration) = (Duration::from_secs(60), Duration::from_millis(200));
/// Pieces of input that may wait for the guest, while keys are still looked at.
const TYPE_AHEAD: usize = 256;

/// One process in one sandbox.
pub struct Remote<'a> {
    client: &'a Client,
    pub path: String,
    /// As a command line names it.
    name: String,
}

/// Puts the terminal back when it is dropped.
struct RawMode;

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = terminal::disable_raw_mode();
    }
}

/// Counts how long the daemon has been away.
#[derive(Default)]
struct Absence(Option<Instant>);

impl Absence {
    /// Returns when it is time to try again, unless the error is final.
    async fn bear(&mut self, error: anyhow::Error) -> anyhow::Result<()> {
        let is_final = error.is::<io::Error>()
            || error.downcast_ref::<Coded>().is_some_and(|coded| coded.code != Code::Busy);
        if is_final || self.0.get_or_insert_with(Instant::now).elapsed() > ABSENCE.0 {
            return Err(error);
        }
        tokio::time::sleep(ABSENCE.1).await;
        Ok(())
    }
}

impl<'a> Remote<'a> {
    pub fn new(client: &'a Client, sandbox: &Id, process: &str) -> Self {
        let escaped = utf8_percent_encode(process.trim(), NON_ALPHANUMERIC);
        Self {
            client,
            path: format!("/v1/sandboxes/{sandbox}/processes/{escaped}"),
            name: format!("{sandbox} {escaped}"),
        }
    }

    /// Passes input in and output out, until the process exits or the user leaves it. Only whoever started it
    /// `closes` its input.
    pub async fn attach(&self, offset: u64, has_terminal: bool, closes: bool) -> anyhow::Result<ExitCode> {
        let endings =
            [SignalKind::terminate(), SignalKind::hangup(), SignalKind::interrupt(), SignalKind::quit()];
        let mut signals = endings.map(signal).into_iter().collect::<io::Result<Vec<_>>>()?;
        let is_raw = has_terminal && io::stdin().is_terminal();
        let raw = is_raw.then(|| terminal::enable_raw_mode().map(|()| RawMode)).transpose()?;
        let left = tokio::select! {
            exit = self.follow(offset, true) => {
                drop(raw);
                return Ok(exit?.map_or(ExitCode::SUCCESS, finish));
            }
            typed = self.feed(is_raw, closes && !is_raw) => typed.map(|()| 0)?,
            Err(error) = self.track_size(), if is_raw => return Err(error),
            (_, which, _) = select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))) => {
                128 + endings[which].as_raw_value()
            }
        };
        drop(raw);
        output::note(format_args!("it runs on; come back with `torpor process attach {}`", self.name));
        Ok(status(Exit::with(left)))
    }

    /// Prints output from `offset`. Gives the exit, if it came to that.
    pub async fn follow(&self, mut offset: u64, follow: bool) -> anyhow::Result<Option<Exit>> {
        let (mut absence, mut has_begun) = (Absence::default(), false);
        loop {
            let path = format!(
                "{}/output?offset={offset}&follow={follow}&wake={}",
                self.path,
                !(has_begun && follow)
            );
            let read = async {
                let mut lines = self.client.send(Method::GET, &path, Body::empty()).await?.lines();
                (absence, has_begun) = (Absence::default(), true);
                while let Some(line) = lines.try_next().await.map_err(|error| anyhow::anyhow!("{error:#}"))? {
                    offset = match line {
                        OutputLine::Process(_) => offset,
                        OutputLine::Stdout { base64, next_offset } => {
                            pass_on(&base64, io::stdout()).map(|()| next_offset)?
                        }
                        OutputLine::Stderr { base64, next_offset } => {
                            pass_on(&base64, io::stderr()).map(|()| next_offset)?
                        }
                        OutputLine::Dropped { bytes, next_offset } => {
                            output::note(format_args!("{bytes} bytes of output are no longer kept"));
                            next_offset
                        }
                        OutputLine::Exit { exit, .. } => return Ok(Some(exit)),
                        OutputLine::Error(error) => return Err(error.into()),
                    };
                }
                Ok(None)
            };
            let asked = Instant::now();
            match read.await {
                Err(error) if has_begun => {
                    // A daemon that kept this waiting for a paused sandbox was there.
                    absence.0.take_if(|_| asked.elapsed() > ABSENCE.1 * 5);
                    absence.bear(error).await?
                }
                outcome => return outcome,
            }
        }
    }

    /// Returns only if the user detaches.
    async fn feed(&self, is_raw: bool, closes: bool) -> anyhow::Result<()> {
        let (typed, mut waiting) = mpsc::channel(TYPE_AHEAD);
        let read = async move {
            let mut input = ReaderStream::with_capacity(tokio::io::stdin(), DATA_BYTES);
            while let Some(bytes) = input.try_next().await? {
                if is_raw && bytes.contains(&DETACH) {
                    return Ok(true);
                }
                let _ = typed.send(bytes).await;
            }
            Ok(false)
        };
        let send = async move {
            while let Some(bytes) = waiting.recv().await {
                self.send(bytes, false).await?;
            }
            if closes { self.send(Bytes::new(), true).await } else { Ok(()) }
        };
        let mut send = std::pin::pin!(async {
            // The reader of its output learns best why it takes no input.
            drop(send.await);
            std::future::pending::<()>().await
        });
        let detached: anyhow::Result<bool> = tokio::select! {
            detached = read => detached,
            () = &mut send => Ok(false),
        };
        if !detached? {
            send.await;
        }
        Ok(())
    }

    /// Arrives once, though the daemon may restart meanwhile.
    pub async fn send(&self, bytes: Bytes, close: bool) -> anyhow::Result<()> {
        let (path, mut absence) =
            (format!("{}/input?close={close}&token={}", self.path, Id::random()), Absence::default());
        while let Err(error) = self.client.send(Method::POST, &path, bytes.clone().into()).await {
            absence.bear(error).await?;
        }
        Ok(())
    }

    async fn track_size(&self) -> anyhow::Result<()> {
        let mut changes = signal(SignalKind::window_change())?;
        loop {
            let size = serde_json::to_vec(&terminal_size())?;
            drop(self.client.send(Method::POST, &format!("{}/resize", self.path), size.into()).await);
            changes.recv().await;
        }
    }
}

pub fn terminal_size() -> TerminalSize {
    let size = terminal::window_size().ok().filter(|size| size.rows > 0);
    size.map_or(TerminalSize { rows: 24, cols: 80 }, |size| TerminalSize {
        rows: size.rows,
        cols: size.columns,
    })
}

pub fn pass_on(base64: &str, mut to: impl Write) -> anyhow::Result<()> {
    to.write_all(&BASE64_STANDARD.decode(base64)?)?;
    Ok(to.flush()?)
}

/// Says what the process ran out of, if anything.
pub fn finish(exit: Exit) -> ExitCode {
    exit.explanation().into_iter().for_each(output::note);
    status(exit)
}

pub fn status(exit: Exit) -> ExitCode {
    u8::try_from(exit.exit_code).unwrap_or(u8::MAX).into()
}
