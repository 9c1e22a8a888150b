//! `torpor template`.

use std::{io::IsTerminal, time::Duration};

use axum::body::Body;
use futures_util::StreamExt;
use hyper::Method;
use indicatif::{ProgressBar, ProgressStyle};

use super::Context;
use crate::{
    api::{Client, wire},
    host::{
        output::{self, or_none},
        size::Size,
    },
    sandbox::Event,
    template::{Recipe, check_name},
};

#[derive(clap::Subcommand)]
pub enum Template {
    /// Boot a kernel and a root once, and save the VM for sandboxes to start from
    Build(Box<Recipe>),
    /// List templates and snapshots
    #[command(alias = "list")]
    Ls,
    /// Remove templates or snapshots; their sandboxes are not affected
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

impl Template {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        match self {
            Self::Build(recipe) => {
                let built = build(client, &recipe).await?;
                if *json { output::json(&built) } else { Ok(output::line(built.name)?) }
            }
            Self::Ls if *json => output::json(&client.get::<serde_json::Value>("/v1/templates").await?),
            Self::Ls => {
                let rows =
                    client.get::<Vec<wire::Template>>("/v1/templates").await?.into_iter().map(|template| {
                        [
                            template.name,
                            template.id.to_string(),
                            template.vcpus.to_string(),
                            Size(template.memory_bytes).to_string(),
                            if template.guest_agent { "yes" } else { "no" }.into(),
                            template.vmm,
                            or_none(template.sandbox),
                            output::age(&template.created_at),
                        ]
                    });
                Ok(output::table(
                    ["NAME", "ID", "VCPUS", "MEMORY", "EXEC", "VMM", "SNAPSHOT OF", "AGE"],
                    rows,
                )?)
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

/// Shows each step on standard error: on a spinner, or as a line where that is no terminal.
pub async fn build(client: &Client, recipe: &Recipe) -> anyhow::Result<wire::Template> {
    let mut events = client.send(Method::GET, "/v1/events", Body::empty()).await?.lines::<Event>();
    let spinner = ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}")?);
    spinner.enable_steady_tick(Duration::from_millis(100));
    let follow = async {
        while let Some(Ok(Event { template, detail, .. })) = events.next().await {
            match detail.filter(|_| template.as_ref() == Some(&recipe.name)) {
                Some(step) if std::io::stderr().is_terminal() => spinner.set_message(output::tame(&step)),
                Some(step) => output::note(step),
                None => {}
            }
        }
        std::future::pending().await
    };
    let built = tokio::select! {
        biased;
        never = follow => never,
        built = client.post("/v1/templates", recipe) => built,
    };
    spinner.finish_and_clear();
    built
}
