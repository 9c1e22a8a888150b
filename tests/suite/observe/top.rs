//! `torpor top`, through a pipe and in a terminal.

use std::process::Command;

use serde_json::json;

use super::{alone, bare};
use crate::{
    fixture::{Host, TORPOR, eventually, stdout},
    vmm::Vmm,
};

#[test]
fn without_a_terminal_it_prints_one_interval() {
    if !alone() {
        return;
    }
    let host = Host::plain();
    let (_small, large) = (Vmm::start(&host, "empty.sock"), host.create());
    let rows = host.printed(&["top", "-i", "10ms", "--sort", "rss"]);
    assert_eq!((&rows[0]["sandbox_id"], &rows[1]["state"]), (&json!(large.id), &json!("empty")));
    assert!(rows[0]["cpu_percent"].as_f64().unwrap() >= 0.0);
    let table = stdout(host.cli(&["top", "-i", "10ms", "--sort", "pid"]));
    assert!(table.starts_with("PID") && table.lines().nth(2).unwrap().contains(&large.id), "{table}");
}

#[test]
fn in_a_terminal_it_sorts_selects_and_fits_any_size() {
    if !alone() {
        return;
    }
    let host = bare();
    let vmms = ["a", "b"].map(|name| Vmm::start(&host, name));
    let tmux = |arguments: &[&str]| {
        let mut command = Command::new("tmux");
        command.args(["-u", "-f", "/dev/null", "-S"]).arg(host.path("tmux")).args(arguments);
        stdout(command.env("LC_ALL", "C.UTF-8").output().unwrap())
    };
    let shows = |words: &str| {
        eventually(words, || Some(tmux(&["capture-pane", "-p"])).filter(|screen| screen.contains(words)))
    };
    let pids = |screen: String| {
        let rows = screen.lines().filter(|line| line.contains("stand-in"));
        Vec::from_iter(rows.map(|row| row.split_whitespace().next().unwrap().parse::<i32>().unwrap()))
    };
    let script = r#""$0" top -i 50ms --sort pid; echo "left with $?"; read"#;
    tmux(&["new-session", "-d", "-x", "170", "-y", "30", "bash", "-c", script, TORPOR]);
    assert_eq!(pids(shows("Esc graph all")), [vmms[0].pid(), vmms[1].pid()]);
    tmux(&["send-keys", "r", "Down"]);
    assert_eq!(pids(shows(&format!("CPU of {} ", vmms[1].pid()))), [vmms[1].pid(), vmms[0].pid()]);
    tmux(&["send-keys", "Left"]);
    assert!(shows("TIME▲").contains("CPU HISTORY"));

    tmux(&["resize-window", "-x", "2", "-y", "2"]);
    tmux(&["resize-window", "-x", "40", "-y", "10"]);
    shows("CPU%        RSS    TIME▲");
    tmux(&["send-keys", "q"]);
    shows("left with 0");
    tmux(&["kill-server"]);
}
