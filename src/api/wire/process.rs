//! Requests for processes that outlive them.

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use torpor_protocol::{Env, Exit, ProcessInfo, Start, TerminalSize};
use torpor_system::error::{Code, Coded};
use utoipa::{IntoParams, ToSchema};

use super::{CommandLine, ExecRequest};

/// `command`, `timeout_s`, `cwd`, `env`, `user` and `session` are as in an `ExecRequest`. A timeout counts only the
/// time that the sandbox runs.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StartRequest {
    pub command: CommandLine,
    pub timeout_s: Option<f64>,
    pub cwd: Option<String>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Env>,
    pub user: Option<String>,
    pub session: Option<String>,
    /// Keeps its input open. Otherwise it reads `/dev/null`.
    #[serde(default)]
    pub stdin: bool,
    /// Gives it a terminal of this size for all three streams.
    pub terminal: Option<TerminalSize>,
    /// Set this if you will read the output at once. The guest then drops no output in the first 5 s, and forgets the
    /// process as soon as a reader has received its exit status.
    #[serde(default)]
    pub awaited: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OutputQuery {
    /// A `next_offset` from an earlier read. The default is 0.
    pub offset: Option<u64>,
    /// Goes on until the process exits, and waits out any pause. Following a process that is silent does not keep
    /// the sandbox awake.
    pub follow: Option<bool>,
    /// If false, a paused sandbox is waited for and not woken.
    pub wake: Option<bool>,
}

/// One line of a process's output. The first is `process`. A follower's last is `exit` or `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OutputLine {
    Process(ProcessInfo),
    Stdout {
        base64: String,
        next_offset: u64,
    },
    Stderr {
        base64: String,
        next_offset: u64,
    },
    /// This many bytes of output were dropped before they were read.
    Dropped {
        bytes: u64,
        next_offset: u64,
    },
    Exit {
        #[serde(flatten)]
        exit: Exit,
        /// As in an `ExecReply`.
        #[serde(skip_serializing_if = "Option::is_none")]
        explanation: Option<String>,
    },
    Error(Coded),
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct InputQuery {
    /// Ends the input after these bytes. A terminal gets Ctrl-D.
    pub close: Option<bool>,
    /// Up to 64 bytes. If a request is repeated with the same token, its input is not sent again.
    pub token: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    /// Such as `TERM`, `SIGTERM` or `15`.
    pub signal: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitRequest {
    /// Replies after this many seconds even if it is still running. 0 is never, as is the default.
    pub timeout_s: Option<f64>,
}

impl TryFrom<StartRequest> for Start {
    type Error = Coded;

    fn try_from(request: StartRequest) -> Result<Self, Coded> {
        let StartRequest { command, timeout_s, cwd, env, user, session, stdin, terminal, awaited } = request;
        if session.is_some() && terminal.is_some() {
            return Err(Code::BadRequest.with("a session's commands cannot have a terminal"));
        }
        let mut start = Self::try_from(ExecRequest { command, timeout_s, cwd, env, user, session })?;
        start.exec.stdin = stdin;
        Ok(Self { terminal, is_awaited: awaited, ..start })
    }
}

impl SignalRequest {
    pub fn number(&self) -> Result<i32, Coded> {
        let name = self.signal.trim().to_uppercase();
        let by_name = |_| format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse();
        let signal = name.parse::<i32>().map_or_else(by_name, Signal::try_from);
        let unknown =
            |_| Code::BadRequest.with(format!("{:.40?} is not a signal, such as TERM or 15", self.signal));
        Ok(signal.map_err(unknown)? as i32)
    }
}
