//! Compares images that mke2fs and debugfs make, with the marks that overlayfs would have left in them.

use std::{
    io::{self, Write},
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use torpor_diff::{Change, Files, Image, Kind, compare};

const UUID: &str = "11111111-2222-3333-4444-555555555555";
const ROOT_FEATURES: &str = "none,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file,\
                             large_file,sparse_super,sparse_super2,uninit_bg";
const DISK_FEATURES: &str = "has_journal,^resize_inode,sparse_super2,metadata_csum,64bit";
const ROOT: &str =
    "mkdir etc; mkdir lib; mkdir lib/sub; write one etc/a; write one etc/b; write long lib/sub/c
                    write one linked; ln linked lib/twin; sif linked links_count 2
                    symlink near etc/a; mknod null c 1 3; sif null mode 020666";
/// It gives user 1 the right to read, in the form that `setxattr` takes.
const ACL: &[u8] =
    b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\x01\0\0\0\x04\0\x04\0\xff\xff\xff\xff\
                     \x10\0\x04\0\xff\xff\xff\xff\x20\0\x04\0\xff\xff\xff\xff";

#[derive(Clone)]
struct Bytes {
    bytes: Arc<Vec<u8>>,
    reads: Arc<AtomicUsize>,
    /// Bytes that are read in place of the image's own.
    damage: Vec<(usize, u8)>,
}

impl Image for Bytes {
    fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.reads.fetch_add(1, Relaxed);
        let start = usize::try_from(offset).unwrap();
        let range = start..start + bytes.len();
        bytes.copy_from_slice(self.bytes.get(range.clone()).ok_or(io::ErrorKind::UnexpectedEof)?);
        self.damage
            .iter()
            .filter(|(at, _)| range.contains(at))
            .for_each(|&(at, byte)| bytes[at - start] = byte);
        Ok(())
    }
}

/// Makes an image, and runs debugfs's commands on it.
fn image(features: &str, commands: &str) -> Bytes {
    let dir = tempfile::tempdir().unwrap();
    let (long, other) = (vec![7; 10_000], [vec![7; 9_999], vec![8]].concat());
    let sources: [(_, &[u8]); 7] = [
        ("one", b"one"),
        ("two", b"two"),
        ("long", &long),
        ("other", &other),
        ("zeros", &[0; 8192]),
        ("acl", ACL),
        ("big", &[b'x'; 500]),
    ];
    for (name, bytes) in sources {
        std::fs::write(dir.path().join(name), bytes).unwrap();
    }
    let run = |line: String, input: &[u8]| {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("umask 022; chmod 644 *; PATH=$PATH:/sbin:/usr/sbin; {line}")])
            .current_dir(&dir);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        // debugfs gives its version, and then goes on after a command that fails.
        let words = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && words.lines().all(|line| line.starts_with("debugfs 1")),
            "{words}"
        );
    };
    run(
        format!("mke2fs -q -t ext4 -b 4096 -I 256 -N 256 -U {UUID} -O {features} -E root_owner=0:0 image 8M"),
        b"",
    );
    // In a command, `~` stands for a byte that is not UTF-8.
    let script = commands.bytes().map(|byte| match byte {
        b';' => b'\n',
        b'~' => 0xff,
        _ => byte,
    });
    run("debugfs -w -f - image".into(), &script.chain([b'\n']).collect::<Vec<_>>());
    Bytes {
        bytes: std::fs::read(dir.path().join("image")).unwrap().into(),
        reads: Arc::default(),
        damage: vec![],
    }
}

fn root() -> Bytes {
    image(ROOT_FEATURES, ROOT)
}

/// A disk that has been booted, and then has had these commands run in `/upper`.
fn disk(commands: &str) -> Bytes {
    image(DISK_FEATURES, &format!("mkdir upper; mkdir work; mkdir work/index; cd upper; {commands}"))
}

fn files(root: &Bytes, disk: &Bytes) -> Files {
    Files { root: Box::new(root.clone()), disk: Box::new(disk.clone()) }
}

fn text(changes: Vec<Change>) -> String {
    let word = |Change { path, change, is_dir }| {
        let sign = match change {
            Kind::Added => '+',
            Kind::Changed => '*',
            Kind::Removed => '-',
        };
        format!("{sign}{path}{}", if is_dir { "/" } else { "" })
    };
    changes.into_iter().map(word).collect::<Vec<_>>().join(" ")
}

/// What differs between two disks on one root. Skipping what is shared must make no difference.
fn between(before: &str, after: &str) -> String {
    let (root, before, after) = (root(), disk(before), disk(after));
    let [quick, full] =
        [true, false].map(|same| compare(files(&root, &before), files(&root, &after), same).unwrap());
    assert_eq!(quick, full);
    text(quick)
}

fn refusal(after: &Bytes) -> anyhow::Error {
    let root = root();
    compare(files(&root, &disk("")), files(&root, after), true).unwrap_err()
}

/// The index's name for `/linked`, which is the seventh file that `ROOT` makes after inode 11.
fn handle() -> String {
    format!("00fb1d0001{}1200000000000000", UUID.replace('-', ""))
}

#[test]
fn a_fresh_disk_and_one_with_no_journal_show_the_root() {
    let root = root();
    for fresh in [image(DISK_FEATURES, ""), image("^has_journal", "")] {
        assert_eq!(compare(files(&root, &fresh), files(&root, &disk("")), false).unwrap(), []);
    }
}

#[test]
fn all_that_is_under_an_added_or_removed_directory_is_listed() {
    assert_eq!(
        between("", "mknod lib c 0 0; mknod nothing c 0 0; mkdir new; write one new/x; write one new.txt"),
        "-/lib/ -/lib/sub/ -/lib/sub/c -/lib/twin +/new/ +/new.txt +/new/x"
    );
}

#[test]
fn a_change_of_type_lists_the_directorys_contents_too() {
    assert_eq!(
        between("", "write one etc; mkdir near; write one near/x"),
        "*/etc -/etc/a -/etc/b */near/ +/near/x"
    );
}

#[test]
fn a_copy_with_other_times_and_overlayfs_marks_is_unchanged() {
    let copies = "mkdir etc; write one etc/a; sif etc/a mtime 20010101; ea_set etc/a trusted.overlay.origin x
                  ea_set etc trusted.overlay.impure y; symlink near etc/a; mknod null c 1 3; sif null mode 020666";
    assert_eq!(between("", copies), "");
}

#[test]
fn the_last_byte_counts_though_size_and_time_are_kept() {
    let file = |source| format!("write {source} x; sif x mtime 20010101");
    assert_eq!(between(&file("long"), &file("other")), "*/x");
    assert_eq!(between(&file("long"), &file("long")), "");
}

#[test]
fn unwritten_extents_read_as_zeros() {
    let stale = "write long x; rm x; write zeros x; fallocate x 0 1";
    assert_eq!(between("write zeros x", stale), "");
}

#[test]
fn each_attribute_counts() {
    let edits = [
        "sif X mode 0104644",
        "sif X uid 65536",
        "sif X gid 1",
        "ea_set X user.k v",
        "ea_set -f big X user.k",
    ];
    let more = ["ea_set -f acl X system.posix_acl_access", "ea_set X trusted.overlay.overlay.opaque y"];
    for edit in edits.into_iter().chain(more) {
        assert_eq!(between("write one X", &format!("write one X; {edit}")), "*/X", "{edit}");
    }
    assert_eq!(between("", "mkdir etc; sif etc mode 040700; sif /upper uid 1"), "*// */etc/");
    assert_eq!(between("", "symlink near etc/b; mknod null c 1 5; sif null mode 020666"), "*/near */null");
    let far = |end| format!("symlink far {}{end}", "x".repeat(100));
    assert_eq!((between(&far(1), &far(1)), between(&far(1), &far(2))), ("".into(), "*/far".into()));
}

#[test]
fn an_acl_does_not_hide_the_attributes_after_it() {
    let acl = "mkdir etc; ea_set -f acl etc system.posix_acl_access";
    assert_eq!(between(acl, &format!("{acl}; ea_set etc trusted.overlay.opaque y")), "-/etc/a -/etc/b");
}

#[test]
fn an_opaque_directory_hides_the_lower_one_at_every_depth() {
    let remade = "mkdir lib; ea_set lib trusted.overlay.opaque y; mkdir lib/sub";
    assert_eq!(between("", remade), "-/lib/sub/c -/lib/twin");
    assert_eq!(between("", "mkdir lib; ea_set lib trusted.overlay.opaque n"), "");
}

#[test]
fn a_renamed_directory_brings_its_files() {
    let relative = "mknod etc c 0 0; mkdir cfg; ea_set cfg trusted.overlay.redirect etc";
    assert_eq!(between("", relative), "+/cfg/ +/cfg/a +/cfg/b -/etc/ -/etc/a -/etc/b");
    let absolute = "mkdir etc; ea_set etc trusted.overlay.redirect /lib/sub";
    assert_eq!(between("", absolute), "-/etc/a -/etc/b +/etc/c");
    let in_opaque =
        "mkdir x; ea_set x trusted.overlay.opaque y; mkdir x/y; ea_set x/y trusted.overlay.redirect /etc";
    assert_eq!(between("", in_opaque), "+/x/ +/x/y/ +/x/y/a +/x/y/b");
}

#[test]
fn a_write_to_a_hard_linked_file_shows_under_all_its_names() {
    let written = format!("write two linked; ln linked /work/index/{}", handle());
    assert_eq!(between("", &written), "*/lib/twin */linked");
    assert_eq!(between(&written, &written), "");
    // The name that was written to is gone, and only the index holds the copy.
    let unlinked = |source| format!("mknod linked c 0 0; write {source} /work/index/{}", handle());
    assert_eq!(between(&unlinked("one"), &unlinked("two")), "*/lib/twin");
}

#[test]
fn different_roots_are_compared() {
    let (disk, other) = (disk(""), image(ROOT_FEATURES, &ROOT.replace("write long", "write other")));
    assert_eq!(text(compare(files(&root(), &disk), files(&other, &disk), false).unwrap()), "*/lib/sub/c");
}

#[test]
fn an_untouched_root_is_not_read() {
    let (root, disk) = (root(), disk(""));
    compare(files(&root, &disk), files(&root, &disk), true).unwrap();
    // Each side reads the superblock twice, a group's descriptor and the top inode.
    assert_eq!(root.reads.load(Relaxed), 8);
}

#[test]
fn names_stay_distinguishable() {
    assert_eq!(between("", r"write one ~; write one \xff; write one é"), r"+/\\xff +/\xff +/é");
}

#[test]
fn what_cannot_be_compared_is_changed() {
    for doubtful in [
        "ea_set x trusted.overlay.metacopy y",
        "ea_set x trusted.overlay.whiteout y",
        "sif x size 0x10000000000",
    ] {
        let commands = format!("write one x; {doubtful}");
        assert_eq!(between(&commands, &commands), "*/x", "{doubtful}");
    }
}

#[test]
fn what_cannot_be_interpreted_is_refused() {
    let deep = format!("mkdir {0}; cd {0};", "d".repeat(250)).repeat(17);
    // The inode's extents lead to block 2000, and so do that block's.
    let cycle = "mkdir d; sif d block[0] 0x1f30a; sif d block[1] 0x10004; sif d block[4] 2000; sif d block[5] 0
                 zap_block -o 0 -l 1 -p 0x0a 2000; zap_block -o 1 -l 1 -p 0xf3 2000; zap_block -o 2 -l 1 -p 1 2000
                 zap_block -o 4 -l 1 -p 4 2000; zap_block -o 6 -l 1 -p 1 2000; zap_block -o 16 -l 1 -p 0xd0 2000
                 zap_block -o 17 -l 1 -p 7 2000; feature -metadata_csum";
    for (commands, reason) in [
        ("feature needs_recovery", "journal needs recovery"),
        ("write one x; sif x flags 0x10000000", "unsupported feature"),
        ("write one x; sif x flags 0x80800", "unsupported feature"),
        ("mkdir d; ln d d/again", "two names"),
        ("write one x; write two y; ln y /work/x; ln /work/x .", "same name twice"),
        ("mkdir d; sif d flags 0x81000; zap_block -f d -o 35 -l 1 -p 0xff 0", "a file system is damaged"),
        ("mkdir d; sif d size 0x8000000", "larger than 64 MiB"),
        ("mkdir d; ea_set d trusted.overlay.redirect /etc/../lib", "redirect is damaged"),
        ("cd /; rmdir upper; symlink upper work", "not a directory"),
        ("write one /work/index/00fb", "does not belong"),
        (&format!("cd /work/index; mknod {} p", handle()), "hard links is damaged"),
        (&deep, "longer than 4096"),
        (cycle, "extents are damaged"),
    ] {
        let words = format!("{:#}", refusal(&disk(commands)));
        assert!(words.contains(reason), "{commands}: {words}");
    }
}

#[test]
fn an_images_own_error_stays_in_the_chain() {
    let disk = disk("");
    for length in [0, 8192] {
        let error = refusal(&Bytes { bytes: disk.bytes[..length].to_vec().into(), ..disk.clone() });
        assert!(error.chain().any(|cause| cause.is::<io::Error>()), "{error:#}");
    }
}

#[test]
fn a_damaged_disk_gives_an_answer_or_an_error_in_few_reads() {
    let commands = format!(
        "mkdir upper; mkdir work; mkdir work/index; cd upper; mknod etc c 0 0; mkdir cfg; write long cfg/a
         ea_set cfg trusted.overlay.redirect /etc; ea_set -f big cfg/a user.k; symlink near {}
         write two linked; ln linked /work/index/{}",
        "x".repeat(100),
        handle()
    );
    let (root, mut random) = (root(), fastrand::Rng::with_seed(1));
    // Checksums stop most damage early, but a guest can compute them or turn them off.
    for features in [DISK_FEATURES, "^metadata_csum"] {
        let sound = image(features, &commands);
        let is_used =
            |&at: &usize| sound.bytes[at & !7..][..8].iter().any(|byte| !matches!(byte, 0 | 7 | b'x' | 0xff));
        let places: Vec<_> = (0..sound.bytes.len()).filter(is_used).collect();
        let mut answers = 0;
        for _ in 0..5000 {
            let edit =
                |_| (places[random.usize(..places.len())], [0, 1, 0xff, random.u8(..)][random.usize(..4)]);
            let damaged =
                Bytes { damage: (0..4).map(edit).collect(), reads: Arc::default(), ..sound.clone() };
            match compare(files(&root, &sound), files(&root, &damaged), true) {
                Ok(_) => answers += 1,
                // This is what a caught panic becomes.
                Err(error) => {
                    assert_ne!(error.to_string(), "a file system is damaged", "{:?}", damaged.damage)
                }
            }
            assert!(damaged.reads.load(Relaxed) < 200_000, "{:?}", damaged.damage);
        }
        assert!((10..4900).contains(&answers), "{answers}");
    }
}
