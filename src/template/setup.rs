//! Set-up commands, whose effects every clone starts with.

use std::{collections::VecDeque, pin::pin, time::Duration};

use anyhow::Context;
use futures_util::TryStreamExt;
use torpor_protocol::{Exec, FileAction, FileRequest, Name, Operation, ProcessAction, ProcessRequest, Start};
use torpor_system::{
    error::{Code, Coded},
    id::Id,
};

use super::{Defaults, E2B_HOME, E2B_USER};
use crate::guest::{Endpoint, Output, Position, kernel::CodeContext};

/// How much of a failed command's output its error holds.
const LAST_WORDS: usize = 2000;

pub async fn run(
    guest: &Endpoint,
    command: String,
    defaults: &Defaults,
    limit: Duration,
) -> anyhow::Result<()> {
    let failed = Code::BadRequest.with(format!("the set-up command {command:.200?} failed"));
    let Defaults { env, user, cwd } = defaults.clone();
    let exec = Exec { command, env, user, cwd, timeout: Some(limit), ..Exec::default() };
    finish(guest, exec, limit).await.context(failed)
}

/// A guest's first command fills about 2 MiB of the kernel's caches. If the template has run one, its clones share those pages.
/// The profile is not run, since what it starts or writes would be in every clone. A root need not have this shell.
pub async fn warm_caches(guest: &Endpoint, limit: Duration) {
    // This touches what Debian's login shell does.
    let script = "cat /etc/profile /etc/profile.d/* ~/.profile ~/.bashrc >/dev/null; id -u; mesg n";
    let (program, env) =
        (["/bin/bash", "-c", script].map(Into::into).into(), [("LANG".into(), "C.UTF-8".into())].into());
    let exec = Exec { program, env, is_bare: true, timeout: Some(limit), ..Exec::default() };
    let _ = finish(guest, exec, limit).await;
}

async fn finish(guest: &Endpoint, exec: Exec, limit: Duration) -> anyhow::Result<()> {
    let id = Id::random().to_string();
    let start = Start { id: id.clone(), exec, is_awaited: true, is_tethered: true, ..Start::default() };
    guest.ask(Operation::Process(ProcessRequest::Start(start.into())), Duration::ZERO).await?;
    let from = Position { offset: 0, follow: true, is_owner: true };
    let (mut outputs, mut kept) = (pin!(guest.output(id, from, Some(limit)).await?.1), VecDeque::new());
    while let Some(output) = outputs.try_next().await? {
        match output {
            Output::Stdout(bytes) | Output::Stderr(bytes) => {
                kept.extend(bytes);
                kept.drain(..kept.len().saturating_sub(LAST_WORDS));
            }
            Output::Exited(exit) if exit.timed_out => {
                anyhow::bail!("it ran past timeouts.boot; put a server in the background with &")
            }
            Output::Exited(exit) if exit.exit_code != 0 => {
                let output = String::from_utf8_lossy(kept.make_contiguous());
                let why = exit.explanation().map(|why| format!(" ({why})")).unwrap_or_default();
                anyhow::bail!("it exited with status {}{why}: {}", exit.exit_code, output.trim_end())
            }
            Output::Started { .. } | Output::Dropped(_) | Output::Exited(_) => {}
        }
    }
    Ok(())
}

/// Starts the default contexts that E2B has, so that no sandbox waits for them. Only Python's must be there.
pub async fn start_kernels(guest: &Endpoint, defaults: &Defaults, limit: Duration) -> anyhow::Result<()> {
    for language in ["python", "javascript"] {
        let (context, Defaults { env, user, cwd }) = (CodeContext::default_for(language), defaults.clone());
        let start = context.start(1, Exec { env, user, cwd, ..Exec::default() });
        let (id, ask) = (start.id.clone(), |request| guest.ask(Operation::Process(request), Duration::ZERO));
        ask(ProcessRequest::Start(start.into())).await?;
        let outputs =
            guest.output(id.clone(), Position { follow: true, ..Position::default() }, Some(limit)).await?.1;
        match context.await_ready(outputs.err_into()).await {
            Err(error) if language != "python" && Coded::from(&error).code == Code::NotSupported => {
                ask(ProcessRequest::Act(id, ProcessAction::Remove)).await?;
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

/// The guest refuses a call that names a user whom it does not have.
pub async fn has_e2b_user(guest: &Endpoint) -> bool {
    let path = Name::Text(E2B_HOME.into());
    let request = FileRequest {
        action: FileAction::Stat,
        path,
        user: Some(E2B_USER.into()),
        cwd: None,
        is_limited: false,
    };
    guest.file(request, None).await.is_ok()
}
