//! The ELF kernel inside a bzImage, for a VMM that boots nothing else.
//!
//! The header's offsets are those of Linux's x86 boot protocol, from version 2.08.

use std::io::Read;

use anyhow::{Context, ensure};

const SETUP_SECTORS: usize = 0x1f1;
const SIGNATURE: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
/// The legacy frame, which Debian's cloud kernel uses.
const LZ4_MAGIC: [u8; 4] = [0x02, 0x21, 0x4c, 0x18];
/// The most that x86-64 Linux can link.
const LARGEST: u32 = 1 << 30;

/// Anything but a bzImage comes back as it was.
pub fn unpack(kernel: Vec<u8>) -> anyhow::Result<Vec<u8>> {
    if !kernel.get(SIGNATURE..).is_some_and(|header| header.starts_with(b"HdrS")) {
        return Ok(kernel);
    }
    let (payload, length) = payload(&kernel).context("it is cut short or damaged")?;
    let reader: Box<dyn Read> = match payload.starts_with(&LZ4_MAGIC) {
        true => Box::new(lz4_flex::frame::FrameDecoder::new(payload)),
        false => niffler::get_reader(Box::new(payload))?.0,
    };
    let mut elf = Vec::new();
    reader.take(length.into()).read_to_end(&mut elf)?;
    ensure!(elf.starts_with(b"\x7fELF"), "it is not compressed with gzip, xz, zstd or LZ4");
    ensure!(u32::try_from(elf.len()) == Ok(length), "it is cut short or damaged");
    Ok(elf)
}

/// The compressed kernel, and its unpacked length, which is in its last four bytes.
fn payload(image: &[u8]) -> Option<(&[u8], u32)> {
    let field = |at| usize::try_from(u32::from_le_bytes(*image.get(at..)?.first_chunk()?)).ok();
    let start = (usize::from(image[SETUP_SECTORS]) + 1) * 512 + field(PAYLOAD_OFFSET)?;
    let payload = image.get(start..)?.get(..field(PAYLOAD_LENGTH)?)?;
    Some((payload, u32::from_le_bytes(*payload.last_chunk()?))).filter(|(_, length)| *length <= LARGEST)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use niffler::{Level, compression::Format};
    use proptest::prelude::*;
    use torpor_fuzz::{config, mutated};

    use super::*;

    const ELF: &[u8] = b"\x7fELF, and then the rest of the kernel, the kernel, the kernel";

    fn word(number: usize) -> [u8; 4] {
        u32::try_from(number).unwrap().to_le_bytes()
    }

    fn bz_image(payload: &[u8]) -> Vec<u8> {
        let mut header = vec![0; 2 * 512 + 7];
        header[SETUP_SECTORS] = 1;
        header[SIGNATURE..][..4].copy_from_slice(b"HdrS");
        header[PAYLOAD_OFFSET..][..8].copy_from_slice(&[word(7), word(payload.len())].concat());
        [&header, payload, b"the decompressor"].concat()
    }

    fn in_each_format() -> Vec<Vec<u8>> {
        let packed = |format| {
            let mut bytes = Vec::new();
            niffler::get_writer(Box::new(&mut bytes), format, Level::One).unwrap().write_all(ELF).unwrap();
            bytes
        };
        let block = lz4_flex::compress(ELF);
        let lz4 = [&LZ4_MAGIC[..], &word(block.len()), &block].concat();
        // gzip ends with the length already.
        let others = [lz4, packed(Format::Lzma), packed(Format::Zstd)];
        let others = others.map(|packed| [&packed[..], &word(ELF.len())].concat());
        others.iter().chain([&packed(Format::Gzip)]).map(|payload| bz_image(payload)).collect()
    }

    #[test]
    fn each_format_gives_the_same_kernel() {
        for image in in_each_format().into_iter().chain([ELF.to_vec()]) {
            assert_eq!(unpack(image).unwrap(), ELF);
        }
    }

    #[test]
    fn a_refusal_names_its_cause() {
        let lzo = bz_image(b"\x89LZO and more\x09\0\0\0");
        assert!(unpack(lzo[..1030].to_vec()).unwrap_err().to_string().contains("cut short"));
        assert!(unpack(lzo).unwrap_err().to_string().contains("not compressed with"));
    }

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn fuzz_bz_images(image in mutated(&in_each_format())) {
            let Ok(kernel) = unpack(image.clone()) else { return Ok(()) };
            prop_assert!(kernel == image || kernel.starts_with(b"\x7fELF"));
        }
    }
}
