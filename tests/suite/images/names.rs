//! Images given by name: from a registry on loopback, and from stand-ins for Docker and Podman.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::{Child, Command, Output},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::layout::{OURS, digest, layer, write_layout};
use crate::fixture::{Host, eventually, refused, stdout};

const LOGIN: &str = "user:sesame";
const HTPASSWD: &str = "user:$2b$04$abcdefghijklmnopqrstuuinwY/tkBVrn3xrxQI/TgnMHhkvl85RW";

pub struct Registry(Child);

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Gives the name of an image in it, whose one layer is `layer`.
pub fn registry(host: &Host, layer: Vec<u8>) -> (Registry, String) {
    fs::write(host.path("htpasswd"), HTPASSWD).unwrap();
    let config = json!({
        "version": "0.1",
        "storage": { "filesystem": { "rootdirectory": host.path("registry") } },
        "http": { "addr": "127.0.0.1:0" },
        "auth": { "htpasswd": { "realm": "test", "path": host.path("htpasswd") } },
    });
    fs::write(host.path("registry.yml"), config.to_string()).unwrap();
    let mut serve = Command::new("docker-registry");
    serve.arg("serve").arg(host.path("registry.yml")).stderr(fs::File::create(host.path("served")).unwrap());
    let registry = serve.spawn().map(Registry).expect("docker-registry is installed");
    let name = eventually("the registry listens", || {
        let log = fs::read_to_string(host.path("served")).unwrap();
        Some(format!("{}/team/app", log.split_once("listening on ")?.1.split_once('"')?.0))
    });
    write_layout(&host.path("layout"), OURS, &[layer]);
    let push = [
        "copy",
        "--dest-tls-verify=false",
        "--dest-creds",
        LOGIN,
        "oci:layout",
        &format!("docker://{name}:v1"),
    ];
    stdout(Command::new("skopeo").args(push).current_dir(host.path("")).output().unwrap());
    (registry, name)
}

/// A Docker configuration that opens the registry of that image.
pub fn credentials(image: &str) -> String {
    json!({ "auths": { image.split('/').next().unwrap(): { "auth": BASE64_STANDARD.encode(LOGIN) } } })
        .to_string()
}

/// The machine's own Docker and Podman are hidden behind scripts, of which `holder` has `local`. As a snap
/// does, it opens no file, and it saves only by id, which picks one tag.
fn build(host: &Host, image: &str, holder: &str) -> Output {
    fs::create_dir_all(host.path("bin")).unwrap();
    for engine in ["docker", "podman"] {
        let script = r#"case $* in "image inspect --format {{.Id}} local") echo 5a1e ;; "save 5a1e") tar -C layout -cf - . ;;
                        *) exit 1 ;; esac"#;
        let file = host.path("bin").join(engine);
        fs::write(&file, format!("#!/bin/sh\n{}\n", if engine == holder { script } else { "exit 1" }))
            .unwrap();
        fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let mut command = host.command(&["template", "build", "image", "--replace", "--kernel", "torpor.toml"]);
    command.args(["--memory", "32M", "--disk", "16M", "--setup", "test $FROM = the=image", "--image", image]);
    let path = format!("{}:{}", host.path("bin").display(), std::env::var("PATH").unwrap());
    command.env_clear().env("TORPOR_SOCKET", &host.socket).env("PATH", path).env("HOME", host.path("home"));
    command.env("TORPOR_CACHE_DIR", host.path("ca:che")).output().unwrap()
}

#[test]
fn a_registrys_image_is_pulled_with_credentials_checked_and_cached() {
    let (host, files) = (Host::plain(), layer(&[("bin", "dir")]));
    let (registry, name) = registry(&host, files.clone());
    let tagged = format!("{name}:v1");
    refused(&build(&host, &tagged, ""), 1, "authentication required");
    fs::create_dir_all(host.path("home/.docker")).unwrap();
    fs::write(host.path("home/.docker/config.json"), credentials(&name)).unwrap();
    refused(&build(&host, &format!("{name}:v2"), ""), 1, &format!("`docker save {name}:v2 -o image.tar`"));

    let hash = digest(&files);
    let blob = host.path(&format!("registry/docker/registry/v2/blobs/sha256/{}/{hash}/data", &hash[..2]));
    fs::write(&blob, [&files[..4], b"\x01", &files[5..]].concat()).unwrap();
    refused(&build(&host, &tagged, ""), 1, "Digest did not match");
    fs::write(&blob, &files).unwrap();
    refused(&build(&host, &tagged, ""), 0, "Copying blob");

    // The layer is in the cache, whatever name asks for it.
    fs::write(&blob, vec![0; files.len()]).unwrap();
    let link = host.path("registry/docker/registry/v2/repositories/team/app/_manifests/tags/v1/current/link");
    stdout(build(&host, &format!("{tagged}@{}", fs::read_to_string(link).unwrap()), ""));
    drop(registry);
    refused(&build(&host, &tagged, ""), 0, "using the cached");
}

#[test]
fn a_name_in_a_local_store_is_saved_from_there() {
    let host = Host::plain();
    write_layout(&host.path("layout"), OURS, &[layer(&[("bin", "dir")])]);
    for engine in ["docker", "podman"] {
        refused(&build(&host, "local", engine), 0, &format!("from {engine}'s store"));
    }
    assert_eq!(crate::fixture::names(&host.path("ca:che/images")), [""; 0]);
}

#[test]
fn a_directory_with_a_dockerfile_is_not_taken_for_a_name() {
    let host = Host::plain();
    fs::create_dir(host.path("local")).unwrap();
    fs::write(host.path("local/Dockerfile"), "FROM scratch").unwrap();
    refused(&build(&host, "local", "docker"), 1, "a directory with a Dockerfile");
}
