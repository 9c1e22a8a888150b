//! Templates from Dockerfiles, and templates in other sizes.

mod differential;
mod network;
mod sizes;

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output, Stdio},
};

use serde_json::json;

use crate::fixture::{Host, Sandbox, Tier, provided, refused, stdout, until};

tiers!(qemu, real: [a_build_is_cached_by_step_and_leaves_nothing_when_it_fails]);

impl Host {
    /// A daemon whose only template is `base`, which has BusyBox and the account `app`.
    fn with_busybox(tier: Tier, config: &str) -> Self {
        let host = Self::stopped(tier, config);
        host.start();
        host.build_base(&[]);
        host
    }

    fn build_base(&self, options: &[&str]) {
        let ([kernel, _], root) = (Tier::linux(), self.busybox_root());
        let arguments = [
            "template",
            "build",
            "base",
            "--kernel",
            &kernel,
            "--root",
            root.to_str().unwrap(),
            "--memory",
            "160M",
        ];
        stdout(self.cli(&[&arguments, options].concat()));
    }

    fn busybox_root(&self) -> PathBuf {
        let script = r"mkdir -p root/bin root/etc root/root root/tmp root/usr/lib; cd root; chmod 1777 tmp; ln -sfn usr/lib lib
            cp $0 bin/busybox; for name in $($0 --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done
            printf 'root:x:0:0::/root:/bin/sh\napp:x:1500:1600::/home/app:/bin/sh\n' >etc/passwd
            printf 'root:x:0:\napp:x:1600:\nstaff:x:50:app\n' >etc/group";
        self.shell(&["-ec", script, &provided("TORPOR_TEST_BUSYBOX")]);
        self.path("root")
    }

    #[track_caller]
    fn shell(&self, arguments: &[&str]) -> String {
        stdout(Command::new("sh").args(arguments).current_dir(self.path("")).output().unwrap())
    }

    /// The command that builds this Dockerfile in the directory `context`.
    fn builder(&self, name: &str, dockerfile: impl AsRef<[u8]>, options: &[&str]) -> Command {
        let dir = self.path("context");
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("Dockerfile"), dockerfile).unwrap();
        let mut command =
            self.command(&[&["template", "build", name, dir.to_str().unwrap()], options].concat());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn build(&self, name: &str, dockerfile: impl AsRef<[u8]>, options: &[&str]) -> Output {
        self.builder(name, dockerfile, options).output().unwrap()
    }

    fn create_from(&self, template: &str) -> Sandbox<'_> {
        self.create_with(json!({ "template": template }))
    }

    /// Every file is sound, and once the cache is emptied every directory is a listed template's.
    #[track_caller]
    fn check_and_prune(&self) {
        stdout(self.cli(&["fsck", "--state-dir", self.state.to_str().unwrap()]));
        stdout(self.cli(&["template", "prune"]));
        self.assert_no_leaks();
    }
}

/// What a build that has succeeded said.
#[track_caller]
fn progress(output: Output) -> String {
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{said}");
    said
}

fn a_build_is_cached_by_step_and_leaves_nothing_when_it_fails(tier: Tier) {
    let host = Host::with_busybox(tier, "");
    host.shell(&["-ec", "mkdir -p context/src; cd context; echo one >src/a; echo no >src/secret; echo src/secret >.dockerignore"]);
    let first = "FROM base AS tools\nARG WORD\nRUN (sleep 1000 &); head -c 9000000 /dev/urandom >/large; echo ran-$WORD | tee /word\n\
                 FROM base\nCOPY --from=tools --chown=app /large /word /opt/\nUSER app\nWORKDIR /app\nCOPY src .\nENV GREETING=hello\n";
    let options = ["--build-arg", "WORD=once", "--replace"];

    // Two builds at once run each step once.
    let dockerfile = format!("{first}RUN echo first >last");
    let mut both = [(); 2].map(|()| host.builder("task", &dockerfile, &options));
    let said = both
        .each_mut()
        .map(|build| build.spawn().unwrap())
        .map(|build| progress(build.wait_with_output().unwrap()))
        .concat();
    assert_eq!(
        [said.matches("  ran-once").count(), said.matches("making the template").count()],
        [1, 1],
        "{said}"
    );

    let said = progress(host.build("task", format!("{first}RUN <<END\necho second >last\nEND"), &options));
    assert_eq!(said.matches("(cached)").count(), 4, "{said}");
    let sandbox = host.create_from("task");
    assert_eq!(
        sandbox.run("echo $GREETING $(id -un) $PWD $(ls) $(cat a last /opt/word) $(stat -c '%U %s' /opt/large); ! pidof sleep"),
        "hello app /app a last one second ran-once app 9000000"
    );
    let used: u64 = sandbox.run("df -k / | awk 'END { print $3 }'").parse().unwrap();
    assert!(used < 1024, "its disk has {used} KiB on it, though its files should be in its root");
    sandbox.kill();

    // The cache outlives the daemon, and a file's contents count for it.
    host.crash_and_restart();
    fs::write(host.path("context/src/a"), "two").unwrap();
    let failed = host.build("broken", format!("{first}RUN cat a; exit 3"), &options);
    refused(&failed, 1, "line 10: RUN cat a; exit 3 failed: it exited with status 3");
    refused(&failed, 1, "WORKDIR /app (cached)\ntorpor: line 8: COPY src .\n");
    refused(&failed, 1, "\n  two\n");
    refused(
        &host.build("broken", "FROM base\nCOPY src/secret /", &[]),
        1,
        "line 2: COPY src/secret / failed: there is no src/secret",
    );
    refused(&host.build("broken", "FROM base\nCOPY ../torpor.toml /", &[]), 1, "there is no ../torpor.toml");

    // A small Dockerfile cannot stand for unbounded work, and no client can start a sandbox from the cache.
    host.shell(&["-ec", "mkdir context/loop; for name in $(seq 100); do ln -s . context/loop/$name; done"]);
    refused(&host.build("broken", "FROM base\nCOPY loop/*/*/*/*/* /x/", &[]), 1, "200000 names");
    let many = format!("FROM base\nENV A={}\nCOPY {} /x/", "a".repeat(100_000), "$A ".repeat(50_000));
    refused(&host.build("broken", many, &[]), 1, "limit of 2 MiB");
    for id in crate::fixture::names(&host.state.join("templates")) {
        let is_listed = host.get("/v1/templates").to_string().contains(&id);
        assert_eq!(host.cli(&["template", "inspect", &id]).status.success(), is_listed);
    }

    // A client that leaves ends its build.
    let mut endless = host.builder("broken", "FROM base\nRUN sleep 1000", &[]).spawn().unwrap();
    until("its sandbox runs", || host.sandboxes().len() == 1);
    endless.kill().and_then(|()| endless.wait()).unwrap();
    until("its sandbox is gone", || host.sandboxes().is_empty());
    assert_eq!(host.get("/v1/templates").as_array().unwrap().len(), 2);
    until("its files are gone", || crate::fixture::names(&host.state.join("builds")).is_empty());
    host.check_and_prune();
    assert_eq!(host.create_from("task").run("cat last"), "second");
}

#[test]
fn what_a_dockerfile_cannot_do_is_refused_by_name_and_line() {
    let host = Host::plain();
    let utf16 = Vec::from_iter("\u{feff}FROM base".encode_utf16().flat_map(u16::to_le_bytes));
    for (dockerfile, words) in [
        (&b"FROM base\n\nONBUILD RUN true"[..], "line 3: torpor does not support ONBUILD"),
        (
            b"\xef\xbb\xbfFROM base\r\nRUN \\\r\n true\r\nRUN --mount=type=secret,id=a true\r\n",
            "line 4: torpor does not support RUN --mount",
        ),
        (b"FROM base\nCOPY --parents a b", "line 2: torpor does not support COPY --parents"),
        (b"FROM base\nRNU true", "line 2"),
        (b"RUN true", "FROM"),
        (b"", "FROM"),
        ("FROM base\n".repeat(65).as_bytes(), "limit of 64 stages"),
        (("FROM base\n".to_owned() + &"RUN a\n".repeat(1000)).as_bytes(), "limit of 1000 instructions"),
        (&utf16, "is not UTF-8 text"),
        (&vec![b'#'; 2 << 20], "limit of 1 MiB"),
        (b"FROM default\nRUN true", "the stand-in would run its steps on the host"),
    ] {
        refused(&host.build("task", dockerfile, &[]), 1, words);
    }
    refused(&host.build("a/b", "FROM base", &[]), 1, "not a usable name");
    refused(&host.cli(&["template", "build", "task", "."]), 1, "has no Dockerfile");
    refused(&host.cli(&["template", "build", "task", "--target", "a"]), 2, "DIR");
    host.send("POST", "/v1/builds", r#"{"name": "task", "dockerfile": "FROM a\nONBUILD RUN b"}"#).refused(
        400,
        "bad_request",
        "line 2",
    );
}
