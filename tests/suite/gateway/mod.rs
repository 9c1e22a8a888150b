//! The gateway, between guests and scripted servers.

mod branches;
mod clients;
mod commands;
mod models;
mod readme;
mod rules;
mod secrets;
mod sleep;
pub mod world;

use std::{
    io::Write,
    process::{Child, Stdio},
};

use serde_json::{Value, json};

use crate::fixture::{Host, Sandbox, stdout};

const KEY: &str = "sk-live-4f9a1c77e2b05d38";
/// A command that calls the sandbox's model with the body `$1`, and prints the reply.
const ASK: &str = r#"ask() { curl -sSN -H "Authorization: Bearer $OPENAI_API_KEY" -d "$1" "$OPENAI_BASE_URL/chat/completions"; }"#;

impl Host {
    /// Runs a command that reads a key from its standard input.
    #[track_caller]
    fn add_with_key(&self, arguments: &[&str], key: &str) {
        let mut command = self.command(&[arguments, &["--key-file", "-"]].concat());
        let child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        writeln!(child.stdin.as_ref().unwrap(), "{key}").unwrap();
        assert_eq!(stdout(child.wait_with_output().unwrap()), "");
    }

    /// Adds the model `gpt`, and makes a sandbox that may call it.
    #[track_caller]
    fn create_with_gpt(&self, url: &str, options: &[&str]) -> Sandbox<'_> {
        self.add_with_key(&["model", "add", "gpt", "--url", url], KEY);
        self.create_by_cli(&[&["--model", "gpt"], options].concat())
    }

    #[track_caller]
    fn create_by_cli(&self, options: &[&str]) -> Sandbox<'_> {
        self.sandbox(&json!({ "id": stdout(self.cli(&[&["create"], options].concat())).trim() }))
    }
}

impl Sandbox<'_> {
    /// Runs a command for a client that waits for it. It may use `ask`.
    fn begin(&self, command: &str) -> Child {
        let mut exec = self.host.command(&["exec", &self.id, &format!("{ASK}\n{command}")]);
        exec.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// All that curl prints, its errors included.
    #[track_caller]
    fn curl(&self, arguments: &str) -> String {
        self.run(&format!("curl -sS {arguments} 2>&1; :"))
    }

    #[track_caller]
    fn set_gateway(&self, changes: Value) -> Value {
        self.host.send("PUT", &self.route("/gateway"), changes.to_string()).expect(200)
    }

    #[track_caller]
    fn calls(&self) -> Vec<Value> {
        serde_json::from_str(&stdout(self.host.cli(&["calls", &self.id, "--json"]))).unwrap()
    }
}

#[track_caller]
fn finish(command: Child) -> String {
    stdout(command.wait_with_output().unwrap())
}

#[track_caller]
fn has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in {text:.2000}");
}
