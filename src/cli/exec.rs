//! `torpor exec` and `torpor shell`.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::bail;
use axum::body::Body;
use clap::error::ErrorKind;
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::Method;
use tokio_util::io::ReaderStream;
use torpor_protocol::{DATA_BYTES, ProcessInfo};
use torpor_system::output;

use super::{
    Context,
    attach::{Remote, pass_on, status, terminal_size},
    pair, seconds,
    select::resolve,
};
use crate::api::wire::{ExecLine, ExecReply, ExecRequest, StartRequest};

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the command's: 124 after a timeout, and 125 if torpor itself failed."
)]
pub struct Exec {
    /// Kill the command after this long
    #[arg(short, long, value_name = "TIME", value_parser = seconds)]
    timeout: Option<f64>,
    /// Run in the named session, a shell that keeps its directory, variables, functions and jobs between commands
    #[arg(short, long, value_name = "NAME")]
    session: Option<String>,
    /// Run the command in the background, and print its id for `torpor process`
    #[arg(short, long)]
    detach: bool,
    /// Give the command a terminal. Ctrl-] detaches, and leaves the command running
    #[arg(long, conflicts_with_all = ["session", "no_stdin"])]
    tty: bool,
    /// Send standard input to the command even if it is a terminal. With --detach, keep the command's input open
    #[arg(short, long)]
    interactive: bool,
    /// Do not read standard input. --json implies this
    #[arg(short, long, conflicts_with = "interactive")]
    no_stdin: bool,
    #[command(flatten)]
    place: Shell,
    /// A single argument is run by the shell. Several arguments are a program and its arguments, which are quoted for
    /// the shell
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(clap::Args)]
pub struct Shell {
    /// The directory to run in [default: the image's, or else the user's home]
    #[arg(short = 'w', long, visible_alias = "workdir", value_name = "DIR")]
    cwd: Option<String>,
    /// An environment variable for this command
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Who to run as [default: the image's user, or else root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    id: String,
}

/// People type what docker takes.
pub fn explain(error: clap::Error) -> clap::Error {
    let mut words = std::env::args_os().skip_while(|word| word != "exec");
    if !error.use_stderr() || !words.any(|word| word == "-it" || word == "-ti") {
        return error;
    }
    let message =
        "here -t is the timeout. For a terminal use `torpor exec --tty ID COMMAND`, or `torpor shell ID`\n";
    clap::Error::raw(ErrorKind::ArgumentConflict, message)
}

impl Shell {
    pub async fn run(self, context: &Context) -> anyhow::Result<ExitCode> {
        let command = vec![r#"exec "$SHELL" -i"#.into()];
        let (detach, interactive, no_stdin) = (false, false, false);
        Exec { timeout: None, session: None, detach, tty: true, interactive, no_stdin, place: self, command }
            .run(context)
            .await
    }
}

impl Exec {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<ExitCode> {
        if *json && !self.detach && (self.interactive || self.tty) {
            clap::Error::raw(
                ErrorKind::ArgumentConflict,
                "--json cannot be used with --interactive or a terminal\n",
            )
            .exit();
        }
        let Shell { cwd, env, user, id } = self.place;
        let id = resolve(client, &id).await?;
        let command = match self.command.as_slice() {
            [text] => text.clone(),
            words => shlex::try_join(words.iter().map(String::as_str))?,
        }
        .into();
        let (env, timeout_s, session) = (Some(env.into_iter().collect()), self.timeout, self.session);
        if self.detach || self.tty {
            let (stdin, terminal, awaited) = (self.interactive, self.tty.then(terminal_size), !self.detach);
            let request =
                StartRequest { command, timeout_s, cwd, env, user, session, stdin, terminal, awaited };
            let started: ProcessInfo =
                client.post(&format!("/v1/sandboxes/{id}/processes"), &request).await?;
            match (self.detach, json) {
                (false, _) => return Remote::new(client, &id, &started.id).attach(0, true, true).await,
                (true, true) => output::json(&started)?,
                (true, false) => output::line(&started.id)?,
            }
            return Ok(ExitCode::SUCCESS);
        }
        let (path, request) =
            (format!("/v1/sandboxes/{id}/exec"), ExecRequest { command, timeout_s, cwd, env, user, session });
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
