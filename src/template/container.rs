//! Container images: an OCI layout, or what `docker save` writes.

use std::{
    collections::BTreeMap,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use serde::{Deserialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use super::{
    Defaults, Progress,
    tree::{Archive, Tree},
};

const ARCHITECTURE: &str = "amd64";
/// Registries take no larger manifest.
const LARGEST_JSON: u64 = 4 << 20;
const DEEPEST_INDEX: usize = 4;

/// An element of `docker save`'s `manifest.json`. An OCI manifest is put in the same form.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Parts {
    config: PathBuf,
    layers: Vec<PathBuf>,
    repo_tags: Option<Vec<String>>,
}

/// An OCI index or manifest.
#[derive(Deserialize)]
struct Listing {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    platform: Option<Platform>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Platform {
    architecture: String,
    os: String,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
}

impl Platform {
    fn runs_here(&self) -> bool {
        self.os == "linux" && self.architecture == ARCHITECTURE
    }
}

impl Descriptor {
    fn path(&self) -> PathBuf {
        Path::new("blobs").join(self.digest.replacen(':', "/", 1))
    }

    fn names(&self) -> Vec<String> {
        let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
        keys.iter().filter_map(|key| self.annotations.get(*key).cloned()).collect()
    }
}

/// Lays the image's layers into `root`, and gives what it sets for commands.
pub fn unpack(
    layout: &Tree,
    tag: Option<&str>,
    root: &Tree,
    progress: &Progress,
) -> anyhow::Result<Defaults> {
    let Parts { config, layers, .. } = find(layout, tag)?;
    let Configuration { platform, config } = json(layout, &config)?;
    ensure!(
        platform.runs_here(),
        "it is for {:?} on {:?}, not linux on {ARCHITECTURE}",
        platform.os,
        platform.architecture
    );
    for (index, layer) in layers.iter().enumerate() {
        progress(&format!("unpacking layer {} of {}", index + 1, layers.len()));
        root.unpack(&verified(layout, layer)?, Archive::Layer)
            .with_context(|| format!("in the layer {layer:?}"))?;
    }
    let Process { env, user, working_dir } = config.unwrap_or_default();
    let [user, cwd] = [user, working_dir].map(|text| text.filter(|text| !text.is_empty()));
    if let Some(cwd) = &cwd {
        fs::create_dir_all(root.resolve(cwd.as_ref())?)?;
    }
    let env = env.iter().flatten().filter_map(|pair| pair.split_once('='));
    Ok(Defaults { env: env.map(|(name, value)| (name.into(), value.into())).collect(), user, cwd })
}

fn find(layout: &Tree, tag: Option<&str>) -> anyhow::Result<Parts> {
    // Docker writes both files, and its index may name platforms whose blobs it left out.
    if layout.0.join("manifest.json").exists() {
        let images: Vec<Parts> = json(layout, "manifest.json".as_ref())?;
        return choose(images, tag, |image| image.repo_tags.clone().unwrap_or_default());
    }
    ensure!(
        layout.0.join("index.json").exists(),
        "it has no index.json or manifest.json; a plain root takes --root"
    );
    let (mut listing, mut tag): (Listing, _) = (json(layout, "index.json".as_ref())?, tag);
    for _ in 0..DEEPEST_INDEX {
        let Some(mut manifests) = listing.manifests else { break };
        manifests.retain(|manifest| manifest.platform.as_ref().is_none_or(Platform::runs_here));
        listing = json(layout, &choose(manifests, tag.take(), Descriptor::names)?.path())?;
    }
    let config = listing.config.context("its index leads to no image")?.path();
    Ok(Parts {
        config,
        layers: listing.layers.iter().flatten().map(Descriptor::path).collect(),
        repo_tags: None,
    })
}

fn choose<T>(mut images: Vec<T>, tag: Option<&str>, names: impl Fn(&T) -> Vec<String>) -> anyhow::Result<T> {
    let all: Vec<_> = images.iter().flat_map(&names).collect();
    if let Some(tag) = tag {
        let is_it = |name: &String| {
            name.strip_suffix(tag).is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '/']))
        };
        images.retain(|image| names(image).iter().any(is_it));
    }
    match (images.pop(), images.is_empty(), tag) {
        (Some(image), true, _) => Ok(image),
        (Some(_), false, _) => bail!("it holds several images; choose one of {all:?} with --tag"),
        (None, _, Some(tag)) => bail!("it has no image tagged {tag:?}, only {all:?}"),
        (None, _, None) => bail!("it has no image for linux on {ARCHITECTURE}"),
    }
}

/// A blob is named by its hash, and is held to it.
fn verified(layout: &Tree, name: &Path) -> anyhow::Result<PathBuf> {
    let path = layout.resolve(name)?;
    ensure!(fs::metadata(&path)?.is_file(), "{name:?} is not a file");
    if let Ok(expected) = name.strip_prefix("blobs/sha256") {
        let (mut file, mut hasher, mut buffer) = (fs::File::open(&path)?, Sha256::new(), vec![0; 1 << 16]);
        while let count @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
        }
        ensure!(expected == Path::new(&hex::encode(hasher.finalize())), "{name:?} does not match its digest");
    }
    Ok(path)
}

fn json<T: DeserializeOwned>(layout: &Tree, name: &Path) -> anyhow::Result<T> {
    ensure!(
        fs::metadata(layout.resolve(name)?)?.len() <= LARGEST_JSON,
        "{name:?} is larger than the limit of 4 MiB"
    );
    serde_json::from_slice(&fs::read(verified(layout, name)?)?)
        .with_context(|| format!("cannot read {name:?}"))
}
