//! `torpor volume`, and the form of `--volume`.

use torpor_protocol::mounts::Mount;
use torpor_system::{id::Id, output, size::Size};

use super::{Context, gateway::route};
use crate::api::wire::{VolumeInfo, VolumeRequest};

#[derive(clap::Subcommand)]
pub enum Volume {
    /// Create an empty volume, and print its name
    Create {
        /// [default: its id]
        name: Option<String>,
        /// The most that it may hold, such as 20G [default: the daemon's volumes.size]
        #[arg(long)]
        size: Option<Size>,
    },
    /// List volumes
    #[command(visible_alias = "list")]
    Ls,
    /// Describe a volume, as JSON
    Inspect { name: String },
    /// Remove volumes and their files
    Rm {
        #[arg(required = true)]
        names: Vec<String>,
    },
}

impl Volume {
    pub async fn run(self, Context { client, json }: &Context) -> anyhow::Result<()> {
        match self {
            Self::Create { name, size } => {
                let volume: VolumeInfo = client.post("/v1/volumes", &VolumeRequest { name, size }).await?;
                if *json { output::json(&volume) } else { Ok(output::line(volume.name)?) }
            }
            Self::Ls => {
                let volumes: Vec<VolumeInfo> = client.get("/v1/volumes").await?;
                if *json {
                    return output::json(&volumes);
                }
                let row = |volume: VolumeInfo| {
                    let users = Vec::from_iter(volume.sandboxes.iter().map(Id::as_str)).join(",");
                    let [used, size] =
                        [volume.used_bytes, volume.size_bytes].map(|bytes| Size(bytes).to_string());
                    [volume.name, used, size, if users.is_empty() { output::NONE.into() } else { users }]
                };
                Ok(output::table(["NAME", "USED", "SIZE", "SANDBOXES"], volumes.into_iter().map(row))?)
            }
            Self::Inspect { name } => {
                output::json(&client.get::<VolumeInfo>(&route("volumes", &name)).await?)
            }
            Self::Rm { names } => {
                for name in names {
                    client.delete(&route("volumes", &name)).await?;
                }
                Ok(())
            }
        }
    }
}

/// Parses `SOURCE:/PATH[:ro]`. A source that has a slash is a directory on the host.
pub fn mount(text: &str) -> Result<Mount, String> {
    let (source, path, read_only) = match Vec::from_iter(text.split(':'))[..] {
        [source, path] | [source, path, "rw"] => (source, path, false),
        [source, path, "ro"] => (source, path, true),
        _ => return Err("expected NAME:/PATH or /HOST/DIR:/PATH, and then :ro if it is read-only".into()),
    };
    let mount = Mount { path: path.into(), read_only, ..Mount::default() };
    if !source.contains('/') && source != "." {
        return Ok(Mount { volume: Some(source.into()), ..mount });
    }
    let dir = std::path::absolute(torpor_system::from_home(source)).map_err(|error| error.to_string())?;
    Ok(Mount { host_path: Some(dir.to_string_lossy().into()), ..mount })
}
