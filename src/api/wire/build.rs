//! The request to build a template, which is also `torpor template build`'s command line.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use torpor_system::size::Size;
use torpor_vmm::net::Network;

use crate::template::{CODE_INTERPRETER, Debian, Flavour, Recipe, Sizing, Startup};

/// Paths are on the daemon's host.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TemplateRequest {
    /// The template's name; `default` is the one that `create` uses unless told otherwise. `torpor template build
    /// code-interpreter-v1` makes a root with IPython and data libraries
    #[arg(default_value_t = name())]
    #[serde(default = "name")]
    pub name: String,
    /// A Linux bzImage, vmlinux or arm64 Image, or any other kernel that the VMM boots. The default is Debian's
    /// cloud kernel, and with it a small Debian root
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    #[schema(value_type = Option<String>)]
    pub kernel: Option<PathBuf>,
    /// The root file system: a directory, or a tar archive that may be compressed. A kernel that is given with neither
    /// this nor an image makes a bare template, which cannot run commands
    #[arg(long, alias = "rootfs", value_name = "PATH", value_parser = absolute)]
    #[schema(value_type = Option<String>)]
    pub root: Option<PathBuf>,
    /// A container image for the root: an OCI layout or a `docker save` archive. `torpor template build` also pulls an
    /// image by name, such as `python:3.12-slim`. Commands get its environment, user and working directory
    #[arg(long, value_name = "NAME|PATH")]
    #[schema(value_type = Option<String>)]
    pub image: Option<PathBuf>,
    /// The image's tag, if the layout or archive holds several images
    #[arg(long)]
    pub tag: Option<String>,
    /// Start the image's entry point in the background, before any set-up command. Its output goes to
    /// /tmp/entrypoint.log
    #[arg(long)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub entrypoint: bool,
    /// A shell command to run before the template is saved; may be repeated. A process that it leaves in the background
    /// runs in every sandbox
    #[arg(long, value_name = "COMMAND")]
    #[serde(default)]
    pub setup: Vec<String>,
    /// Start the Jupyter kernels for E2B's `run_code` after the set-up commands, so that a sandbox's first cell does
    /// not wait
    #[arg(long)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub code_kernels: bool,
    /// The network for the set-up commands, which is also the default for the template's sandboxes
    #[arg(long, value_enum, default_value_t)]
    #[serde(default)]
    pub network: Network,
    /// The kernel's modules [default: ../lib/modules/VERSION from a kernel named vmlinuz-VERSION]
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    #[schema(value_type = Option<String>)]
    pub modules: Option<PathBuf>,
    /// An initramfs for a bare kernel
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    #[schema(value_type = Option<String>)]
    pub initramfs: Option<PathBuf>,
    /// Extra parameters for the kernel's command line
    #[arg(long, value_name = "TEXT")]
    pub cmdline: Option<String>,
    /// Virtual CPUs [default: 1]
    #[arg(long, aliases = ["cpu", "cpus"])]
    pub vcpus: Option<u8>,
    /// Guest RAM, in whole MiB [default: 512M, or 1G with kernels for code cells]
    #[arg(long, value_name = "SIZE")]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    /// The size of each sandbox's sparse writable disk [default: 4G]
    #[arg(long, value_name = "SIZE")]
    pub disk: Option<Size>,
    /// How long a bare kernel runs before its snapshot, in seconds
    #[arg(long = "boot-wait", value_name = "SECONDS", default_value_t = boot_wait_s())]
    #[serde(default = "boot_wait_s")]
    pub boot_wait_s: f64,
    /// Replace a template of the same name. Its sandboxes are not affected
    #[arg(long)]
    #[serde(default)]
    pub replace: bool,
}

fn name() -> String {
    "default".into()
}

fn boot_wait_s() -> f64 {
    1.0
}

fn absolute(path: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(path)
}

impl TemplateRequest {
    fn needs_root(&self) -> bool {
        self.root.is_none() && self.image.is_none() && self.initramfs.is_none()
    }

    /// Which stock guest [`Self::complete`] is to be given.
    pub fn flavour(&self) -> Flavour {
        if self.name == CODE_INTERPRETER && self.needs_root() {
            Flavour::CodeInterpreter
        } else {
            Flavour::Small
        }
    }

    /// Takes the kernel from `debian`, and the root too unless the request has its own.
    pub fn complete(&mut self, debian: Debian) {
        self.kernel = Some(debian.kernel);
        self.code_kernels |= self.flavour() == Flavour::CodeInterpreter;
        if self.needs_root() {
            self.root = Some(debian.root);
        }
    }
}

impl From<TemplateRequest> for Recipe {
    fn from(request: TemplateRequest) -> Self {
        Self {
            kernel: request.kernel.unwrap_or_default(),
            name: request.name,
            root: request.root,
            image: request.image,
            tag: request.tag,
            startup: Startup {
                entrypoint: request.entrypoint,
                setup: request.setup,
                code_kernels: request.code_kernels,
                network: request.network,
            },
            modules: request.modules,
            initramfs: request.initramfs,
            cmdline: request.cmdline,
            sizing: Sizing {
                vcpus: request.vcpus,
                memory: request.memory.or(request.code_kernels.then_some(Size::gib(1))),
                disk: request.disk,
            },
            allowance: Default::default(),
            boot_wait_s: request.boot_wait_s,
            replace: request.replace,
        }
    }
}
