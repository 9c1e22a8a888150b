//! `torpor template`.

use std::{io::IsTerminal, time::Duration};

use axum::body::Body;
use futures_util::StreamExt;
use hyper::Method;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use torpor_system::{
    blocking,
    output::{self, or_none},
    size::Size,
};

use super::{Context, dockerfile};
use crate::{
    api::{
        Client,
        wire::{self, TemplateRequest},
    },
    sandbox::Event,
    template::{
        Debian, Flavour, check_name,
        pull::{self, Pulled},
    },
};

#[derive(clap::Subcommand)]
pub enum Template {
    /// Boot a root, an image or what a Dockerfile builds, and save the VM for sandboxes to start from
    Build {
        #[command(flatten)]
        request: Box<TemplateRequest>,
        #[command(flatten)]
        dockerfile: Box<dockerfile::Options>,
    },
    /// Remove the cached steps of builds, and the cached sizes of templates
    Prune,
    /// Make the Debian guest that `build` uses by default, unless it is cached, and print where its kernel
    /// and root are
    ///
    /// The cache is $TORPOR_CACHE_DIR, or else /var/cache/torpor for root and ~/.cache/torpor for others.
    Fetch,
    /// List templates and snapshots
    #[command(alias = "list")]
    Ls,
    /// Describe a template or a snapshot, as JSON
    Inspect { name: String },
    /// Remove templates or snapshots; their sandboxes are not affected
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

impl Template {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        match self {
            Self::Fetch => {
                let debian = fetch(Flavour::Small).await?;
                if *json {
                    return output::json(&debian);
                }
                Ok([debian.kernel, debian.root].iter().try_for_each(|path| output::line(path.display()))?)
            }
            Self::Prune => client.delete("/v1/builds/cache").await,
            Self::Build { request: mut recipe, dockerfile: mut options } => {
                // A daemon that is not there should not take a download to notice.
                client.get::<serde_json::Value>("/v1/templates").await?;
                let built = if let Some(dir) = options.dir.take() {
                    dockerfile::build(client, dir, *options, *recipe).await?
                } else {
                    let _pulled = find_image(&mut recipe).await?;
                    if recipe.kernel.is_none() {
                        recipe.complete(fetch(recipe.flavour()).await?);
                    }
                    build(client, &recipe).await?
                };
                built.notes.iter().for_each(output::note);
                advice(&built).for_each(output::note);
                if *json { output::json(&built) } else { Ok(output::line(built.name)?) }
            }
            Self::Ls if *json => output::json(&client.get::<serde_json::Value>("/v1/templates").await?),
            Self::Ls => {
                let templates: Vec<wire::Template> = client.get("/v1/templates").await?;
                templates.iter().filter_map(rebuild_advice).for_each(output::note);
                let rows = templates.into_iter().map(|template| {
                    [
                        template.name,
                        template.id.to_string(),
                        template.vcpus.to_string(),
                        Size(template.memory_bytes).to_string(),
                        if template.guest_agent { "yes" } else { "no" }.into(),
                        template.vmm,
                        or_none(template.sandbox),
                        output::age(&template.created_at),
                        Size(template.size_bytes).to_string(),
                    ]
                });
                Ok(output::table(
                    ["NAME", "ID", "VCPUS", "MEMORY", "EXEC", "VMM", "SNAPSHOT OF", "AGE", "SIZE"],
                    rows,
                )?)
            }
            Self::Inspect { name } => {
                check_name(name.trim())?;
                let found: serde_json::Value = client.get(&format!("/v1/templates/{}", name.trim())).await?;
                advice(&serde_json::from_value(found.clone())?).for_each(output::note);
                output::json(&found)
            }
            Self::Rm { names } => {
                for name in names {
                    check_name(name.trim())?;
                    client.delete(&format!("/v1/templates/{}", name.trim())).await?;
                }
                Ok(())
            }
        }
    }
}

/// Turns the request's image into a path that the daemon can read, for as long as the result is kept.
async fn find_image(recipe: &mut TemplateRequest) -> anyhow::Result<Option<Pulled>> {
    let Some(image) = &recipe.image else { return Ok(None) };
    if ["Dockerfile", "Containerfile"].iter().any(|name| image.join(name).is_file()) {
        anyhow::bail!(
            "{image:?} is a directory with a Dockerfile; to build that, leave out --image, as in `torpor template build \
             NAME DIR`, or give --image docker://NAME for an image in a registry"
        );
    }
    // A directory that only happens to have an image's name, as `python` might, is not meant.
    let is_at_hand =
        image.is_file() || ["index.json", "manifest.json"].iter().any(|name| image.join(name).exists());
    let Some(name) = image.to_str().filter(|name| !is_at_hand && pull::is_name(name) && !holds_a_root(image))
    else {
        recipe.image = Some(std::path::absolute(image)?);
        return Ok(None);
    };
    let name = recipe.tag.as_ref().map_or(name.into(), |tag| format!("{name}:{tag}"));
    let pulled = blocking(move || pull::pull(&name, |words| output::note(words))).await?;
    (recipe.image, recipe.tag) = (Some(pulled.image.clone()), pulled.tag.clone());
    Ok(Some(pulled))
}

/// The daemon then says that it takes `--root`.
fn holds_a_root(dir: &std::path::Path) -> bool {
    dir.join("etc").is_dir() && dir.join("bin").is_dir()
}

fn rebuild_advice(template: &wire::Template) -> Option<String> {
    let wire::Template { name, rebuild_brings, .. } = template;
    (!rebuild_brings.is_empty())
        .then(|| format!("rebuilding {name} would bring {}", rebuild_brings.join(", ")))
}

/// What keeps a template from being all that it could.
pub fn advice(template: &wire::Template) -> impl Iterator<Item = String> {
    rebuild_advice(template)
        .into_iter()
        .chain(template.shortfalls().map(|shortfall| format!("in {}, {shortfall}", template.name)))
}

/// Shows each step on standard error: on a spinner, or as a line where that is no terminal.
struct Steps(ProgressBar);

impl Steps {
    fn new() -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}")?;
        let spinner = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
        spinner.enable_steady_tick(Duration::from_millis(100));
        Ok(Self(spinner))
    }

    fn show(&self, step: &str) {
        if std::io::stderr().is_terminal() {
            self.0.set_message(output::tame(step))
        } else {
            output::note(step)
        }
    }
}

pub async fn fetch(flavour: Flavour) -> anyhow::Result<Debian> {
    let steps = Steps::new()?;
    blocking(move || Debian::fetch(flavour, |step| steps.show(step))).await
}

pub async fn build(client: &Client, recipe: &TemplateRequest) -> anyhow::Result<wire::Template> {
    let mut events = client.send(Method::GET, "/v1/events", Body::empty()).await?.lines::<Event>();
    let steps = Steps::new()?;
    let follow = async {
        while let Some(Ok(Event { template, detail, .. })) = events.next().await {
            detail
                .iter()
                .filter(|_| template.as_ref() == Some(&recipe.name))
                .for_each(|step| steps.show(step));
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = follow => never,
        built = client.post("/v1/templates", recipe) => built,
    }
}
