//! Templates from container images. What reached the root is read back from its ext4 image.

mod layout;
pub mod names;

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command};

use serde_json::{Value, json};

use self::layout::{
    FOREIGN, OURS, configuration, digest, layer, unzipped, write_blob, write_image, write_index, write_layout,
};
use crate::fixture::{Host, Reply, Tier, names, stdout};

tiers!(qemu, real: [an_image_made_by_real_tools_runs_with_its_settings_and_a_warm_server]);

/// The stand-in boots no kernel, and cannot restore an ext4 disk, but it saves a template.
fn build(host: &Host, more: Value) -> Reply {
    let mut recipe = json!({ "name": "image", "kernel": host.path("torpor.toml"), "image": host.path("layout"), "memory": "32M", "disk": "16M", "replace": true });
    recipe.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    host.post("/v1/templates", recipe)
}

fn root_of(host: &Host, template: &Value) -> std::path::PathBuf {
    let dir = host.state.join("templates").join(template["id"].as_str().unwrap());
    if dir.exists() { crate::fixture::Stored::of(&dir).root() } else { dir }
}

fn debugfs(host: &Host, template: &Value, request: &str) -> String {
    let root = root_of(host, template);
    stdout(Command::new("/sbin/debugfs").args(["-R", request]).arg(root).output().unwrap())
}

#[test]
fn layers_whiteouts_and_links_are_applied_inside_the_root() {
    let host = Host::plain();
    let outside = host.path("outside");
    fs::create_dir(&outside).unwrap();
    let (absolute, climbing) =
        (format!("-> {}", outside.display()), format!("-> ../../../../../../..{}", outside.display()));
    let lower = layer(&[
        ("usr/bin", "dir"),
        ("bin", "-> /usr/bin"),
        ("app/gone", "old"),
        ("app/kept", "old"),
        ("app/becomes-file/child", "old"),
        ("app/opaque/sub/old", "old"),
        ("absolute", &absolute),
        ("climbing", &climbing),
    ]);
    let upper = layer(&[
        ("bin/tool", "through a link"),
        ("app/.wh.gone", ""),
        ("app/becomes-file", "file"),
        ("app/twin", "=> app/kept"),
        ("app/opaque/sub/new", "new"),
        ("app/opaque/.wh..wh..opq", ""),
        ("absolute/a", "contained"),
        ("climbing/b", "contained"),
    ]);
    write_layout(&host.path("layout"), OURS, &[lower, upper]);
    stdout(
        Command::new("tar")
            .args(["-czf", "layout.tgz", "-C", "layout", "."])
            .current_dir(host.path(""))
            .output()
            .unwrap(),
    );

    for image in ["layout", "layout.tgz"] {
        let template =
            build(&host, json!({ "image": host.path(image), "setup": ["test $FROM = the=image"] }))
                .expect(201);
        let list = |dir: &str| {
            let listing = debugfs(&host, &template, &format!("ls -p {dir}"));
            let mut names: Vec<_> = listing
                .lines()
                .filter_map(|line| line.split('/').nth(5))
                .filter(|name| !name.starts_with('.') || name.starts_with(".wh"))
                .collect();
            names.sort_unstable();
            names.join(" ")
        };
        assert_eq!(
            [list("/app"), list("/app/opaque/sub"), list(outside.to_str().unwrap())],
            ["becomes-file kept opaque twin", "new", "a b"]
        );
        assert_eq!(debugfs(&host, &template, "cat /usr/bin/tool"), "through a link");
        let twin = debugfs(&host, &template, "stat /app/twin");
        assert!(twin.contains("Links: 2") && twin.contains("User:  1234"), "{twin}");
    }
    assert_eq!(names(&outside), [""; 0]);
}

#[test]
fn a_bad_image_says_why_and_leaves_nothing() {
    let host = Host::plain();
    let good = || layer(&[("bin", "dir")]);
    for (architecture, upper, more, words) in [
        (OURS, layer(&[("../escape", "x")]), json!({}), "leads outside the root"),
        (OURS, layer(&[("stolen", "=> /etc/hostname")]), json!({}), "stolen"),
        (OURS, layer(&[("loop", "-> loop"), ("loop/x", "x")]), json!({}), "loop of symlinks"),
        (OURS, layer(&[(".wh...", "")]), json!({}), "whiteout of nothing"),
        (FOREIGN, good(), json!({}), FOREIGN),
        (OURS, good(), json!({ "tag": "v9" }), "no image tagged \"v9\""),
        (OURS, good(), json!({ "image": host.path("faults") }), "takes --root"),
        (OURS, good(), json!({ "setup": ["echo sorry >&2; exit 4"] }), "status 4: sorry"),
    ] {
        write_layout(&host.path("layout"), architecture, &[good(), upper]);
        build(&host, more).refused(400, "bad_request", words);
    }
    let blob = host.path("layout/blobs/sha256").join(digest(&good()));
    fs::write(blob, layer(&[("bin", "altered")])).unwrap();
    build(&host, json!({})).refused(400, "bad_request", "does not match its digest");
    assert_eq!(names(&host.state.join("templates")).len(), 1);
}

#[test]
fn an_index_gives_its_first_image_that_is_present_and_runs_here() {
    let host = Host::plain();
    let dir = host.path("layout");
    let entry = |dir: &Path, architecture, variant| {
        let mut entry = write_image(dir, architecture, &[layer(&[("bin/which", variant)])]);
        entry["platform"] = json!({ "os": "linux", "architecture": architecture, "variant": variant });
        entry
    };
    let absent = host.path("elsewhere");
    let entries = [(&absent, FOREIGN, "v8"), (&absent, OURS, "v4"), (&dir, OURS, "v2"), (&dir, OURS, "v1")];
    let index =
        json!({ "manifests": entries.map(|(dir, architecture, variant)| entry(dir, architecture, variant)) });
    write_index(&dir, &write_blob(&dir, "index.v1+json", index.to_string().as_bytes()));
    assert_eq!(debugfs(&host, &build(&host, json!({})).expect(201), "cat /bin/which"), "v2");
}

#[test]
fn an_older_docker_save_is_held_to_its_diff_ids() {
    let host = Host::plain();
    let (dir, good) = (host.path("layout"), layer(&[("bin/file", "good")]));
    fs::create_dir_all(dir.join("one")).unwrap();
    fs::write(dir.join("config.json"), configuration(OURS, std::slice::from_ref(&good))).unwrap();
    let manifest = json!([{ "Config": "config.json", "Layers": ["one/layer.tar"] }]);
    fs::write(dir.join("manifest.json"), manifest.to_string()).unwrap();
    fs::write(dir.join("one/layer.tar"), unzipped(&layer(&[("bin/file", "evil")]))).unwrap();
    build(&host, json!({})).refused(400, "bad_request", "diff_ids");
    fs::write(dir.join("one/layer.tar"), unzipped(&good)).unwrap();
    build(&host, json!({})).expect(201);
}

#[test]
fn templates_from_one_image_share_its_root() {
    let host = Host::plain();
    let built = |name, contents| {
        write_layout(&host.path("layout"), OURS, &[layer(&[("bin/file", contents)])]);
        build(&host, json!({ "name": name })).expect(201)
    };
    let templates = [built("one", "same"), built("two", "same"), built("three", "other")];
    let links =
        || templates.each_ref().map(|it| fs::metadata(root_of(&host, it)).map_or(0, |root| root.nlink()));
    assert_eq!(links(), [2, 2, 1]);
    stdout(host.cli(&["template", "rm", "one"]));
    assert_eq!((links(), &*debugfs(&host, &templates[1], "cat /bin/file")), ([0, 1, 1], "same"));
    stdout(host.cli(&["fsck", "--state-dir", "state"]));
}

#[test]
fn a_sparse_file_keeps_its_name_and_bytes() {
    let host = Host::plain();
    let fill = "mkdir bin; for n in $(seq 0 40); do echo $n | dd of=bin/holes bs=64K seek=$n; done; truncate -s 3M bin/holes";
    let run = |script: &str| {
        stdout(Command::new("sh").args(["-c", script]).current_dir(host.path("")).output().unwrap())
    };
    run(fill);
    for format in ["gnu", "oldgnu", "posix"] {
        run(&format!("tar --sparse --format={format} -cf root.tar bin"));
        let template = build(&host, json!({ "image": null, "root": host.path("root.tar") })).expect(201);
        assert!(debugfs(&host, &template, "cat /bin/holes") == run("cat bin/holes"), "{format}");
    }
}

#[test]
fn a_crowded_directory_is_packed_whole() {
    let host = Host::plain();
    let (root, crowd) = (host.path("root"), host.path("root/srv/crowd"));
    for dir in [root.join("bin"), crowd.join("below")] {
        fs::create_dir_all(dir).unwrap();
    }
    let mut expected =
        Vec::from_iter((0..5000).map(|number| format!("file-{number}{}", "x".repeat(number % 40))));
    expected.iter().for_each(|name| fs::write(crowd.join(name), name).unwrap());
    fs::hard_link(crowd.join("file-0"), crowd.join("below/twin")).unwrap();
    expected.extend([".", "..", "below"].map(String::from));
    expected.sort();
    stdout(Command::new("tar").args(["-cf", "../root.tar", "."]).current_dir(&root).output().unwrap());
    for source in [root.clone(), host.path("root.tar")] {
        let template = build(&host, json!({ "image": null, "root": source })).expect(201);
        let listed = |dir| {
            let lines = debugfs(&host, &template, &format!("ls -p {dir}"));
            let entries = lines.lines().filter(|line| !line.starts_with("/0/"));
            let mut names =
                Vec::from_iter(entries.filter_map(|line| line.split('/').nth(5)).map(String::from));
            names.sort();
            names
        };
        assert!(listed("/srv/crowd") == expected);
        assert!(!listed("/").iter().any(|name| name.starts_with(".torpor")));
        assert_eq!(debugfs(&host, &template, "cat /srv/crowd/below/../file-4960"), "file-4960");
        assert_eq!(debugfs(&host, &template, "cat /srv/crowd/below/twin"), "file-0");
        stdout(Command::new("/sbin/e2fsck").arg("-fn").arg(root_of(&host, &template)).output().unwrap());
    }
    assert_eq!(names(&crowd).len(), 5001);
}

#[test]
fn a_build_says_what_it_leaves_out() {
    let (host, mut archive) = (Host::plain(), tar::Builder::new(Vec::new()));
    let attributes = [("SCHILY.xattr.com.apple.provenance", &b"x"[..]), ("SCHILY.xattr.user.kept", b"yes")];
    archive.append_pax_extensions(attributes).unwrap();
    for (path, kind) in [("bin", tar::EntryType::Directory), ("bin/node", tar::EntryType::Char)] {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(kind);
        header.set_size(0);
        archive.append_data(&mut header, path, &[][..]).unwrap();
    }
    fs::write(host.path("root.tar"), archive.into_inner().unwrap()).unwrap();
    let template = build(&host, json!({ "image": null, "root": host.path("root.tar") })).expect(201);
    let notes = template["notes"].to_string();
    assert!(notes.contains("com.apple.provenance") && notes.contains("bin/node"), "{notes}");
    assert!(debugfs(&host, &template, "ea_list /bin").contains(r#"user.kept (3) = "yes""#));
}

/// `make_images` in `scripts/lib/guests.sh` makes the two archives with umoci and skopeo.
fn an_image_made_by_real_tools_runs_with_its_settings_and_a_warm_server(tier: Tier) {
    let [kernel, _] = Tier::linux();
    let host = Host::stopped(tier, "");
    host.start();
    for (name, entrypoint) in [("oci", true), ("docker.tar", false)] {
        let image = Path::new(&std::env::var("TORPOR_TEST_IMAGES").unwrap()).join(name);
        let ready = "until wget -qO- http://127.0.0.1:8080/; do sleep 0.1; done";
        let setup = [if entrypoint { ready } else { "httpd -p 127.0.0.1:8080 -h /srv" }];
        let recipe = json!({
            "name": name, "kernel": kernel, "image": image, "memory": "192M", "setup": setup, "entrypoint": entrypoint,
        });
        let built = host.post("/v1/templates", recipe).expect(201).to_string();
        assert_eq!(
            built.contains("httpd -f -p 127.0.0.1:8080") && built.contains("--entrypoint"),
            !entrypoint
        );
        let sandbox = host.create_with(json!({ "template": name }));
        assert_eq!(
            sandbox.run("echo $(id -u) $PWD $GREETING $(ls /srv) $(stat -c %u /srv/index.html)"),
            "1000 /srv hello index.html 1000"
        );
        sandbox.pause();
        assert_eq!(sandbox.run("wget -qO- http://127.0.0.1:8080/"), "warm");
    }
}
