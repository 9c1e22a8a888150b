//! Templates: snapshots that sandboxes start from. A named snapshot of a sandbox is one too.

mod boot;
mod debian;
mod ext4;
pub mod fsck;
mod initramfs;
mod kernel;
mod modules;
pub mod pull;
mod recipe;
mod repair;
mod root;
mod setup;
mod sizing;
mod store;

pub use boot::{Payload, Setup, Used, boot};
pub use debian::{CODE_INTERPRETER, Debian, Flavour};
pub use ext4::{find_mke2fs, make_disk};
pub use recipe::{ENTRY_POINT_LOG, Recipe, Startup};
pub use root::{Allowance, Attributes, Maker, Source, Tree, files_of, identify_image, is_archive, sha256};
use serde::{Deserialize, Serialize};
pub use sizing::Sizing;
pub use store::{Draft, Store, Template};
use torpor_protocol::{Abilities, Env, Savings, mounts::Mount};
use torpor_snapshot::VmDir;
use torpor_system::{durable::Stored, entry::Entry, error::Code, size::Size};
use torpor_vmm::net::Network;

/// The account that code which is written for E2B's cloud expects to run as, and its home.
pub const E2B_USER: &str = "user";
pub const E2B_HOME: &str = "/home/user";

/// Says what a build is doing now.
pub type Progress = std::sync::Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u8,
    pub memory: Size,
}

/// What commands get unless they ask for something else.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Defaults {
    pub env: Env,
    pub user: Option<String>,
    pub cwd: Option<String>,
}

/// What a sandbox takes from its template, and passes on to its snapshots.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VmProfile {
    pub shape: Shape,
    /// Whether the guest runs `torpor-guest`.
    pub agent: bool,
    /// What that agent said it can do when the template was built.
    #[serde(default)]
    pub abilities: Abilities,
    #[serde(default)]
    pub savings: Option<Savings>,
    pub defaults: Defaults,
    #[serde(default)]
    pub network: Network,
    /// The optional instructions that its guest was offered as it booted.
    #[serde(default)]
    pub cpu_features: std::sync::Arc<str>,
    /// Whether the guest has the account [`E2B_USER`], and its image names no default user of its own.
    #[serde(default)]
    pub has_e2b_user: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
}

impl VmProfile {
    /// What a sandbox becomes when it is rolled back to `snapshot`. Its network and its mounts stay as they were chosen.
    pub fn rolled_back_to(&self, snapshot: &TemplateRecord) -> Self {
        let mut profile =
            Self { network: self.network, mounts: self.mounts.clone(), ..snapshot.profile.clone() };
        // A built template knows nothing of the variables that the sandbox was created with.
        if snapshot.sandbox.is_none() {
            profile.defaults.env =
                self.defaults.env.clone().into_iter().chain(profile.defaults.env).collect();
            if profile.has_e2b_user && self.defaults.user.as_deref() == Some(E2B_USER) {
                profile.defaults.user = Some(E2B_USER.into());
            }
        }
        profile
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TemplateRecord {
    pub name: String,
    pub created_at: String,
    /// The sandbox that this is a snapshot of.
    pub sandbox: Option<torpor_system::id::Id>,
    /// The name of the VMM that made it.
    pub vmm: String,
    #[serde(rename = "traits")]
    pub profile: VmProfile,
    /// A hash of what its root was made from, so that another build can share that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root_key: Option<String>,
    /// That sandbox's policy, which a sandbox that is made from this starts with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<torpor_gateway::Policy>,
    /// Set if it is the checkpoint of that sandbox's call with this number. It is not listed, and goes with the sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<u64>,
    /// Set if it was built from a Dockerfile. A build that has the same key would make the same template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build_key: Option<String>,
    /// Whether it was built for a client who is not an operator.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_clients: bool,
}

impl TemplateRecord {
    /// Whether torpor made it for its own use. No user can choose a name with a slash.
    pub fn is_hidden(&self) -> bool {
        self.name.contains('/')
    }

    /// Whether it is a build's step or image, or another size of a template.
    pub fn is_cached(&self) -> bool {
        self.is_hidden() && self.call.is_none()
    }

    /// Whether an operator built it.
    pub fn is_operators(&self) -> bool {
        self.sandbox.is_none() && !self.is_clients
    }
}

impl Stored for TemplateRecord {
    const FORMAT: u32 = 1;
    const HAS_CHECKSUM: bool = true;
}

/// Names are safe in a URL, a table and a shell.
pub fn check_name(name: &str) -> anyhow::Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte);
    if name.len() <= 128
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(allowed)
    {
        return Ok(());
    }
    Err(Code::BadRequest.error(format!(
        "{name:.140?} is not a usable name: use up to 128 ASCII letters, digits and . _ - :, and start with a letter or digit"
    )))
}

fn vm_dir_of(entry: &Entry) -> VmDir {
    VmDir::at(entry.dir.join("vm"))
}
