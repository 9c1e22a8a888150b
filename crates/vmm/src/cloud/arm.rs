//! What Cloud Hypervisor needs done for it on arm64.

use std::io::Read;

use anyhow::Context;

/// Where guest RAM begins.
const RAM_START: u64 = 1 << 30;
const LARGEST_KERNEL: u64 = 1 << 30;

/// The VMM boots only a plain `Image`. Distributions also ship one compressed, or inside an EFI program.
pub fn unpack(kernel: &[u8]) -> anyhow::Result<Vec<u8>> {
    let packed = match kernel.get(4..8) {
        Some(b"zimg") => efi_payload(kernel).context("it is cut short")?,
        _ => kernel,
    };
    let mut image = Vec::new();
    niffler::get_reader(Box::new(packed))?.0.take(LARGEST_KERNEL).read_to_end(&mut image)?;
    Ok(image)
}

/// Linux's zboot header gives its offset and its length.
fn efi_payload(program: &[u8]) -> Option<&[u8]> {
    let field = |at| usize::try_from(u32::from_le_bytes(*program.get(at..)?.first_chunk()?)).ok();
    program.get(field(8)?..)?.get(..field(12)?)
}

/// A restore in v53 reads every virtio queue's used ring, and panics at one that no driver has set up, since there is
/// no RAM at its address of 0. Any address in RAM will do: a driver resets a device before it uses it.
pub fn park_unused_queues(state: &[u8]) -> Vec<u8> {
    // Each device's state is JSON inside a string, and this is a queue's last field.
    let ring_at = |address| format!(r#"\"used_ring\":{address}}}"#);
    String::from_utf8_lossy(state).replace(&ring_at(0), &ring_at(RAM_START)).into_bytes()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_kernel_is_the_same_however_it_was_packed() {
        let image = b"MZ\0\0 and the rest of an Image".to_vec();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(&image).unwrap();
        let gzip = gzip.finish().unwrap();
        let length = u32::try_from(gzip.len()).unwrap().to_le_bytes();
        let efi = [&b"MZ\0\0zimg"[..], &20u32.to_le_bytes(), &length, b"stub", &gzip, b"more"].concat();
        for kernel in [&image, &gzip, &efi] {
            assert_eq!(unpack(kernel).unwrap(), image);
        }
        assert!(unpack(&efi[..30]).is_err() && unpack(&gzip[..20]).is_err());
    }

    #[test]
    fn only_unused_queues_are_moved() {
        let saved = |rings: [u64; 2]| {
            let queues = rings.map(|ring| json!({ "avail_ring": 0, "used_ring": ring }));
            json!({ "state": json!({ "queues": queues }).to_string() }).to_string().into_bytes()
        };
        assert_eq!(park_unused_queues(&saved([0, 1 << 31])), saved([RAM_START, 1 << 31]));
    }
}
