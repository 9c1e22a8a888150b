//! `torpor exec`.

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::bail;
use axum::body::Body;
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::Method;
use tokio_util::io::ReaderStream;

use super::{Context, pair, seconds, select::resolve};
use crate::{
    api::wire::{ExecLine, ExecReply, ExecRequest},
    guest::protocol::{DATA_BYTES, Exit},
    host::output,
};

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the command's: 124 after a timeout, and 125 if torpor itself failed."
)]
pub struct Exec {
    /// Kill the command after this long
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<f64>,
    /// The directory to run in [default: the image's, or else the user's home]
    #[arg(short = 'w', long, visible_alias = "workdir", value_name = "DIR")]
    cwd: Option<String>,
    /// A variable for this command
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Who to run as [default: the image's user, or else root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Pass standard input on even if it is a terminal
    #[arg(short, long, conflicts_with = "json")]
    interactive: bool,
    /// Do not read standard input; --json never does
    #[arg(short, long, conflicts_with = "interactive")]
    no_stdin: bool,
    id: String,
    /// One argument is shell text. Several are a program and its arguments, each passed as it is
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Exec {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<ExitCode> {
        let path = format!("/v1/sandboxes/{}/exec", resolve(client, &self.id).await?);
        let command = match self.command.as_slice() {
            [text] => text.clone(),
            words => shlex::try_join(words.iter().map(String::as_str))?,
        };
        let env = Some(self.env.into_iter().collect());
        let request = ExecRequest { command, timeout_s: self.timeout, cwd: self.cwd, env, user: self.user };
        if *json {
            let reply: ExecReply = client.post(&path, &request).await?;
            return output::json(&reply).map(|()| status(reply.exit));
        }

        let mut body = stream::iter([Ok((serde_json::to_string(&request)? + "\n").into())]).boxed();
        if self.interactive || !(self.no_stdin || io::stdin().is_terminal()) {
            body = body.chain(ReaderStream::with_capacity(tokio::io::stdin(), DATA_BYTES)).boxed();
        }
        let mut lines =
            client.send(Method::POST, &format!("{path}/stream"), Body::from_stream(body)).await?.lines();
        while let Some(line) = lines.try_next().await? {
            match line {
                ExecLine::Started { .. } => {}
                ExecLine::Stdout(base64) => pass_on(&base64, io::stdout())?,
                ExecLine::Stderr(base64) => pass_on(&base64, io::stderr())?,
                ExecLine::Exit { exit, explanation } => {
                    explanation.into_iter().for_each(output::note);
                    return Ok(status(exit));
                }
                ExecLine::Error(error) => return Err(error.into()),
            }
        }
        bail!("lost the daemon before the command ended")
    }
}

fn pass_on(base64: &str, mut to: impl Write) -> anyhow::Result<()> {
    to.write_all(&BASE64_STANDARD.decode(base64)?)?;
    Ok(to.flush()?)
}

fn status(exit: Exit) -> ExitCode {
    u8::try_from(exit.exit_code).unwrap_or(u8::MAX).into()
}
