//! The two kinds of CPU that torpor runs on. A guest has its host's.

pub const IS_ARM: bool = cfg!(target_arch = "aarch64");

/// As Debian and container images call it.
pub const NAME: &str = if IS_ARM { "arm64" } else { "amd64" };
