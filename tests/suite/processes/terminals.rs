//! `torpor shell` and `exec --tty`, in a real terminal.

use std::process::Command;

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::fixture::{Host, TORPOR, Tier, eventually, refused, signal, stdout};

tiers!(qemu, real: [an_idle_shell_lets_its_sandbox_pause_and_a_key_wakes_it]);

struct Terminal<'a>(&'a Host);

impl<'a> Terminal<'a> {
    /// Runs torpor, and then says how it left and whether the terminal is as it was.
    fn open(host: &'a Host, arguments: &[&str]) -> Self {
        let script =
            r#"was=$(stty -g); "$@"; echo "left with $?"; [ "$was" = "$(stty -g)" ] && echo restored; read"#;
        let start =
            ["new-session", "-d", "-x", "100", "-y", "30", "bash", "-c", script, "-", TORPOR, "--socket"];
        let terminal = Self(host);
        terminal.tmux(&[&start[..], &[host.socket.to_str().unwrap()], arguments].concat());
        terminal
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("tmux");
        command
            .args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.0.path("tmux"))
            .args(arguments)
            .env("LC_ALL", "C.UTF-8");
        command
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        stdout(self.command(arguments).output().unwrap())
    }

    fn enter(&self, line: &str) {
        self.tmux(&["send-keys", line, "Enter"]);
    }

    #[track_caller]
    fn shows(&self, words: &str) {
        eventually(words, || self.tmux(&["capture-pane", "-pJ"]).contains(words).then_some(()));
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        let screen = self.command(&["capture-pane", "-p", ";", "kill-server"]).output().unwrap().stdout;
        if std::thread::panicking() {
            eprintln!("{}", String::from_utf8_lossy(&screen));
        }
    }
}

#[test]
fn a_shell_follows_the_window_takes_ctrl_c_and_outlasts_the_daemon() {
    let host = Host::plain();
    let sandbox = host.create();
    let terminal = Terminal::open(&host, &["shell", &sandbox.id]);
    terminal.enter("stty size; x=41");
    terminal.shows("30 100");
    terminal.tmux(&["resize-window", "-x", "90", "-y", "25"]);
    terminal
        .enter("until stty size | grep ^25; do sleep 0.1; done; sh -c 'echo wait$((1))ng; exec sleep 1000'");
    terminal.shows("25 90\nwait1ng");
    terminal.tmux(&["send-keys", "C-c"]);
    terminal.shows("^C");
    host.stop(SIGTERM);
    terminal.enter("echo is $((x + 1)) $?");
    host.start();
    terminal.shows("is 42 130");
    terminal.enter("exit 3");
    terminal.shows("left with 3\nrestored");
}

#[test]
fn the_terminal_is_restored_however_it_ends() {
    for (how, status) in [("detach", 0), ("signal", 143), ("kill", 125)] {
        let host = Host::plain();
        let sandbox = host.create();
        let terminal = Terminal::open(&host, &["exec", "--tty", &sandbox.id, "tty; cat"]);
        terminal.shows("/dev/pts/");
        match how {
            "detach" => drop(terminal.tmux(&["send-keys", "C-]"])),
            "signal" => {
                let shell = terminal.tmux(&["display-message", "-p", "#{pane_pid}"]).trim().parse().unwrap();
                let children =
                    procfs::process::Process::new(shell).unwrap().task_main_thread().unwrap().children();
                signal(children.unwrap()[0].cast_signed(), SIGTERM);
            }
            _ => sandbox.kill(),
        }
        terminal.shows(&format!("left with {status}\nrestored"));
        if how != "kill" {
            assert_eq!(sandbox.get("/processes")[0]["exit"], json!(null));
        }
    }
}

#[test]
fn dockers_flags_are_explained() {
    let host = Host::plain();
    let sandbox = host.create();
    for flags in ["-it", "-ti"] {
        refused(&host.cli(&["exec", flags, &sandbox.id, "bash"]), 2, "--tty");
    }
    assert_eq!(stdout(host.cli(&["exec", "-it", "60", &sandbox.id, "echo as before"])), "as before\n");
}

fn an_idle_shell_lets_its_sandbox_pause_and_a_key_wakes_it(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let terminal = Terminal::open(&host, &["shell", &sandbox.id]);
    terminal.enter("x=41; echo set $x");
    terminal.shows("set 41");
    let idle = |ttl: u32| {
        host.send("PUT", &sandbox.route("/idle"), json!({ "idle_ttl_s": ttl }).to_string()).expect(200)
    };
    idle(1);
    sandbox.becomes("paused");
    idle(1000);
    host.crash_and_restart();
    assert_eq!(sandbox.state(), "paused");
    terminal.enter("echo is $((x + 1)); exit");
    terminal.shows("is 42");
    terminal.shows("left with 0\nrestored");
}
