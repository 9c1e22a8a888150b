//! Set-up commands, whose effects every clone starts with.

use std::{collections::VecDeque, pin::pin, time::Duration};

use anyhow::Context;
use futures_util::TryStreamExt;

use super::Defaults;
use crate::{
    guest::{Endpoint, Output, protocol::Exec},
    host::error::Code,
};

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
    let ran = async {
        let (mut outputs, mut kept) = (pin!(guest.exec(exec, None).await?), VecDeque::new());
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
    };
    ran.await.context(failed)
}
