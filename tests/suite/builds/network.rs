//! What a build may reach: by its steps, by `ADD`, and for its image.

use std::{fs, os::unix::process::CommandExt};

use super::progress;
use crate::{
    fixture::{Host, Tier, refused},
    gateway::world::in_world,
    images::names::{credentials, registry},
};

tiers!(qemu, real: [a_build_reaches_only_what_a_guest_may]);

fn a_build_reaches_only_what_a_guest_may(tier: Tier) {
    in_world(|world| {
        let (mut host, [kernel, _]) = (Host::stopped(tier, ""), Tier::linux());
        host.busybox_root();
        host.shell(&["-ec", "tar -C root -czf layer ."]);
        let (_registry, image) = registry(&host, fs::read(host.path("layer")).unwrap());
        fs::write(host.path("auth.json"), credentials(&image)).unwrap();
        for (name, path) in [("REGISTRY_AUTH_FILE", "auth.json"), ("TORPOR_CACHE_DIR", "cache")] {
            host.env.push((name.into(), host.path(path).to_str().unwrap().into()));
        }
        host.start();
        let host = world.trusted_by(host);
        fs::write(world.dir.path().join("data"), "public").unwrap();
        let options = ["--kernel", &kernel, "--memory", "160M", "--deny", "other.example.org"];
        let build =
            |name, steps: &str| host.build(name, format!("FROM {image}:v1\nUSER root\n{steps}"), &options);

        progress(build(
            "task",
            "ADD https://a.example.org/files/data /added/\nRUN wget -qO /fetched http://b.example.org/files/data",
        ));
        assert_eq!(
            host.create_from("task").run("cat /added/data /fetched; echo $FROM; ! wget -qT1 b.example.org"),
            "publicpublicthe=image"
        );
        for (step, words) in [
            ("RUN wget -q http://other.example.org/", "403"),
            ("RUN wget -q http://169.254.169.254/", "403"),
            ("ADD http://169.254.169.254/a /", "private address"),
            ("ADD http://127.0.0.1/files/data /", "private address"),
            ("ADD http://a.example.org/redirect /", "deny list"),
            ("ADD http://a.example.org/files/none /", "404"),
            ("ADD --checksum=sha256:00 http://a.example.org/files/data /", "another checksum"),
        ] {
            refused(&build("broken", step), 1, words);
        }

        // A client who is not an operator gets none of the host's files or registries, and cannot replace an operator's template.
        host.shell(&[
            "-ec",
            "chmod 755 . context; chmod 666 torpor.sock; cp $0 client",
            crate::fixture::TORPOR,
        ]);
        let as_client = |name, options: &[&str]| {
            let operators = host.builder(name, format!("FROM {image}:v1"), options);
            let mut command = std::process::Command::new(host.path("client"));
            command.args(operators.get_args()).env("TORPOR_SOCKET", &host.socket).uid(65534).output().unwrap()
        };
        refused(&as_client("theirs", &["--kernel", &kernel]), 1, "may name a kernel");
        refused(&as_client("theirs", &[]), 1, "unless build.registries lists it");
        refused(&as_client("task", &["--replace"]), 1, "an operator built");
        host.configure(&format!("[build]\nregistries = ['{}']", image.split('/').next().unwrap()));
        host.crash_and_restart();
        refused(&as_client("theirs", &[]), 1, "authentication required");
        host.check_and_prune();
    });
}
