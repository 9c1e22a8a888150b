//! Images that are given by name. For `--image` this runs as the user who asked, and for `FROM` in the daemon.

use std::{
    net::IpAddr,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};
use fs_err as fs;
use torpor_system::find_tool;

use super::debian::cache;

/// What a build's `image` and `tag` are to be.
pub struct Pulled {
    pub image: PathBuf,
    pub tag: Option<String>,
    /// Holds an image that was saved for this build alone.
    _saved: Option<tempfile::TempDir>,
}

/// Whether `text` could be a registry's name for an image, and is not plainly a file's.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:/@[]".contains(&byte))
        && ![".tar", ".tgz", ".gz", ".xz", ".zst", "/"].iter().any(|end| text.ends_with(end))
}

/// Takes the image from Docker's or Podman's store if it is there, and otherwise from its registry.
pub fn pull(name: &str, note: impl Fn(&str)) -> anyhow::Result<Pulled> {
    // Images may be private.
    let dir = cache()?.join("images");
    fs::create_dir_all(cache()?)?;
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    let remote = name.strip_prefix("docker://");
    for engine in ["docker", "podman"].into_iter().filter(|_| remote.is_none()) {
        // By a name with no tag, `save` would take every tag.
        if let Ok(id) = run(Command::new(engine)
            .args(["image", "inspect", "--format", "{{.Id}}", name])
            .stdout(Stdio::piped()))
        {
            note(&format!("saving {name} from {engine}'s store"));
            let saved = tempfile::Builder::new().prefix("saved").tempdir_in(&dir)?;
            let image = saved.path().join("image.tar");
            save(engine, id.trim(), &image).with_context(|| format!("`{engine} save {name}` failed"))?;
            return Ok(Pulled { image, tag: None, _saved: Some(saved) });
        }
    }
    let name = remote.unwrap_or(name);
    from_registry(name, &dir, &[], note).with_context(|| {
        format!(
            "cannot pull {name}, and it is no file. If it is in a store that this user cannot reach, run \
             `docker save {name} -o image.tar` or the same with podman, and give --image image.tar"
        )
    })
}

/// For a client who is not an operator, and so gets none of the host's images or credentials. A registry can send its
/// client to any address, so only the host's default one and these `registries` are asked. The layers are kept in `dir`.
pub fn pull_public(
    name: &str,
    registries: &[String],
    dir: &Path,
    note: impl Fn(&str),
) -> anyhow::Result<Pulled> {
    let name = name.strip_prefix("docker://").unwrap_or(name);
    // This is how Docker tells a registry from a user's name.
    let is_host =
        |first: &&str| first.contains(['.', ':']) || *first == "localhost" || *first != first.to_lowercase();
    if let Some(host) = name.split_once('/').map(|(first, _)| first).filter(is_host) {
        ensure!(
            registries.iter().any(|listed| listed == host),
            "only an operator may pull from {host}, unless build.registries lists it"
        );
    }
    fs::create_dir_all(dir).and_then(|()| torpor_common::files::touch(dir))?;
    from_registry(name, dir, &["--src-no-creds", "--command-timeout=30m"], note)
        .with_context(|| format!("cannot pull {name}"))
}

/// All images share one OCI layout, so a layer is fetched once.
fn from_registry(name: &str, dir: &Path, options: &[&str], note: impl Fn(&str)) -> anyhow::Result<Pulled> {
    let lock = fs::File::open(dir)?;
    lock.file().lock()?;
    let (image, tag) = (dir.join("layout"), hex::encode(name));
    let is_cached =
        fs::read_to_string(image.join("index.json")).is_ok_and(|index| index.contains(&format!("\"{tag}\"")));
    if !(is_cached && name.contains('@')) {
        note(&format!("pulling {name}"));
        let mut skopeo = Command::new(find_tool("skopeo", "skopeo")?);
        skopeo
            .args(["copy", "--remove-signatures"])
            .args(options)
            .args(is_on_loopback(name).then_some("--src-tls-verify=false"));
        // A colon in the cache's own path would be taken for the start of the tag.
        skopeo
            .arg(format!("docker://{}", without_idle_tag(name)))
            .arg(format!("oci:layout:{tag}"))
            .current_dir(dir);
        for variable in ["REGISTRY_AUTH_FILE", "DOCKER_CONFIG"] {
            skopeo.envs(
                std::env::var_os(variable).and_then(|path| Some((variable, std::path::absolute(path).ok()?))),
            );
        }
        match run(skopeo.stdout(std::io::stderr())) {
            Err(error) if is_cached => note(&format!("using the cached {name}, since {error:#}")),
            outcome => drop(outcome?),
        }
        nix::unistd::syncfs(&lock)?;
    }
    Ok(Pulled { image, tag: Some(tag), _saved: None })
}

/// As Docker does, a registry on this machine is reached without TLS if it has none.
fn is_on_loopback(name: &str) -> bool {
    let Some((authority, _)) = name.split_once('/') else { return false };
    let host = authority
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(authority, |(host, _)| host);
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Beside a digest a tag means nothing, and skopeo refuses it.
fn without_idle_tag(name: &str) -> String {
    let Some((tagged, digest)) = name.split_once('@') else { return name.into() };
    let bare = tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(tagged, |(bare, _)| bare);
    format!("{bare}@{digest}")
}

/// Through a pipe, since Ubuntu's snap of Docker may not write to files outside its own directories.
fn save(engine: &str, id: &str, to: &Path) -> anyhow::Result<()> {
    let ((mut archive, output), mut file) = (std::io::pipe()?, fs::File::create(to)?);
    let copy = std::thread::spawn(move || std::io::copy(&mut archive, &mut file));
    let saved = run(Command::new(engine).args(["save", id]).stdout(output));
    copy.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    saved.map(drop)
}

/// Gives its standard output, if that is piped.
fn run(command: &mut Command) -> anyhow::Result<String> {
    let output = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn()?.wait_with_output()?;
    let words = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", words.lines().last().unwrap_or("it failed").trim());
    Ok(String::from_utf8(output.stdout)?)
}
