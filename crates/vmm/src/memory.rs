//! A paused guest's RAM, seen from outside its VMM.

use std::{
    io::{self, IoSlice, IoSliceMut},
    ops::Range,
    os::fd::AsRawFd,
};

use fs_err::{self as fs, os::unix::fs::FileExt};
use linux_raw_sys::general::{PAGE_IS_FILE, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, page_region, pm_scan_arg};
use nix::{
    errno::Errno,
    sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev},
    unistd::Pid,
};
use procfs::process::{MMPermissions, MMapPath, Process};
use torpor_common::in_memory;
use torpor_system::{ranges::Ranges, size::page_size};

nix::ioctl_readwrite!(pagemap_scan, b'f', 16, pm_scan_arg);

/// One mapping of the base. There is a second for RAM above about 3 GiB.
struct Mapping {
    address: u64,
    offsets: Range<u64>,
}

pub struct GuestMemory {
    pid: Pid,
    pagemap: fs::File,
    mappings: Vec<Mapping>,
}

/// The file may have been given another name or deleted since, so only the ending of its name tells it.
fn is_a_base(mapped: &MMapPath) -> bool {
    let MMapPath::Path(path) = mapped else { return false };
    path.to_string_lossy().trim_end_matches(" (deleted)").ends_with(".mem")
}

impl GuestMemory {
    /// Succeeds only if the process maps all of a base of this many bytes privately, and can be read.
    pub fn open(pid: i32, bytes: u64) -> io::Result<Self> {
        let maps = Process::new(pid).and_then(|process| process.maps()).map_err(io::Error::other)?;
        let mut mappings: Vec<_> = maps
            .into_iter()
            .filter(|map| {
                is_a_base(&map.pathname) && map.perms.contains(MMPermissions::PRIVATE | MMPermissions::WRITE)
            })
            .map(|map| Mapping {
                address: map.address.0,
                offsets: map.offset..map.offset + map.address.1 - map.address.0,
            })
            .collect();
        mappings.sort_by_key(|mapping| mapping.offsets.start);
        let end =
            mappings.iter().try_fold(0, |at, next| (next.offsets.start == at).then_some(next.offsets.end));
        if end != Some(bytes) {
            return Err(io::Error::other("the VMM does not map its base privately from end to end"));
        }
        let pagemap = fs::File::open(format!("/proc/{pid}/pagemap"))?;
        let memory = Self { pid: Pid::from_raw(pid), pagemap, mappings };
        memory.read(0, &mut [0])?;
        Ok(memory)
    }

    /// The pages that are the guest's own copies: anonymous, in RAM or in swap.
    pub fn changed(&self) -> io::Result<Ranges> {
        match self.scan() {
            // The ioctl came with Linux 6.7.
            Err(Errno::ENOTTY) => self.walk(),
            scanned => Ok(scanned?),
        }
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.read_parts(std::iter::once(offset..offset + bytes.len() as u64), bytes)
    }

    /// Reads a few hundred parts of RAM, one after another, into the start of `buffer`.
    pub fn read_parts(&self, parts: impl Iterator<Item = Range<u64>>, buffer: &mut [u8]) -> io::Result<()> {
        let (mut remote, mut len) = (Vec::new(), 0);
        for part in parts {
            remote.extend(self.locate(part.start, in_memory(part.end - part.start)));
            len += in_memory(part.end - part.start);
        }
        whole(process_vm_readv(self.pid, &mut [IoSliceMut::new(&mut buffer[..len])], &remote)?, len)
    }

    /// Changes a few hundred parts of RAM, each at its offset, as a guest would.
    pub fn write_parts<'a>(&self, parts: impl IntoIterator<Item = (u64, &'a [u8])>) -> io::Result<()> {
        let (mut local, mut remote, mut len) = (Vec::new(), Vec::<RemoteIoVec>::new(), 0);
        for (offset, bytes) in parts {
            local.push(IoSlice::new(bytes));
            len += bytes.len();
            for part in self.locate(offset, bytes.len()) {
                match remote.last_mut() {
                    Some(last) if last.base + last.len == part.base => last.len += part.len,
                    _ => remote.push(part),
                }
            }
        }
        whole(process_vm_writev(self.pid, &local, &remote)?, len)
    }

    fn locate(&self, offset: u64, len: usize) -> impl Iterator<Item = RemoteIoVec> {
        self.mappings.iter().filter_map(move |Mapping { address, offsets }| {
            let (start, end) = (offset.max(offsets.start), (offset + len as u64).min(offsets.end));
            let base = in_memory(address + start - offsets.start);
            (start < end).then(|| RemoteIoVec { base, len: in_memory(end - start) })
        })
    }

    /// Asks the kernel, which skips the page tables that do not exist.
    fn scan(&self) -> nix::Result<Ranges> {
        let mut ranges = Ranges::default();
        let mut found = vec![page_region { start: 0, end: 0, categories: 0 }; 4096];
        for Mapping { address, offsets } in &self.mappings {
            let offset = |at: u64| at - address + offsets.start;
            let (mut start, end) = (*address, address + offsets.end - offsets.start);
            while start < end {
                let mut query = pm_scan_arg {
                    size: size_of::<pm_scan_arg>() as u64,
                    flags: 0,
                    start,
                    end,
                    walk_end: 0,
                    vec: found.as_mut_ptr() as u64,
                    vec_len: found.len() as u64,
                    max_pages: 0,
                    category_inverted: PAGE_IS_FILE.into(),
                    category_mask: PAGE_IS_FILE.into(),
                    category_anyof_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED).into(),
                    return_mask: 0,
                };
                // SAFETY: `query` and the `vec_len` regions that it points at outlive the call.
                let count = unsafe { pagemap_scan(self.pagemap.as_raw_fd(), &raw mut query) }?;
                for region in &found[..count.cast_unsigned() as usize] {
                    ranges.push(offset(region.start)..offset(region.end));
                }
                start = query.walk_end;
            }
        }
        Ok(ranges)
    }

    /// Reads one entry for every page.
    fn walk(&self) -> io::Result<Ranges> {
        const PRESENT: u64 = 1 << 63;
        const SWAPPED: u64 = 1 << 62;
        const FILE: u64 = 1 << 61;
        let page = page_size() as u64;
        let mut ranges = Ranges::default();
        let mut entries = vec![[0; 8]; 1 << 16];
        for Mapping { address, offsets } in &self.mappings {
            let mut at = offsets.start;
            while at < offsets.end {
                let count = entries.len().min(in_memory((offsets.end - at) / page));
                let position = (address + at - offsets.start) / page * 8;
                self.pagemap.read_exact_at(entries[..count].as_flattened_mut(), position)?;
                for entry in entries[..count].iter().copied().map(u64::from_ne_bytes) {
                    if entry & (PRESENT | SWAPPED) != 0 && entry & FILE == 0 {
                        ranges.push(at..at + page);
                    }
                    at += page;
                }
            }
        }
        Ok(ranges)
    }
}

fn whole(moved: usize, wanted: usize) -> io::Result<()> {
    if moved == wanted { Ok(()) } else { Err(io::Error::other("guest memory ended early")) }
}

#[cfg(test)]
mod tests {
    use torpor_system::sparse;

    use super::*;

    #[test]
    fn both_ways_of_finding_changed_pages_see_writes_and_not_reads() {
        let page = page_size();
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("base.mem");
        sparse::blank(&path, 20_000 * page as u64).unwrap();
        // SAFETY: nothing else has the file.
        let mut ram =
            unsafe { memmap2::MmapOptions::new().map_copy(&fs::File::open(&path).unwrap()) }.unwrap();
        // Enough separate runs to fill the ioctl's buffer more than once.
        let written: Vec<_> = (1..20_000).step_by(2).collect();
        written.iter().for_each(|index| ram[index * page] = 0);
        assert!(ram.iter().step_by(page).all(|byte| *byte == 0));

        let memory = GuestMemory::open(std::process::id().cast_signed(), 20_000 * page as u64).unwrap();
        let expected: Ranges =
            written.iter().map(|index| (index * page) as u64..((index + 1) * page) as u64).collect();
        assert_eq!(memory.changed().unwrap(), expected);
        assert_eq!(memory.walk().unwrap(), expected);
    }

    #[test]
    fn a_library_of_the_same_length_is_not_taken_for_it() {
        let dir = tempfile::tempdir().unwrap();
        let [base, library] = ["base.mem", "library.so"].map(|name| dir.path().join(name));
        sparse::blank(&base, page_size() as u64).unwrap();
        fs::hard_link(&base, &library).unwrap();
        let [mut ram, _library] = [&base, &library].map(|path| {
            // SAFETY: nothing else has the file.
            unsafe { memmap2::MmapOptions::new().map_copy(&fs::File::open(path).unwrap()) }.unwrap()
        });
        ram[0] = 7;

        let mut found = [0];
        GuestMemory::open(std::process::id().cast_signed(), page_size() as u64)
            .unwrap()
            .read(0, &mut found)
            .unwrap();
        assert_eq!(found, [7]);
    }
}
