//! Choosing the accelerator, the machine type and the CPU model for the VMs that are booted here.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Qmp;
use crate::{Accelerator, Kvm, release::Hardware};

/// x86-64-v2, which today's Python wheels and some distributions' C libraries take for granted.
const NEEDED: [&str; 7] = ["cx16", "lahf-lm", "pni", "popcnt", "sse4.1", "sse4.2", "ssse3"];
/// Updates of microcode and of Linux take these away, and a guest that had them could then not be restored.
const UNSTABLE: [&str; 3] = ["hle", "rtm", "mpx"];
/// What says which CPU it is. Libraries choose their code by these too, so they must fit the features.
pub const IDENTITY: [&str; 7] =
    ["vendor", "family", "model", "stepping", "model-id", "min-level", "min-xlevel"];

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
    pub(crate) fn accelerator(self) -> Accelerator {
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

    let offered = expand(qmp, "max").await?;
    let is_offered = |feature: &str| offered.get(feature).is_some_and(|value| value == true);
    let missing: Vec<_> = NEEDED.into_iter().filter(|feature| !is_offered(feature)).collect();
    ensure!(missing.is_empty(), "guests would lack {}, which x86-64-v2 has", missing.join(", "));
    let model = match accelerator {
        // Under KVM this is the host's own CPU, with its defences against speculation.
        Accelerator::Kvm => "max",
        // The emulator's `max` claims to be an Opteron. On a modern Intel model Linux would isolate page
        // tables, which makes each emulated system call slow.
        Accelerator::Tcg if is_offered("avx2") => "EPYC",
        Accelerator::Tcg => "Westmere",
    };
    let model = expand(qmp, model).await?;
    let identity = IDENTITY.into_iter().filter_map(|name| {
        let value = model.get(name)?;
        let text = value.as_str().map_or(value.to_string(), |text| text.replace(|c| !is_plain(c), " "));
        Some(format!(",{name}={text}"))
    });
    let features = model
        .iter()
        .filter(|(name, value)| *value == true && is_offered(name) && !UNSTABLE.contains(&name.as_str()))
        .map(|(name, _)| format!(",+{name}"));
    // Everything is spelt out, since `max` changes with each host and upgrade. With `enforce`, a host that lacks
    // a feature refuses the snapshot, and does not crash its guest.
    let cpu = format!("base{},enforce", identity.chain(features).collect::<String>());
    Ok(Hardware { accelerator, machine: machine.into(), cpu })
}

/// Whether a character may be part of a CPU's name.
pub fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || " ()+-.@_".contains(character)
}

/// A model's identity and features, without those for running VMs, whose state a pause would not save.
async fn expand(qmp: &Qmp, name: &str) -> anyhow::Result<BTreeMap<String, Value>> {
    let model = json!({ "name": name, "props": { "vmx": false, "svm": false } });
    let mut reply: Value =
        qmp.call("query-cpu-model-expansion", json!({ "type": "static", "model": model })).await?;
    Ok(serde_json::from_value(reply["model"]["props"].take())?)
}
