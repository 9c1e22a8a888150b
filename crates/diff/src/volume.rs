//! One ext4 image, read through ext4plus within limits.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap},
    error::Error,
    num::NonZeroU32,
    rc::Rc,
};

use anyhow::{Context, anyhow, ensure};
use ext4plus::{Ext4, Ext4Read, ReadDir, error::Ext4Error, file, inode::Inode, path::PathBuf};

use crate::{
    Image,
    attributes::{self, Attributes, Marks, number},
};

pub const BLOCK: usize = 4096;
const TOP: NonZeroU32 = NonZeroU32::new(2).unwrap();
/// This many block groups make 16 TiB.
const MOST_GROUPS: u64 = 1 << 17;
const MOST_READS: u64 = 50_000_000;
/// Each name counts 64 bytes more than its length, so this is about a million and a half of them.
const MOST_NAME_BYTES: usize = 128 << 20;
const LARGEST_DIRECTORY: u64 = 64 << 20;
/// The flags of an inode that is encrypted, sealed by fs-verity, stored inline or blind to case.
const UNSUPPORTED: u32 = 0x800 | 0x10_0000 | 0x1000_0000 | 0x4000_0000;

/// A directory's names, with their inode numbers.
pub type Listing = Rc<BTreeMap<Vec<u8>, NonZeroU32>>;

pub struct Volume {
    ext4: Ext4,
    reader: Rc<RefCell<Reader>>,
    listings: RefCell<HashMap<NonZeroU32, Listing>>,
    name_bytes: Cell<usize>,
}

struct Reader {
    image: Box<dyn Image>,
    reads: u64,
    /// How many more reads the current call may make. ext4plus would follow a cycle of extents for ever.
    allowed: u64,
    /// What was read last, which is the only way to get an inode's bytes from ext4plus.
    last: Vec<u8>,
    /// Why a read failed. It is kept here so that its type survives.
    failure: Option<anyhow::Error>,
}

impl Reader {
    fn count(&mut self) -> anyhow::Result<()> {
        self.reads += 1;
        ensure!(self.reads <= MOST_READS, "it takes more than {MOST_READS} reads of one image");
        Ok(())
    }

    fn read(&mut self, offset: u64, bytes: &mut [u8]) -> anyhow::Result<()> {
        self.count()?;
        self.allowed = self.allowed.checked_sub(1).context("a file's extents are damaged")?;
        ensure!(offset < 1 << 44, "a block's number is out of range");
        self.image.read_at(offset, bytes)?;
        (*bytes).clone_into(&mut self.last);
        Ok(())
    }
}

struct Shared(Rc<RefCell<Reader>>);

impl Ext4Read for Shared {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        let mut reader = self.0.borrow_mut();
        reader.failure = reader.read(offset, bytes).err();
        if reader.failure.is_some() { Err("the read failed".into()) } else { Ok(()) }
    }
}

/// Calls ext4plus, and lets it make that many `reads`.
fn call<T>(
    reader: &RefCell<Reader>,
    reads: u64,
    work: impl FnOnce() -> Result<T, Ext4Error>,
) -> anyhow::Result<T> {
    // The call itself counts, because a hole in a file takes time and no read.
    reader.borrow_mut().count()?;
    reader.borrow_mut().allowed = reads;
    work().map_err(|cause| reader.borrow_mut().failure.take().unwrap_or_else(|| anyhow!("{cause}")))
}

impl Volume {
    pub fn open(mut image: Box<dyn Image>) -> anyhow::Result<Self> {
        let mut superblock = [0; 1024];
        image.read_at(1024, &mut superblock)?;
        check(&superblock)?;
        let reader =
            Rc::new(RefCell::new(Reader { image, reads: 0, allowed: 0, last: vec![], failure: None }));
        let ext4 = call(&reader, MOST_GROUPS + 1, || Ext4::load(Box::new(Shared(reader.clone()))))?;
        Ok(Self { ext4, reader, listings: RefCell::default(), name_bytes: Cell::new(0) })
    }

    pub fn uuid(&self) -> [u8; 16] {
        *self.ext4.uuid().as_bytes()
    }

    pub fn top(&self) -> anyhow::Result<Node<'_>> {
        self.node(TOP)
    }

    pub fn node(&self, index: NonZeroU32) -> anyhow::Result<Node<'_>> {
        let superblock = self.ext4.superblock();
        let group = (index.get() - 1) / superblock.inodes_per_block_group();
        ensure!(group < superblock.num_block_groups(), "there is no inode {index}");
        let inode = call(&self.reader, 1, || Inode::read(&self.ext4, index))?;
        let bytes = self.reader.borrow().last.clone();
        ensure!(inode.flags().bits() & UNSUPPORTED == 0, "inode {index} uses an unsupported feature of ext4");
        ensure!(inode.links_count() > 0 && number::<2>(&bytes, 0x76)? == 0, "inode {index} is damaged");
        let read_block = |block: u32| {
            let mut bytes = vec![0; BLOCK];
            self.reader.borrow_mut().allowed = 1;
            self.reader.borrow_mut().read(u64::from(block) * BLOCK as u64, &mut bytes).map(|()| bytes)
        };
        let block =
            Some(number::<4>(&bytes, 0x68)?).filter(|&block| block != 0).map(read_block).transpose()?;
        let (attributes, mut marks) = attributes::parse(&bytes, block.as_deref())?;
        if inode.file_type().is_symlink() {
            // ext4plus tells where a target is stored from its length, and the kernel from the count of sectors.
            let has_no_data = inode.blocks() == block.map_or(0, |block| block.len() as u64 / 512);
            let size = inode.size_in_bytes();
            marks.is_doubtful |= has_no_data != (size < 60) || size > BLOCK as u64;
        }
        // A time is 32 signed bits. A large inode has two more that count how often those have wrapped, and nanoseconds.
        let extra = if number::<2>(&bytes, 0x80).unwrap_or(0) >= 12 { number::<4>(&bytes, 0x88)? } else { 0 };
        let modified =
            (i64::from(number::<4>(&bytes, 0x10)?.cast_signed()) + (i64::from(extra & 3) << 32), extra >> 2);
        Ok(Node { volume: self, inode, modified, generation: number::<4>(&bytes, 0x64)?, attributes, marks })
    }
}

/// Refuses a superblock that would make ext4plus replay a journal, panic or allocate without bound.
fn check(superblock: &[u8]) -> anyhow::Result<()> {
    let word = |at| number::<4>(superblock, at).map(u64::from);
    ensure!(number::<2>(superblock, 0x38)? == 0xef53, "it is not an ext4 file system");
    ensure!(word(0x60)? & 0x4 == 0, "its journal needs recovery, because it was not frozen or unmounted");
    ensure!(
        1024_u64.checked_shl(number::<4>(superblock, 0x18)?) == Some(4096),
        "its blocks are not of 4 KiB"
    );
    let (blocks, per_group, is_64_bit) =
        (word(0x04)? | word(0x150)? << 32, word(0x20)?, word(0x60)? & 0x80 != 0);
    ensure!(per_group > 0 && blocks.div_ceil(per_group) <= MOST_GROUPS, "it has too many block groups");
    ensure!(!is_64_bit || number::<2>(superblock, 0xfe)? == 64, "its group descriptors have an unknown size");
    Ok(())
}

/// A file of any type.
pub struct Node<'a> {
    volume: &'a Volume,
    pub inode: Inode,
    pub generation: u32,
    /// Seconds since 1970, and nanoseconds.
    pub modified: (i64, u32),
    pub attributes: Attributes,
    pub marks: Marks,
}

impl<'a> Node<'a> {
    pub fn is_dir(&self) -> bool {
        self.inode.file_type().is_dir()
    }

    pub fn child(&self, name: &[u8]) -> anyhow::Result<Option<Node<'a>>> {
        self.list()?.get(name).map(|&index| self.volume.node(index)).transpose()
    }

    pub fn list(&self) -> anyhow::Result<Listing> {
        let (Volume { ext4, reader, listings, name_bytes }, index) = (self.volume, self.inode.index);
        if let Some(known) = listings.borrow().get(&index) {
            return Ok(known.clone());
        }
        let size = self.inode.size_in_bytes();
        ensure!(self.is_dir(), "inode {index} should be a directory");
        ensure!(size <= LARGEST_DIRECTORY, "a directory is larger than {} MiB", LARGEST_DIRECTORY >> 20);
        let mut entries = call(reader, 0, || ReadDir::new(ext4.clone(), &self.inode, PathBuf::empty()))?;
        let mut listing = BTreeMap::new();
        let reads = 2 * size / BLOCK as u64 + 16;
        while let Some(entry) = call(reader, reads, || entries.next().transpose())? {
            let name = entry.file_name().as_ref().to_vec();
            name_bytes.set(name_bytes.get() + name.len() + 64);
            ensure!(
                name_bytes.get() <= MOST_NAME_BYTES,
                "the names take more than {} MiB",
                MOST_NAME_BYTES >> 20
            );
            ensure!(listing.insert(name, entry.inode).is_none(), "a directory has the same name twice");
        }
        listing.retain(|name, _| name != b"." && name != b"..");
        Ok(listings.borrow_mut().entry(index).or_insert(listing.into()).clone())
    }

    /// The target of a symbolic link.
    pub fn target(&self) -> anyhow::Result<PathBuf> {
        call(&self.volume.reader, 16, || self.inode.symlink_target(&self.volume.ext4))
    }

    /// Reads the block of a regular file that starts at `offset`.
    pub fn block<'b>(&self, offset: u64, buffer: &'b mut [u8; BLOCK]) -> anyhow::Result<&'b [u8]> {
        let length =
            call(&self.volume.reader, 16, || file::read_at(&self.volume.ext4, &self.inode, buffer, offset))?;
        Ok(&buffer[..length])
    }
}
