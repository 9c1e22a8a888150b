//! Each Dockerfile in `cases.txt` gives the same files and settings as buildah's build of it.

use std::{fs, process::Command};

use serde_json::Value;

use super::progress;
use crate::fixture::{Host, Tier, stdout, wan::on_own_network};

tiers!(qemu: [dockerfiles_give_what_buildah_gives]);

/// The files that every case may copy.
const CONTEXT: &str = r"mkdir -p context; cd context; mkdir -p src/deep/er empty docs 'with space' keep/in packed/dir
    echo a >a.txt; echo b >b.txt; echo c >c.md; echo x >src/x.py; echo y >src/deep/y.py; echo z >src/deep/er/z.pyc; echo h >src/.hidden
    echo d >docs/d.md; echo r >docs/README.md; echo s >'with space/a b'; echo k >keep/in/k; echo o >keep/out; echo u >naïve
    printf '#!/bin/sh\n' >run.sh; chmod 751 run.sh; chmod 700 src/deep; chmod 640 b.txt; chown 77:88 a.txt src/deep
    ln -s x.py src/link; ln -s /etc/passwd src/absolute; ln -s nowhere src/dangling; ln -s a.txt alias; ln -s src folder
    echo p >packed/dir/p; ln packed/dir/p packed/same; ln -s dir/p packed/soft; chown 33:44 packed/dir/p; cp a.txt packed/dir/s; chmod 4750 packed/dir/s
    tar -C packed -cf plain.tar dir same soft; gzip -k plain.tar; xz -k plain.tar; gzip -k c.md
    printf '# comment\n**/*.pyc\ndocs/*.md\n!docs/README.md\nkeep\n!keep/in\nDockerfile\n' >.dockerignore";
/// It leaves out what a container runtime or the guest agent makes, and the size and links of a directory.
const LIST: &str = r#"cd /; find . -xdev \( -path ./proc -o -path ./sys -o -path ./dev -o -path ./run -o -path ./sbin -o -path './usr/lib/modules*' \
    -o -path './lib/modules*' -o -path ./etc/hosts -o -path ./etc/hostname -o -path ./etc/resolv.conf -o -path ./etc/mtab \) -prune -o -mindepth 1 -print0 |
    xargs -0 sh -c 'for path; do [ -L "$path" ] || [ ! -f "$path" ] || { stat -c "%n %h %s" "$path"; md5sum "$path"; }; done
        stat -c "%N %A %u:%g" "$@"' sh | sort"#;

fn dockerfiles_give_what_buildah_gives(tier: Tier) {
    on_own_network(|| {
        let (host, [kernel, _]) = (Host::with_busybox(tier, ""), Tier::linux());
        let buildah = |arguments: &[&str]| {
            let mut command = Command::new("buildah");
            command
                .args(["--storage-driver", "vfs", "--root"])
                .arg(host.path("store"))
                .arg("--runroot")
                .arg(host.path("run"));
            stdout(
                command
                    .env("BUILDAH_ISOLATION", "chroot")
                    .args(arguments)
                    .current_dir(host.path(""))
                    .output()
                    .unwrap(),
            )
        };
        host.shell(&["-ec", CONTEXT]);
        fs::write(host.path("Base"), "FROM scratch\nCOPY . /").unwrap();
        buildah(&["bud", "-t", "base", "-f", "Base", "root"]);
        let only = std::env::var("TORPOR_TEST_CASE").unwrap_or_default();
        let cases =
            fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/builds/cases.txt")).unwrap();
        let mut differences = Vec::new();
        for case in
            cases.split("\n=== ").skip(1).filter(|case| only.split(',').any(|name| case.starts_with(name)))
        {
            let before = differences.len();
            let (head, text) = case.split_once('\n').unwrap();
            let (name, options) = head.split_once(' ').unwrap_or((head, ""));
            let (options, (ours, theirs)) = (
                Vec::from_iter(options.split_whitespace()),
                text.split_once("\n---\n").unwrap_or((text, text)),
            );
            let said = progress(host.build(
                name,
                ours,
                &[&options[..], &["--kernel", &kernel, "--memory", "160M"]].concat(),
            ));
            fs::write(host.path("context/Dockerfile"), theirs).unwrap();
            buildah(&[&["bud", "--format", "docker", "-t", name], &options[..], &["context"]].concat());

            let image: Value = serde_json::from_str(&buildah(&["inspect", "--type", "image", name])).unwrap();
            let config = &image["Docker"]["config"];
            let words =
                |key: &str| config[key].as_array().into_iter().flatten().map(|word| word.as_str().unwrap());
            let (container, sandbox) = (buildah(&["from", name]), host.create_from(name));
            let names = Vec::from_iter(words("Env").map(|pair| pair.split('=').next().unwrap())).join(" ");
            // A variable that is not in the image must not be in the sandbox either.
            let settings =
                format!("id -u; id -g; pwd; for name in {names} ONLY_ARG; do env | grep ^$name=; done; :");
            let run = |options: &[&str], script: &str| {
                buildah(&[&["run"], options, &[container.trim(), "/bin/sh", "-c", script]].concat())
            };
            let start = shlex::try_join(words("Entrypoint").chain(words("Cmd"))).unwrap();
            let cwd = config["WorkingDir"].as_str().filter(|cwd| !cwd.is_empty());
            let exec = |request: Value| sandbox.exec(request)["stdout"].as_str().unwrap().to_owned();
            let found = exec(serde_json::json!({ "command": LIST, "user": "root" }))
                + &exec(serde_json::json!({ "command": settings, "cwd": cwd.is_none().then_some("/") }));
            let wanted = run(&["--user", "0"], LIST) + &run(&[], &settings);
            assert!(wanted.lines().count() > 100, "{wanted}");
            for (label, one, other) in [("only torpor", &found, &wanted), ("only buildah", &wanted, &found)] {
                let extra = one.lines().filter(|line| !other.lines().any(|same| same == *line));
                differences.extend(extra.map(|line| format!("{name}: {label} has {line}")));
            }
            if !(start.is_empty() && !said.contains("entry point")
                || said.contains(&format!("entry point, {start:?}")))
            {
                differences.push(format!("{name}: the entry point should be {start}: {said}"));
            }
            sandbox.kill();
            println!("{name}: {:#?}", &differences[before..]);
        }
        host.check_and_prune();
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    });
}
