//! What belongs to the guest: sessions, detached processes and terminals.

mod detached;
mod lasting;
mod like_bash;
mod sessions;
mod terminals;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::fixture::{Reply, Sandbox, eventually};

pub struct Process<'a> {
    sandbox: Sandbox<'a>,
    id: String,
}

impl<'a> Sandbox<'a> {
    #[track_caller]
    fn start(&self, request: Value) -> Process<'a> {
        self.process(self.post("/processes", request).expect(201)["id"].as_str().unwrap())
    }

    fn process(&self, id: &str) -> Process<'a> {
        Process { sandbox: self.clone(), id: id.into() }
    }

    /// The exit code, and the two streams.
    #[track_caller]
    fn in_session(&self, name: &str, command: &str) -> (i64, String, String) {
        let reply = self.exec(json!({ "command": command, "session": name }));
        let text = |name: &str| reply[name].as_str().unwrap().to_owned();
        (reply["exit_code"].as_i64().unwrap(), text("stdout"), text("stderr"))
    }
}

impl Process<'_> {
    fn send(&self, method: &str, rest: &str, body: impl Into<bytes::Bytes>) -> Reply {
        self.sandbox.host.send(method, &self.sandbox.route(&format!("/processes/{}{rest}", self.id)), body)
    }

    #[track_caller]
    fn type_in(&self, text: &str) {
        self.send("POST", "/input", text.to_owned()).expect(204);
    }

    fn lines(&self, query: &str) -> Vec<Value> {
        let reply = self.send("GET", &format!("/output?{query}"), "");
        assert_eq!(reply.status, 200, "{}", reply.text());
        reply.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits until its output has `words`.
    #[track_caller]
    fn shows(&self, words: &str) -> String {
        eventually(words, || Some(text(&self.lines(""), "stdout")).filter(|text| text.contains(words)))
    }

    #[track_caller]
    fn wait(&self) -> Value {
        self.send("POST", "/wait", "").expect(200)["exit"].take()
    }
}

fn text(lines: &[Value], stream: &str) -> String {
    let pieces = lines.iter().filter_map(|line| line[stream]["base64"].as_str());
    String::from_utf8(pieces.flat_map(|piece| BASE64_STANDARD.decode(piece).unwrap()).collect()).unwrap()
}
