//! Templates from container images. What reached the root is read back from its ext4 image.

use std::{fs, io::Write, path::Path, process::Command};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType;

use crate::fixture::{Host, Reply, Tier, names, stdout};

tiers!(qemu, real: [an_image_made_by_real_tools_runs_with_its_settings_and_a_warm_server]);

/// Each entry is a path and `dir`, `-> TARGET`, `=> TARGET` for a hard link, or a file's contents.
fn layer(entries: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, what) in entries {
        let (kind, link, contents) = match what.split_once(' ') {
            Some(("->", target)) => (EntryType::Symlink, target, ""),
            Some(("=>", target)) => (EntryType::Link, target, ""),
            _ if *what == "dir" => (EntryType::Directory, "", ""),
            _ => (EntryType::Regular, "", *what),
        };
        let mut header = tar::Header::new_ustar();
        // The library's own setters refuse the paths that matter most here.
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_size(contents.len() as u64);
        header.set_mode(0o755);
        header.set_uid(1234);
        header.set_gid(0);
        header.set_cksum();
        archive.append(&header, contents.as_bytes()).unwrap();
    }
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&archive.into_inner().unwrap()).unwrap();
    gzip.finish().unwrap()
}

fn write_layout(dir: &Path, architecture: &str, layers: &[Vec<u8>]) {
    fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
    let blob = |bytes: &[u8]| {
        let digest = hex::encode(Sha256::digest(bytes));
        fs::write(dir.join("blobs/sha256").join(&digest), bytes).unwrap();
        json!({ "digest": format!("sha256:{digest}") })
    };
    let config =
        json!({ "os": "linux", "architecture": architecture, "config": { "Env": ["FROM=the=image"] } });
    let layers: Vec<_> = layers.iter().map(|layer| blob(layer)).collect();
    let manifest = json!({ "config": blob(config.to_string().as_bytes()), "layers": layers });
    fs::write(
        dir.join("index.json"),
        json!({ "manifests": [blob(manifest.to_string().as_bytes())] }).to_string(),
    )
    .unwrap();
}

/// The stand-in boots no kernel, and cannot restore an ext4 disk, but it saves a template.
fn build(host: &Host, more: Value) -> Reply {
    let mut recipe = json!({ "name": "image", "kernel": host.path("torpor.toml"), "image": host.path("layout"), "memory": "32M", "disk": "16M", "replace": true });
    recipe.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    host.post("/v1/templates", recipe)
}

fn debugfs(host: &Host, template: &Value, request: &str) -> String {
    let root = host.state.join("templates").join(template["id"].as_str().unwrap()).join("vm/root.img");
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
    write_layout(&host.path("layout"), "amd64", &[lower, upper]);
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
        assert!(
            twin.contains("Links: 2") && (twin.contains("User:  1234") || !nix::unistd::geteuid().is_root()),
            "{twin}"
        );
    }
    assert_eq!(names(&outside), [""; 0]);
}

#[test]
fn a_bad_image_says_why_and_leaves_nothing() {
    let host = Host::plain();
    let good = || layer(&[("bin", "dir")]);
    for (architecture, upper, more, words) in [
        ("amd64", layer(&[("../escape", "x")]), json!({}), "leads outside the root"),
        ("amd64", layer(&[("stolen", "=> /etc/hostname")]), json!({}), "stolen"),
        ("amd64", layer(&[("loop", "-> loop"), ("loop/x", "x")]), json!({}), "loop of symlinks"),
        ("amd64", layer(&[(".wh...", "")]), json!({}), "whiteout of nothing"),
        ("arm64", good(), json!({}), "arm64"),
        ("amd64", good(), json!({ "tag": "v9" }), "no image tagged \"v9\""),
        ("amd64", good(), json!({ "image": host.path("faults") }), "takes --root"),
        ("amd64", good(), json!({ "setup": ["echo sorry >&2; exit 4"] }), "status 4: sorry"),
    ] {
        write_layout(&host.path("layout"), architecture, &[good(), upper]);
        build(&host, more).refused(400, "bad_request", words);
    }
    let blob = host.path("layout/blobs/sha256").join(hex::encode(Sha256::digest(good())));
    fs::write(blob, layer(&[("bin", "altered")])).unwrap();
    build(&host, json!({})).refused(400, "bad_request", "does not match its digest");
    assert_eq!(names(&host.state.join("templates")).len(), 1);
}

/// `scripts/lab` makes the two archives with umoci and skopeo.
fn an_image_made_by_real_tools_runs_with_its_settings_and_a_warm_server(tier: Tier) {
    let Some([kernel, _]) = Tier::linux() else { return };
    let host = Host::stopped(tier, "");
    host.start();
    for name in ["oci", "docker.tar"] {
        let image = Path::new(&std::env::var("TORPOR_TEST_IMAGES").unwrap()).join(name);
        let setup = ["httpd -p 127.0.0.1:8080 -h /srv"];
        host.post(
            "/v1/templates",
            json!({ "name": name, "kernel": kernel, "image": image, "memory": "192M", "setup": setup }),
        )
        .expect(201);
        let sandbox = host.create_with(json!({ "template": name }));
        assert_eq!(
            sandbox.run("echo $(id -u) $PWD $GREETING $(ls /srv) $(stat -c %u /srv/index.html)"),
            "1000 /srv hello index.html 1000"
        );
        sandbox.pause();
        assert_eq!(sandbox.run("wget -qO- http://127.0.0.1:8080/"), "warm");
    }
}
