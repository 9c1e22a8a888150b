//! All that torpor knows of the `cape` command: its verbs, flags, replies and exit codes.

use std::{fmt, io, path::Path};

use fs_err as fs;
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use torpor_protocol::Env;
use torpor_system::{blocking, durable, error::Code, fault, output::tame};

use super::{
    order::Order,
    process::{self, Finished, Running},
    settings::{Account, Settings},
    token::Token,
};

const FINAL_STATES: [&str; 6] = ["COMPLETED", "FAILED", "CANCELLED", "EXPIRED", "LOST", "INFEASIBLE"];
/// Of one output, in a message.
const QUOTED_BYTES: usize = 2000;

pub struct Cli<'a> {
    pub settings: &'a Settings,
    pub controller_url: &'a str,
}

/// `req-` and six or more digits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RequestId(String);

/// A state that torpor has not heard of counts as live.
#[derive(Clone, Debug, PartialEq)]
pub struct State(String);

pub struct Job<'a> {
    pub account: &'a Account,
    pub order: &'a Order,
    pub session_key: &'a str,
    pub launch: Launch,
}

/// What a node is to run.
pub struct Launch {
    pub binds: Vec<Bind>,
    pub env: Env,
    pub argv: Vec<String>,
}

pub struct Bind {
    pub from: String,
    pub to: &'static str,
    pub writable: bool,
}

/// What became of a [`Cli::run`] whose result is not to hand.
pub enum Harvest {
    NotSubmitted,
    Submitted(RequestId),
    Unknown,
}

struct Reply<'a> {
    verb: &'static str,
    finished: Finished,
    token: Token,
    settings: &'a Settings,
}

impl Cli<'_> {
    /// Submits a request. The command prints into the new file `receipt`, and so can finish after the
    /// daemon has gone. That file is left for [`Self::harvest`] unless the request was refused.
    pub async fn run(&self, job: Job<'_>, receipt: &Path) -> anyhow::Result<RequestId> {
        let (mut command, token) = self.command("run", None).await?;
        self.describe(&job, &mut command);
        let started = tokio::task::block_in_place(|| {
            let file = fs::File::options().read(true).write(true).create_new(true).open(receipt)?;
            durable::sync_parent(receipt)?;
            Running::start(&mut command, Some(file.into_file()))
        });
        let running = started.inspect_err(|_| drop(fs::remove_file(receipt))).map_err(cannot_start)?;
        let _ = fault::step("cape.spawned");
        let reply = self.reply("run", running, token).await?;
        let (status, printed) = (reply.finished.status, &reply.finished.stdout);
        let key = job.session_key;
        match (status.and_then(|status| status.code()), printed_id(&format!("{printed}\n"))) {
            (Some(0), Some(id)) => Ok(id),
            (_, Some(_)) => Err(reply.error("")),
            (Some(1..), None) => {
                fs::remove_file(receipt)?;
                let certain = reply.code() == Some(2) || matches!(reply.http_status(), Some(400..500));
                Err(reply.error(&if certain { String::new() } else { format!(" (session key {key})") }))
            }
            (_, None) => Err(reply.error(&format!("; CAPE may hold a request with the session key {key}"))),
        }
    }

    /// Reads the receipt of a [`Self::run`], this daemon's or an earlier one's.
    pub async fn harvest(&self, receipt: &Path) -> Harvest {
        if let Ok(false) = receipt.try_exists() {
            return Harvest::NotSubmitted;
        }
        process::retry_while_held_writers(receipt, self.settings.call_timeout).await;
        let printed = std::fs::File::open(receipt).and_then(|file| process::tail(&file));
        printed_id(&printed.unwrap_or_default()).map(Harvest::Submitted).unwrap_or_else(|| {
            // Whatever it printed instead is of no use, and could hold the token.
            let _ = fs::write(receipt, "");
            Harvest::Unknown
        })
    }

    /// Gives nothing if the controller does not know the request.
    pub async fn status(&self, id: &RequestId) -> anyhow::Result<Option<State>> {
        self.call("status", id, &[]).await?.state(id)
    }

    /// The end of what the workload printed, which is nothing until it has exited.
    pub async fn logs(&self, id: &RequestId) -> anyhow::Result<String> {
        let reply = self.call("logs", id, &[]).await?;
        if reply.code() != Some(0) {
            return Err(reply.error(""));
        }
        let Finished { stdout, stderr, .. } = &reply.finished;
        Ok([stdout, stderr].map(|text| reply.quote(text)).join("\n").trim().into())
    }

    /// After success the request is not live: it was cancelled, had ended, or is unknown.
    pub async fn cancel(&self, id: &RequestId, reason: &'static str) -> anyhow::Result<()> {
        let reply = self.call("cancel", id, &["--reason", reason]).await?;
        if reply.code() == Some(0) || reply.http_status() == Some(404) {
            Ok(())
        } else {
            Err(reply.error(""))
        }
    }

    /// Tries the command, the controller and the token, and changes nothing.
    pub async fn ping(&self) -> anyhow::Result<()> {
        self.status(&RequestId("req-000000".into())).await.map(drop)
    }

    fn describe(&self, Job { account, order, session_key, launch }: &Job, command: &mut Command) {
        let settings = self.settings;
        let seconds = settings.max_duration.as_millis().div_ceil(1000);
        let options = [
            ("--pool", Some(account.pool.clone())),
            ("--user", Some(account.user.clone())),
            ("--task-id", Some(order.task_id.as_deref().unwrap_or(session_key).into())),
            ("--image", order.image.clone()),
            ("--gpus", Some(order.gpus.to_string())),
            ("--cpu-cores", order.cpu_cores.map(|cores| cores.to_string())),
            ("--memory-gb", order.memory_gib.map(|gib| gib.to_string())),
            ("--isolation-policy", Some(settings.isolation_policy.clone())),
            ("--runtime-adapter", settings.runtime_adapter.clone()),
            ("--max-duration-seconds", Some(seconds.to_string())),
            ("--session-key", Some((*session_key).into())),
        ];
        for (flag, value) in options {
            value.inspect(|value| option(command, flag, value));
        }
        for Bind { from, to, writable } in &launch.binds {
            option(command, "--bind", &format!("{from}:{to}:{}", if *writable { "rw" } else { "ro" }));
        }
        settings.binds.iter().for_each(|bind| option(command, "--bind", bind));
        launch.env.iter().for_each(|(name, value)| option(command, "--env", &format!("{name}={value}")));
        command.arg("--").args(&launch.argv);
    }

    async fn call(&self, verb: &'static str, id: &RequestId, more: &[&str]) -> anyhow::Result<Reply<'_>> {
        let (mut command, token) = self.command(verb, Some(id)).await?;
        self.reply(verb, Running::start(command.args(more), None).map_err(cannot_start)?, token).await
    }

    async fn command(&self, verb: &str, id: Option<&RequestId>) -> anyhow::Result<(Command, Token)> {
        let settings = self.settings.clone();
        // Either may be on a network file system.
        let (binary, token) =
            blocking(move || anyhow::Ok((settings.binary()?, Token::read(&settings)?))).await?;
        let mut command = Command::new(binary);
        // It is a Python program, which would lose an id that it had printed if it were then killed.
        command.env("PYTHONUNBUFFERED", "1").env_remove(super::settings::TOKEN_VARIABLE);
        command.arg(verb).args(id.map(|id| &id.0));
        option(&mut command, "--controller-url", self.controller_url);
        option(&mut command, "--token", token.expose());
        Ok((command, token))
    }

    async fn reply(&self, verb: &'static str, running: Running, token: Token) -> anyhow::Result<Reply<'_>> {
        let finished = running.finish(self.settings.call_timeout).await?;
        Ok(Reply { verb, finished, token, settings: self.settings })
    }
}

impl Reply<'_> {
    fn code(&self) -> Option<i32> {
        self.finished.status?.code()
    }

    fn state(&self, id: &RequestId) -> anyhow::Result<Option<State>> {
        #[derive(Deserialize)]
        struct Status {
            state: String,
            request_id: String,
        }
        let is_word = |text: &str| {
            (1..=40).contains(&text.len())
                && text.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_')
        };
        // serde would take an array for a struct's fields in order.
        let is_object = self.finished.stdout.trim_start().starts_with('{');
        match (self.code(), serde_json::from_str(&self.finished.stdout)) {
            (Some(0), Ok(Status { state, request_id }))
                if is_object && request_id == id.0 && is_word(&state) =>
            {
                Ok(Some(State(state)))
            }
            _ if self.http_status() == Some(404) => Ok(None),
            _ => Err(self.error("")),
        }
    }

    fn http_status(&self) -> Option<u64> {
        let status = |line| serde_json::from_str::<serde_json::Value>(line).ok()?.get("status")?.as_u64();
        self.finished.stderr.lines().find_map(status).filter(|_| self.code() == Some(1))
    }

    /// The one way from the command's output into a message.
    fn quote(&self, output: &str) -> String {
        let text = self.token.redact(output.trim());
        let cut = text.ceil_char_boundary(text.len().saturating_sub(QUOTED_BYTES));
        let lines: Vec<_> = text[cut..].lines().map(tame).collect();
        format!("{}{}", if cut == 0 { "" } else { "..." }, lines.join("\n"))
    }

    fn error(&self, addition: &str) -> anyhow::Error {
        let Finished { status, stdout, stderr } = &self.finished;
        let what = match status {
            None => {
                let limit = humantime::format_duration(self.settings.call_timeout);
                format!("did not finish within {limit}, and was killed")
            }
            Some(status) if status.success() => format!("gave an unexpected reply: {:?}", self.quote(stdout)),
            Some(status) => format!("failed ({status}): {}", self.quote(stderr)),
        };
        Code::CapeFailed.error(format!("`cape {}` {what}{addition}", self.verb))
    }
}

/// The command's parser would take a separate value that starts with a dash for another flag.
fn option(command: &mut Command, flag: &str, value: &str) {
    match value.starts_with('-') {
        true => command.arg(format!("{flag}={value}")),
        false => command.args([flag, value]),
    };
}

fn cannot_start(cause: io::Error) -> anyhow::Error {
    anyhow::Error::from(cause).context(Code::CapeUnavailable.with("cannot start cape"))
}

/// Only a whole line counts. Part of an id, or one in a sentence, could be somebody else's request.
fn printed_id(output: &str) -> Option<RequestId> {
    let lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(str::trim);
    let mut ids = lines.filter(|line| {
        let digits = line.strip_prefix("req-").unwrap_or_default();
        (6..=32).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_digit())
    });
    ids.next().filter(|_| ids.next().is_none()).map(|id| RequestId(id.into()))
}

impl State {
    pub fn is_final(&self) -> bool {
        FINAL_STATES.contains(&self.0.as_str())
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, os::unix::process::ExitStatusExt, process::ExitStatus};

    use proptest::prelude::*;
    use torpor_fuzz::{config, mutated};

    use super::*;

    const TOKEN: &str = "s3cr3t-t0ken";

    /// Gives `check` the reply of a command that ended so.
    fn with_reply<T>(code: i32, stdout: &[u8], stderr: &[u8], check: impl FnOnce(Reply) -> T) -> T {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(TOKEN.as_bytes()).unwrap();
        let settings = &serde_json::from_value(serde_json::json!({ "token_file": file.path() })).unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        let finished = Finished { status: Some(ExitStatus::from_raw(code << 8)), stdout, stderr };
        check(Reply { verb: "status", finished, token: Token::read(settings).unwrap(), settings })
    }

    #[test]
    fn an_id_is_one_whole_line() {
        let id = |output| printed_id(output).map(|id| id.0);
        assert_eq!(id("a warning\r\nreq-1234567\r\n\n").as_deref(), Some("req-1234567"));
        for doubtful in ["req-123456", "req-12345\n", "behind req-123456\n", "req-123456\nreq-123457\n"] {
            assert_eq!(id(doubtful), None, "{doubtful:?}");
        }
    }

    #[test]
    fn a_status_is_an_object() {
        let id = RequestId("req-000123".into());
        assert!(with_reply(0, br#"["LOST", "req-000123"]"#, b"", |reply| reply.state(&id)).is_err());
    }

    #[test]
    fn quoted_output_keeps_its_lines_and_no_other_control_character() {
        assert_eq!(with_reply(1, b"", b"", |reply| reply.quote("a\x1b[2J\r\nb\rc")), "a\\u{1b}[2J\nb\\rc");
    }

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn fuzz_a_printed_id(output in mutated(&["req-000123\n", "warning: behind req-000122\r\nreq-000123\r\n"])) {
            let output = String::from_utf8_lossy(&output);
            let Some(RequestId(id)) = printed_id(&output) else { return Ok(()) };
            prop_assert!(id.strip_prefix("req-").unwrap().chars().all(|c| c.is_ascii_digit()));
            let (whole_lines, _) = output.rsplit_once('\n').unwrap();
            prop_assert_eq!(whole_lines.lines().filter(|line| line.trim() == id).count(), 1);
        }

        #[test]
        fn fuzz_a_status(
            code in 0..3,
            stdout in mutated(&[r#"{"request_id": "req-000123", "state": "RUNNING"}"#, TOKEN]),
            stderr in mutated(&[r#"{"status": 404, "error": "unknown"}"#, &format!("Traceback:\n  bad token {TOKEN}\n")]),
        ) {
            match with_reply(code, &stdout, &stderr, |reply| reply.state(&RequestId("req-000123".into()))) {
                Ok(Some(State(state))) => {
                    let said: serde_json::Value = serde_json::from_str(&String::from_utf8_lossy(&stdout)).unwrap();
                    prop_assert!(code == 0 && said["request_id"] == "req-000123" && said["state"] == state, "{}", said);
                }
                Ok(None) => prop_assert!(code == 1 && String::from_utf8_lossy(&stderr).contains("404")),
                Err(error) => {
                    let message = error.to_string();
                    prop_assert!(!message.contains(TOKEN) && message.len() < 8 * QUOTED_BYTES);
                    prop_assert!(!message.contains(|c: char| c.is_control() && c != '\n'), "{:?}", message);
                }
            }
        }
    }
}
