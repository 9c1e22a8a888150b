//! The program that runs code cells in a guest: a few modules of Python, which the daemon sends as it starts one.
//!
//! Each code context is a detached process, so its state lasts as any other's does, and the daemon keeps none.

use std::pin::pin;

use futures_util::{Stream, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use torpor_protocol::{Env, Exec, ProcessInfo, Start};
use torpor_system::error::Code;

use super::Output;

const COMMAND: &str =
    r#"exec "$(command -v python3 || echo python)" -c 'import os; exec(os.environ.pop("TORPOR_KERNEL"))'"#;
/// Each imports only those before it.
const MODULES: [(&str, &str); 5] = [
    ("torpor_events", include_str!("torpor_events.py")),
    ("torpor_python", include_str!("torpor_python.py")),
    ("torpor_plain", include_str!("torpor_plain.py")),
    ("torpor_jupyter", include_str!("torpor_jupyter.py")),
    ("torpor_context", include_str!("torpor_context.py")),
];
const READY: &[u8] = b"\nready.";
const NO_SUCH_LANGUAGE: i32 = 69;
/// How much of what a kernel printed as it failed to start is in the error.
const LAST_WORDS: usize = 1000;

/// A language's default context has the language's name for its id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CodeContext {
    pub id: String,
    pub language: String,
    pub cwd: Option<String>,
}

impl CodeContext {
    pub fn default_for(language: &str) -> Self {
        Self { id: language.into(), language: language.into(), cwd: None }
    }

    /// The context that a process is a kernel of, and which of its kernels that is.
    pub fn of(process: &ProcessInfo) -> Option<(Self, u32)> {
        let (id, number) = process.id.rsplit_once('-').filter(|_| process.command == COMMAND)?;
        // A stored guest's kernel may have no label.
        let labelled = process.label.as_deref().and_then(|label| serde_json::from_str(label).ok());
        Some((labelled.unwrap_or(Self::default_for(id)), number.parse().ok()?))
    }

    /// How to start the context's kernel of this number. `exec` has its user, directory and variables.
    pub fn start(&self, number: u32, mut exec: Exec) -> Start {
        exec.env.extend(Env::from([
            ("TORPOR_KERNEL".into(), include_str!("load.py").into()),
            ("TORPOR_MODULES".into(), json!(MODULES).to_string()),
            ("TORPOR_LANGUAGE".into(), self.language.clone()),
        ]));
        Start {
            id: format!("{}-{number}", self.id),
            exec: Exec { command: COMMAND.into(), stdin: true, ..exec },
            label: Some(json!(self).to_string()),
            ..Start::default()
        }
    }

    /// Reads a new kernel's output until it can take cells.
    pub async fn await_ready(
        &self,
        outputs: impl Stream<Item = anyhow::Result<Output>>,
    ) -> anyhow::Result<()> {
        let (mut outputs, mut printed) = (pin!(outputs), Vec::new());
        while let Some(output) = outputs.try_next().await? {
            match output {
                Output::Stdout(bytes) | Output::Stderr(bytes) => {
                    printed.extend(bytes);
                    if printed.windows(READY.len()).any(|window| window == READY) {
                        return Ok(());
                    }
                    printed.drain(..printed.len().saturating_sub(LAST_WORDS));
                }
                Output::Exited(exit) if exit.exit_code == 127 => {
                    return Err(Code::NotSupported
                        .error("the sandbox has no Python; build its template with python3"));
                }
                Output::Exited(exit) if exit.exit_code == NO_SUCH_LANGUAGE => {
                    return Err(Code::NotSupported.error(format!(
                        "the sandbox has no Jupyter kernel for {}; install one, with jupyter_client",
                        self.language
                    )));
                }
                Output::Exited(_) | Output::Started { .. } | Output::Dropped(_) => {}
            }
        }
        let words = String::from_utf8_lossy(&printed);
        Err(Code::BadRequest.error(format!(
            "the kernel for {} did not start: {}",
            self.language,
            words.trim()
        )))
    }
}
