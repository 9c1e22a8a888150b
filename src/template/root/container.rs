//! Container images: an OCI layout, or what `docker save` writes.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use fs_err as fs;
use serde::{Deserialize, de::DeserializeOwned};
use torpor_common::arch::NAME as ARCHITECTURE;

use super::{
    archive::sha256,
    tree::{Role, Tree},
};
use crate::template::{Defaults, Progress};

/// Registries take no larger manifest.
const LARGEST_JSON: u64 = 4 << 20;
const DEEPEST_INDEX: usize = 4;

/// An element of `docker save`'s `manifest.json`. An OCI manifest is put in the same form.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Parts {
    config: PathBuf,
    layers: Option<Vec<PathBuf>>,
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
    annotations: Option<BTreeMap<String, String>>,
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
    rootfs: Option<Contents>,
}

#[derive(Deserialize)]
struct Contents {
    /// The digest of each layer, uncompressed.
    diff_ids: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
}

/// One image that runs here.
pub struct Container {
    layers: Vec<PathBuf>,
    diff_ids: Option<Vec<String>>,
    pub defaults: Defaults,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

impl Platform {
    fn check(&self) -> anyhow::Result<()> {
        let Self { os, architecture } = self;
        let runs_here = os == "linux" && architecture == ARCHITECTURE;
        ensure!(runs_here, "it is for {os:?} on {architecture:?}, not linux on {ARCHITECTURE}");
        Ok(())
    }
}

impl Descriptor {
    fn path(&self) -> PathBuf {
        Path::new("blobs").join(self.digest.replacen(':', "/", 1))
    }

    fn names(&self) -> Vec<String> {
        let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        keys.iter().filter_map(|key| self.annotations.as_ref()?.get(*key).cloned()).collect()
    }

    fn open(&self, layout: &Tree, depth: usize) -> anyhow::Result<Container> {
        ensure!(depth < DEEPEST_INDEX, "its index leads to no image");
        self.platform.iter().try_for_each(Platform::check)?;
        let Listing { manifests, config, layers } = json(layout, &self.path())?;
        if let Some(manifests) = manifests {
            return first_usable(&manifests, layout, depth + 1);
        }
        let layers = layers.map(|layers| layers.iter().map(Self::path).collect());
        Parts { config: config.context("its index leads to no image")?.path(), layers, repo_tags: None }
            .open(layout)
    }
}

impl Parts {
    fn open(&self, layout: &Tree) -> anyhow::Result<Container> {
        let Configuration { platform, config, rootfs } = json(layout, &self.config)?;
        platform.check()?;
        let (layers, diff_ids) =
            (self.layers.clone().unwrap_or_default(), rootfs.and_then(|root| root.diff_ids));
        ensure!(
            diff_ids.as_ref().is_none_or(|ids| ids.len() == layers.len()),
            "its layers are not those in its diff_ids"
        );
        for layer in &layers {
            fs::metadata(layout.resolve(layer)?)?;
        }
        let Process { env, user, working_dir, entrypoint, cmd } = config.unwrap_or_default();
        let [user, cwd] = [user, working_dir].map(|text| text.filter(|text| !text.is_empty()));
        let env = env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let env = env.map(|(name, value)| (name.into(), value.into())).collect();
        let cwd = cwd.map(|cwd| if cwd.starts_with('/') { cwd } else { format!("/{cwd}") });
        Ok(Container {
            layers,
            diff_ids,
            defaults: Defaults { env, user, cwd },
            entrypoint: entrypoint.unwrap_or_default(),
            cmd: cmd.unwrap_or_default(),
        })
    }
}

impl Container {
    pub fn find(layout: &Tree, tag: Option<&str>) -> anyhow::Result<Self> {
        // Docker writes both files, and only this one has the names in full.
        if layout.dir.join("manifest.json").exists() {
            let images: Option<Vec<Parts>> = json(layout, "manifest.json".as_ref())?;
            if let Some(images) = images.filter(|images| !images.is_empty()) {
                let images = named(images, tag, |image| image.repo_tags.clone().unwrap_or_default())?;
                return first_present(images.iter().map(|image| image.open(layout)));
            }
        }
        ensure!(
            layout.dir.join("index.json").exists(),
            "it has no index.json or manifest.json; a plain root takes --root"
        );
        let index: Listing = json(layout, "index.json".as_ref())?;
        let mut manifests = index.manifests.unwrap_or_default();
        manifests
            .retain(|manifest| manifest.platform.as_ref().is_none_or(|platform| platform.check().is_ok()));
        first_usable(&named(manifests, tag, Descriptor::names)?, layout, 0)
    }

    /// What decides its files, if the image says.
    pub fn identity(&self) -> Option<String> {
        self.diff_ids.as_ref().map(|ids| format!("{ids:?} {:?}", self.defaults.cwd))
    }

    /// What decides all of it, if the image says.
    pub fn fingerprint(&self) -> Option<String> {
        Some(format!("{} {:?}", self.identity()?, (&self.defaults, &self.entrypoint, &self.cmd)))
    }

    pub fn unpack(&self, layout: &Tree, root: &mut Tree, progress: &Progress) -> anyhow::Result<()> {
        for (index, layer) in self.layers.iter().enumerate() {
            progress(&format!("unpacking layer {} of {}", index + 1, self.layers.len()));
            let digest = root.unpack(&verified(layout, layer)?, Role::Layer);
            let digest = format!("sha256:{}", digest.with_context(|| format!("in the layer {layer:?}"))?);
            let is_right = self.diff_ids.as_ref().is_none_or(|ids| ids[index] == digest);
            ensure!(is_right, "{layer:?} does not match its digest in diff_ids");
        }
        if let Some(cwd) = &self.defaults.cwd {
            root.make_dirs(&root.resolve(cwd.as_ref())?, (0, 0))?;
        }
        Ok(())
    }
}

fn first_usable(manifests: &[Descriptor], layout: &Tree, depth: usize) -> anyhow::Result<Container> {
    first_present(manifests.iter().map(|manifest| manifest.open(layout, depth)))
}

/// An index may list other platforms, and images whose blobs were left out. One that is damaged is not
/// passed over.
fn first_present(images: impl Iterator<Item = anyhow::Result<Container>>) -> anyhow::Result<Container> {
    let mut reasons = Vec::new();
    for image in images {
        match image {
            Err(error) if !error.is::<Altered>() => reasons.push(format!("{error:#}")),
            decided => return decided,
        }
    }
    reasons.truncate(8);
    bail!("it has no image for linux on {ARCHITECTURE}: {}", reasons.join("; "))
}

/// Those of `images` that `tag` means, which must all have one name.
fn named<T>(
    mut images: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> anyhow::Result<Vec<T>> {
    let all: Vec<_> = images.iter().flat_map(&names).collect();
    if let Some(tag) = tag {
        let is_whole = all.iter().any(|name| name == tag);
        let is_it = |name: &String| {
            name.strip_suffix(tag)
                .is_some_and(|rest| rest.is_empty() || !is_whole && rest.ends_with([':', '/']))
        };
        images.retain(|image| names(image).iter().any(is_it));
        ensure!(!images.is_empty(), "it has no image tagged {tag:?}, only {all:?}");
    }
    let mut lists = Vec::from_iter(images.iter().map(&names).filter(|names| !names.is_empty()));
    lists.dedup();
    ensure!(lists.len() <= 1, "it holds several images; choose one of {all:?} with --tag");
    images.sort_by_key(|image| names(image).is_empty());
    Ok(images)
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} does not match its digest")]
struct Altered(PathBuf);

/// A blob is named by its hash, and is held to it. So is the configuration in an older `docker save`.
fn verified(layout: &Tree, name: &Path) -> anyhow::Result<PathBuf> {
    let path = layout.resolve(name)?;
    ensure!(fs::metadata(&path)?.is_file(), "{name:?} is not a file");
    let text = name.to_string_lossy();
    let older = text.strip_suffix(".json").filter(|stem| stem.len() == 64 && hex::decode(stem).is_ok());
    if let Some(expected) = text.strip_prefix("blobs/sha256/").or(older) {
        ensure!(expected == sha256(&path)?, Altered(name.into()));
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
