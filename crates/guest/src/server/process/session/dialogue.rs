//! What the agent says to a session's shell, and how it hears each status.
//!
//! The shell is interactive, since only then does an error or an interrupt end the command and not the shell.
//! It is sent nothing but the agent's own lines. A command is a file that it sources, with FIFOs for its
//! streams, so no text can leave it waiting for more, and no output can be taken for a status.

use std::{fmt::Write, io, os::fd::OwnedFd, path::Path};

use futures_util::StreamExt;
use tokio::{io::AsyncWriteExt, net::unix::pipe};
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};
use torpor_common::random;

use crate::server::{
    relay,
    shell::{PREAMBLE, has_bash},
};

const OPENING: &str = "unset HISTFILE MAILCHECK TMOUT";
/// Job control needs no terminal. Without `execfail`, a failed `exec` in a sourced file would end the shell.
const BASH_OPENING: &str = "set -m +H +o history; shopt -s execfail";
/// After a syntax error inside `$(`, bash 5.2 corrupts its heap at the next quote that it reads. Another syntax
/// error, with no quote before it, resets its parser.
const RESET: &str = r"\command eval \) 2>/dev/null && :";

pub struct Dialogue {
    commands: pipe::Sender,
    reports: FramedRead<pipe::Receiver, AnyDelimiterCodec>,
    /// The directory of the session's files, quoted for the shell.
    dir: String,
    has_bash: bool,
    /// Lines for the shell to run before the next command.
    pending: String,
    /// The sandbox in which the shell's generator was last seeded.
    seeded_in: Option<String>,
    /// What the next command finds in `$?`.
    pub status: i32,
}

impl Dialogue {
    pub fn new(commands: OwnedFd, reports: OwnedFd, dir: &Path, sandbox: Option<String>) -> io::Result<Self> {
        let lines = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), 1 << 16);
        let has_bash = has_bash();
        Ok(Self {
            commands: relay::writer(commands)?,
            reports: FramedRead::new(relay::reader(reports)?, lines),
            dir: quote(&dir.to_string_lossy())?,
            has_bash,
            pending: format!("{PREAMBLE}{OPENING}\n{}\n", if has_bash { BASH_OPENING } else { "" }),
            seeded_in: sandbox,
            status: 0,
        })
    }

    /// Has the shell source the file `command`. Once it has opened its input, gives the token that ends it.
    pub async fn begin(&mut self, has_input: bool, sandbox: Option<String>) -> String {
        if self.seeded_in != sandbox {
            // Copies of one shell would all give the same numbers.
            let _ = writeln!(self.pending, "RANDOM={}", u32::from_ne_bytes(random()));
            self.seeded_in = sandbox;
        }
        let (Self { dir, status, .. }, begun, over) = (&*self, new_token(), new_token());
        let stdin = if has_input { format!("{dir}/in") } else { "/dev/null".into() };
        // A shell takes a child that did not die of SIGINT to have handled it, and goes on. A trap runs after the
        // child. This one notes the user's own traps before it takes one of them away.
        let on_interrupt =
            quote(&format!(r"\trap >>{dir}/traps; \trap - INT; \kill -INT $$")).unwrap_or_default();
        let last_status = if *status == 0 { String::new() } else { format!(r"(\exit {status}) && :;") };
        // Under `set -e`, `&& :` keeps the file's last status from ending the shell. Bash would then ignore `set -e`
        // inside the file too, unless the `.` is hidden behind `builtin`.
        let source = if self.has_bash { r"\builtin ." } else { r"\." };
        let (has_begun, is_over) = (report(&begun), report(&over));
        // Some errors drop the rest of their line, so the last report is there twice.
        let text = format!(
            "{}{{ \\trap {on_interrupt} URG; {has_begun}; {last_status} \
             {source} {dir}/command >{dir}/out 2>{dir}/err && :; }} <{stdin}; {is_over}; {RESET}\n{is_over}\n",
            self.pending
        );
        self.pending.clear();
        let _ = self.commands.write_all(text.as_bytes()).await;
        self.hear(&begun).await;
        over
    }

    /// Waits until a shell that was interrupted is back at its prompt.
    pub async fn regain(&mut self) {
        let restore_traps = format!("\\command . {0}/traps; : >|{0}/traps\n", self.dir);
        if !self.pending.contains(&restore_traps) {
            self.pending += &restore_traps;
        }
        // An interrupt may make the shell drop the input that it has read.
        let token = new_token();
        let _ = self.commands.write_all(format!("\n{}\n", report(&token)).as_bytes()).await;
        self.hear(&token).await;
    }

    /// Gives the status in the [`report`] that has this token. Never returns if the shell has gone.
    pub async fn hear(&mut self, token: &str) -> i32 {
        // A profile or a trap may print too. After an overlong line the stream has a gap, and goes on.
        let mut has_erred = false;
        loop {
            match self.reports.next().await {
                Some(Ok(text)) => {
                    let status =
                        String::from_utf8_lossy(&text).split_once(token).map(|(_, rest)| rest.trim().parse());
                    if let Some(Ok(status)) = status {
                        return status;
                    }
                }
                Some(Err(_)) => has_erred = true,
                None if std::mem::take(&mut has_erred) => {}
                None => std::future::pending().await,
            }
        }
    }
}

/// A command that prints the token and `$?`.
fn new_token() -> String {
    hex::encode(random::<8>())
}

fn report(token: &str) -> String {
    format!(r"\command echo {token} $?")
}

pub fn quote(text: &str) -> io::Result<String> {
    shlex::try_quote(text).map(Into::into).map_err(io::Error::other)
}
