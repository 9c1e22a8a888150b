//! Keeping a guest's monotonic clock still while it is paused, as it is on QEMU.
//!
//! Since v53 a restore moves that clock on by the whole pause, so every timeout in the guest would run out as it
//! resumed. The guest agent sets the wall clock by itself.

use serde_json::{Value, json};

/// In `kvm_clock_data`, which is saved as its bytes: where the flags are, and the one that asks for this.
const FLAGS: usize = 8;
const KVM_CLOCK_REALTIME: u64 = 1 << 2;

/// Gives a saved `state.json` without the time of its saving. One that has no clock is left as it is.
pub fn stop(saved: Vec<u8>) -> Vec<u8> {
    let edited = || {
        let mut saved: Value = serde_json::from_slice(&saved).ok()?;
        let text = saved.pointer_mut("/snapshot_data/state")?;
        let mut vm: Value = serde_json::from_str(text.as_str()?).ok()?;
        if let Some(flags) = vm.pointer_mut(&format!("/clock/Kvm/{FLAGS}")) {
            *flags = json!(flags.as_u64()? & !KVM_CLOCK_REALTIME);
        } else {
            // On arm64 the VMM adds the time since this, if there is any.
            *vm.pointer_mut("/clock/host_realtime_ns")? = json!(u64::MAX);
        }
        *text = vm.to_string().into();
        Some(saved.to_string().into_bytes())
    };
    edited().unwrap_or(saved)
}
