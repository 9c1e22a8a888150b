//! A kernel that does nothing, for the VM on which the memory method is tried.

use torpor_common::arch::IS_ARM;

pub fn kernel() -> Vec<u8> {
    if IS_ARM { for_arm() } else { for_x86() }
}

/// Only the header of an arm64 `VmDir`, whose two instructions are `wfi` and a branch back to it.
fn for_arm() -> Vec<u8> {
    let mut header = [0; 16];
    (header[0], header[1]) = (0xd503_207f, 0x17ff_ffff);
    // Its size, and the magic number.
    (header[4], header[14]) = (64, u32::from_le_bytes(*b"ARM\x64"));
    header.map(u32::to_le_bytes).concat()
}

/// An x86-64 ELF file with a PVH entry point, whose whole program is `hlt` in a loop.
fn for_x86() -> Vec<u8> {
    const ADDRESS: u32 = 1 << 20;
    let words = |values: &[u64]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    let note = [4, 4, 18, u32::from_le_bytes(*b"Xen\0"), ADDRESS].map(u32::to_le_bytes).concat();
    let code = [0xf4, 0xeb, 0xfd];
    let (address, note_at, note_len, code_len) =
        (ADDRESS.into(), 64 + 2 * 56, note.len() as u64, code.len() as u64);
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
        // An executable for x86-64; its entry; program headers at 64; two of them, of 56 bytes.
        words(&[2 | 62 << 16 | 1 << 32, address, 64, 0, 64 << 32 | 56 << 48, 2]),
        // Type and flags, file offset, virtual and physical address, two sizes, alignment.
        words(&[1 | 5 << 32, note_at + note_len, address, address, code_len, code_len, 1]),
        words(&[4, note_at, 0, 0, note_len, note_len, 4]),
        note,
        code.to_vec(),
    ]
    .concat()
}
