//! Requests for a guest's commands and files.

use serde::{Deserialize, Serialize};
use torpor_protocol::{Env, Exec, Exit, InSession, LONGEST_ARGUMENT, Start};
use torpor_system::error::{Code, Coded};
use utoipa::{IntoParams, ToSchema};

use super::seconds;

/// All of a program's arguments and variables must fit in 2 MiB.
const LONGEST_COMMAND: usize = 1280 << 10;
/// For a request that has a command. JSON's escapes may double that, and it must still fit in one message to the guest.
pub const LARGEST_EXEC: usize = 3 << 20;
const LARGEST_ENV: usize = 256 << 10;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected text, or a list of arguments")]
pub enum CommandLine {
    /// For a login shell.
    Text(String),
    /// A program and its arguments, which run with no shell. If the program cannot start, the error has an `errno`.
    Arguments(Vec<String>),
}

impl Default for CommandLine {
    fn default() -> Self {
        Self::Text(String::new())
    }
}

impl From<String> for CommandLine {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    pub command: CommandLine,
    /// After this many seconds the command is killed, with all that it started. 0 is never, as is the default.
    pub timeout_s: Option<f64>,
    /// If relative, from the user's home. The default is the image's working directory, or else that home.
    pub cwd: Option<String>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Env>,
    /// `USER` or `USER:GROUP`, by name or number. The default is the image's user, or else root.
    pub user: Option<String>,
    /// Runs it in the shell of this name, which is opened at its first use and keeps its state. There `cwd` and
    /// `env` act as `cd` and `export` would. Up to 64 letters, digits, `.`, `_` and `-`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ExecReply {
    #[serde(flatten)]
    pub exit: Exit,
    /// Present if it ran out of time, memory or disk. It names the setting to change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explanation: Option<String>,
    /// Bytes that are not UTF-8 become U+FFFD.
    pub stdout: String,
    pub stderr: String,
    /// Whether stdout or stderr was cut short. That happens at 8 MiB, or sooner if the daemon's buffer for output is
    /// full.
    pub truncated: bool,
}

/// One line of a streamed exec's reply. The last is `exit` or `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExecLine {
    Started {
        pid: u32,
    },
    /// Base64.
    Stdout(String),
    /// Base64.
    Stderr(String),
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
pub struct FileQuery {
    /// In the guest. If relative, from the image's working directory, or else the user's home. It need not be UTF-8.
    pub path: String,
    /// The call has this user's rights, and the user owns what it creates. With none it has root's rights, and the
    /// owner is the sandbox's default user.
    pub user: Option<String>,
    /// The permission bits, in octal. For a special file its type too, as in 10644 for a FIFO.
    pub mode: Option<String>,
    /// For a rename, the new path. For a symlink or a hard link, what it leads to.
    pub to: Option<String>,
    /// For a device, its number.
    pub device: Option<u64>,
    /// For attributes: the modification time, in seconds since 1970.
    pub modified: Option<i64>,
    /// For attributes: the nanoseconds of the modification time.
    pub modified_nanos: Option<u32>,
    /// For attributes: the value of `security.capability`, in hex.
    pub capabilities: Option<String>,
}

impl TryFrom<ExecRequest> for Start {
    type Error = Coded;

    fn try_from(request: ExecRequest) -> Result<Self, Coded> {
        let ExecRequest { command, timeout_s, cwd, env, user, session } = request;
        let (command, program) = command.into_parts(session.is_some())?;
        for (field, text) in [("cwd", cwd.as_ref()), ("user", user.as_ref())] {
            text.map_or(Ok(()), |text| check_argument(field, text))?;
        }
        let timeout = timeout_s.map(|timeout| seconds("timeout_s", timeout)).transpose()?;
        let timeout = timeout.filter(|timeout| !timeout.is_zero());
        let exec = Exec { command, program, user, cwd, env: check_env(env)?, timeout, ..Exec::default() };
        session.as_deref().map_or(Ok(()), check_session)?;
        let session = session.map(|name| InSession {
            name,
            user: exec.user.clone(),
            cwd: exec.cwd.clone(),
            env: exec.env.clone(),
        });
        Ok(Self { exec, session, ..Self::default() })
    }
}

impl CommandLine {
    /// Gives [`Exec::command`] and [`Exec::program`]. A session's shell takes only text.
    fn into_parts(self, is_for_session: bool) -> Result<(String, Vec<String>), Coded> {
        let (text, program) = match self {
            Self::Text(text) => (text, Vec::new()),
            Self::Arguments(words) if words.is_empty() => {
                return Err(Code::BadRequest.with("command may not be an empty list"));
            }
            Self::Arguments(words) => {
                words.iter().try_for_each(|word| check_argument("an argument", word))?;
                (shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default(), words)
            }
        };
        if text.len() > LONGEST_COMMAND {
            return Err(Code::TooLarge
                .with("command is longer than the limit of 1.25 MiB; copy it in as a file instead"));
        }
        check_no_nul("command", &text)?;
        if program.is_empty() || is_for_session {
            return Ok((text, Vec::new()));
        }
        // The text is then only for listings.
        Ok((text[..text.floor_char_boundary(4096)].into(), program))
    }
}

pub fn check_session(name: &str) -> Result<(), Coded> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain && (1..=64).contains(&name.len()) && !name.starts_with('.') {
        return Ok(());
    }
    Err(Code::BadRequest.with(format!(
        "{name:.80?} cannot name a session; use up to 64 letters, digits, `.`, `_` and `-`, with no dot first"
    )))
}

fn check_argument(field: &str, text: &str) -> Result<(), Coded> {
    if text.len() > LONGEST_ARGUMENT {
        Err(Code::TooLarge
            .with(format!("{field} is longer than the limit of 127 KiB; copy it in as a file instead")))
    } else {
        check_no_nul(field, text)
    }
}

fn check_no_nul(field: &str, text: &str) -> Result<(), Coded> {
    if text.contains('\0') {
        Err(Code::BadRequest.with(format!("{field} holds a NUL character, which no program can be given")))
    } else {
        Ok(())
    }
}

pub(super) fn check_env(env: Option<Env>) -> Result<Env, Coded> {
    let env = env.unwrap_or_default();
    for (name, value) in &env {
        if name.is_empty() || name.contains('=') {
            return Err(Code::BadRequest.with(format!("{name:.80?} cannot be a variable's name")));
        }
        check_argument(&format!("the variable {name:.80?}"), &format!("{name}={value}"))?;
    }
    if env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > LARGEST_ENV {
        return Err(Code::TooLarge.with("env is larger than the limit of 256 KiB"));
    }
    Ok(env)
}
