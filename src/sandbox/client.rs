//! Using a running sandbox's guest agent.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use torpor_common::in_full;
use torpor_protocol::{
    Ability, DISK_FULL, Exec, FileAction, FileEntry, FileRequest, Name, Operation, ProcessInfo, Refusal,
    Reply, WATCH_WAIT, WatchAction,
};
use torpor_system::error::{Code, Coded, HostFault};

use crate::{
    backend::Guest,
    guest::{Error, Flow, Listing, Output, Position, Upload},
    scheduler::InUse,
    template::Defaults,
};

/// A dying VMM's connections break a moment before its owner learns why.
const NEWS_DELAY: Duration = Duration::from_millis(500);
/// For a stream to pass on what was on its way when the run ended. A node could send for ever.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Keeps the sandbox from being paused for idleness. A pause that a client asks for still cuts in.
#[derive(Clone)]
pub struct GuestClient {
    pub(super) guest: Guest,
    pub(super) defaults: Defaults,
    /// Unset if its request holds a seat of its own.
    pub(super) seat: Option<Arc<()>>,
    /// Unset in one that only follows what the guest does.
    pub(super) _in_use: Option<Arc<InUse>>,
}

impl GuestClient {
    /// For the agent of a guest that an earlier release stored.
    pub(super) async fn exec_on_connection(
        self,
        exec: Exec,
        input: Option<Upload>,
    ) -> anyhow::Result<impl Stream<Item = anyhow::Result<Output>> + Send + use<>> {
        self.require(Ability::Exec)?;
        let outputs =
            self.explain(self.guest.endpoint.exec_on_connection(self.complete(exec)?, input)).await?;
        Ok(self.explain_each(outputs))
    }

    /// Fills in what a command leaves to its sandbox.
    pub(super) fn complete(&self, exec: Exec) -> anyhow::Result<Exec> {
        if !exec.program.is_empty() || exec.command.len() > torpor_protocol::LONGEST_ARGUMENT {
            self.require(Ability::Programs)?;
        }
        let Defaults { mut env, user, cwd } = self.defaults.clone();
        env.extend(exec.env);
        Ok(Exec { env, user: exec.user.or(user), cwd: exec.cwd.or(cwd), ..exec })
    }

    /// For processes, sessions, watchers and the guest's load.
    pub async fn ask(&self, operation: Operation) -> anyhow::Result<Reply> {
        self.require(Ability::Processes)?;
        let waits = matches!(operation, Operation::Watch(_, WatchAction::Take(Some(_))));
        self.explain(self.guest.endpoint.ask(operation, if waits { WATCH_WAIT } else { Duration::ZERO }))
            .await
    }

    pub(super) async fn output(
        self,
        process: String,
        from: Position,
        limit: Option<Duration>,
    ) -> anyhow::Result<(ProcessInfo, BoxStream<'static, anyhow::Result<Output>>)> {
        self.require(Ability::Processes)?;
        let (info, outputs) = self.explain(self.guest.endpoint.output(process, from, limit)).await?;
        Ok((info, Self { _in_use: None, ..self }.explain_each(outputs).boxed()))
    }

    /// Dropping the stream before [`Flow::Closed`] resets the connection.
    pub async fn forward(
        self,
        port: u16,
        input: Upload,
    ) -> anyhow::Result<impl Stream<Item = anyhow::Result<Flow>> + Send + use<>> {
        self.require(Ability::Forward)?;
        let flow = self.explain(self.guest.endpoint.forward(port, input)).await?;
        Ok(self.explain_each(flow))
    }

    /// For [`FileAction::Read`] and [`FileAction::Pack`].
    pub async fn read(
        self,
        action: FileAction,
        path: Name,
        user: Option<String>,
    ) -> anyhow::Result<(FileEntry, impl Stream<Item = anyhow::Result<Bytes>> + Send + use<>)> {
        self.require(if matches!(action, FileAction::Pack) { Ability::Programs } else { Ability::Files })?;
        let request = self.request(action, path, user)?;
        let (entry, contents) = self.explain(self.guest.endpoint.read(request)).await?;
        Ok((entry, self.explain_each(contents)))
    }

    pub async fn file(
        &self,
        action: FileAction,
        path: Name,
        user: Option<String>,
        contents: Option<Upload>,
    ) -> anyhow::Result<Listing> {
        self.require(Ability::Files)?;
        if let FileAction::Link { .. } | FileAction::MakeNode { .. } | FileAction::SetAttributes { .. } =
            action
        {
            self.require(Ability::Rights)?;
        }
        if let FileAction::Unpack { .. } = action {
            self.require(Ability::Programs)?;
        }
        let action = match action {
            FileAction::MakeDirWith { .. } if !self.can(Ability::Containers) => FileAction::MakeDir,
            other => other,
        };
        self.explain(self.guest.endpoint.file(self.request(action, path, user)?, contents)).await
    }

    pub fn can(&self, ability: Ability) -> bool {
        self.guest.abilities.has(ability)
    }

    pub fn require(&self, ability: Ability) -> anyhow::Result<()> {
        if self.can(ability) {
            return Ok(());
        }
        Err(Code::NotSupported.error(format!(
            "the guest agent in this sandbox's template is too old for {}; rebuild the template and create a new sandbox, or reboot this one",
            ability.description()
        )))
    }

    /// A call that names a user has that user's rights. One that names none has root's, as `docker cp` does.
    pub fn request(
        &self,
        action: FileAction,
        path: Name,
        user: Option<String>,
    ) -> anyhow::Result<FileRequest> {
        let is_limited = user.as_deref().is_some_and(|user| !["", "root", "0"].contains(&user));
        if is_limited {
            self.require(Ability::Rights)?;
        }
        let (user, cwd) = (user.or(self.defaults.user.clone()), self.defaults.cwd.clone());
        Ok(FileRequest { action, path, user, cwd, is_limited })
    }

    fn explain_each<T: Send>(
        self,
        items: impl Stream<Item = Result<T, Error>> + Send,
    ) -> impl Stream<Item = anyhow::Result<T>> + Send {
        let cut_off = Box::pin(self.ended_for(LAST_WORDS));
        stream::try_unfold((self, Box::pin(items), cut_off), |(client, mut items, mut cut_off)| async move {
            let next = unless(&mut cut_off, async { items.next().await.transpose() });
            let item = client.explain(next).await?;
            Ok(item.map(|item| (item, (client, items, cut_off))))
        })
    }

    /// Completes `delay` after it has seen the run end.
    fn ended_for(&self, delay: Duration) -> impl Future<Output = ()> + use<> {
        let mut ended = self.guest.ended.clone();
        async move {
            if ended.wait_for(Option::is_some).await.is_err() {
                std::future::pending::<()>().await;
            }
            tokio::time::sleep(delay).await;
        }
    }

    /// Names the real cause of a broken connection, and gives the guest's refusals their codes.
    async fn explain<T>(&self, work: impl Future<Output = Result<T, Error>>) -> anyhow::Result<T> {
        // A node that is lost breaks no connection: it only falls silent.
        let error = match unless(self.ended_for(NEWS_DELAY), work).await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        if let (Error::Silent(_), Some(reason)) = (&error, self.guest.stall.reason()) {
            return Err(reason.into());
        }
        let errno = if let Error::Refused { errno, .. } = error { errno } else { None };
        let code = match &error {
            Error::Refused { reason: Refusal::NotFound, .. } => Code::FileNotFound,
            Error::Refused { reason: Refusal::NoProcess, .. } => Code::ProcessNotFound,
            Error::Refused { reason: Refusal::Exists | Refusal::Limit, .. } => Code::Conflict,
            Error::Refused { reason: Refusal::Unsupported, .. } => Code::NotSupported,
            Error::Refused { reason: Refusal::NoSpace, .. } => {
                return Err(Coded { errno, ..Code::NoDiskSpace.with(format!("{error}; {DISK_FULL}")) }.into());
            }
            Error::Refused { reason: Refusal::Invalid, .. } | Error::Upload(_) => Code::BadRequest,
            Error::Refused { reason: Refusal::Unreachable, .. } => Code::GuestFailed,
            Error::TooMany => Code::TooLarge,
            Error::Crowded => Code::Busy,
            Error::Silent(_) | Error::Lost(_) | Error::Confused | Error::Newer(_) => Code::GuestFailed,
        };
        if matches!(error, Error::Lost(_)) {
            let mut ended = self.guest.ended.clone();
            if let Ok(Ok(why)) = tokio::time::timeout(NEWS_DELAY, ended.wait_for(Option::is_some)).await {
                let why = why.as_deref().unwrap_or_default();
                return Err(Code::Interrupted.error(format!("the sandbox {why} before this finished")));
            }
        }
        Err(match HostFault::of(&error) {
            Some(HostFault::TooManyFiles | HostFault::OutOfMemory) => error.into(),
            _ => Coded { errno, ..code.with(in_full(error)) }.into(),
        })
    }
}

/// `cut_off` is looked at first, since a guest that floods would never leave it a turn.
async fn unless<T>(
    cut_off: impl Future<Output = ()>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::select! {
        biased;
        () = cut_off => Err(Error::Lost(std::io::ErrorKind::TimedOut.into())),
        outcome = work => outcome,
    }
}
