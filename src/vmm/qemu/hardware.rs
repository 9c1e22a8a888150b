//! Choosing the accelerator, the machine type and the CPU model for the VMs that are booted here.

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Qmp;
use crate::vmm::{Accelerator, Kvm, release::Hardware};

/// x86-64-v2, which today's Python wheels and some distributions' C libraries take for granted.
const NEEDED: [&str; 7] = ["cx16", "lahf-lm", "pni", "popcnt", "sse4.1", "sse4.2", "ssse3"];
/// x86-64-v3, and what cryptography uses. `host` and `max` would change with each host and upgrade.
const WANTED: [&str; 14] = [
    "abm",
    "aes",
    "avx",
    "avx2",
    "bmi1",
    "bmi2",
    "f16c",
    "fma",
    "movbe",
    "pclmulqdq",
    "rdrand",
    "rdtscp",
    "xsave",
    // Without this one, the emulator refuses to switch `xsave` on, and Linux hangs before it prints a word.
    "xsaveopt",
];

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    accelerator: Choice,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Choice {
    /// KVM where Linux boots on it.
    #[default]
    Auto,
    Kvm,
    Tcg,
}

impl Settings {
    pub(super) fn accelerator(self) -> Accelerator {
        match self.accelerator {
            Choice::Auto if matches!(Kvm::find(), Kvm::Usable) => Accelerator::Kvm,
            Choice::Kvm => Accelerator::Kvm,
            Choice::Auto | Choice::Tcg => Accelerator::Tcg,
        }
    }
}

/// Asks a QEMU that was started with this accelerator and no machine.
pub async fn choose(qmp: &Qmp, accelerator: Accelerator) -> anyhow::Result<Hardware> {
    let machines: Vec<Value> = qmp.call("query-machines", json!({})).await?;
    let machine = machines.iter().find(|machine| machine["alias"] == "pc").and_then(|pc| pc["name"].as_str());
    let machine = machine.context("this QEMU has no `pc` machine; torpor needs qemu-system-x86_64")?;

    let best = json!({ "type": "full", "model": { "name": "max" } });
    let best: Value = qmp.call("query-cpu-model-expansion", best).await?;
    let is_offered = |feature: &&str| best["model"]["props"][feature] == true;
    let missing: Vec<_> = NEEDED.into_iter().filter(|feature| !is_offered(feature)).collect();
    ensure!(missing.is_empty(), "guests would lack {}, which x86-64-v2 has", missing.join(", "));
    let features = NEEDED.into_iter().chain(WANTED).filter(is_offered).map(|feature| format!(",+{feature}"));
    // With `enforce`, a host that lacks one of them refuses the snapshot, and does not crash its guest.
    let cpu = format!("qemu64,-svm{},enforce", features.collect::<String>());
    Ok(Hardware { accelerator, machine: machine.into(), cpu })
}
