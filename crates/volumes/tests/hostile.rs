//! Calls that a guest's kernel would never cause, as a guest that has replaced its agent could make them.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::PathBuf,
};

use torpor_protocol::mounts::{Action, Answer, Call, Changes, Mount, Place};
use torpor_system::id::Id;
use torpor_volumes::{Mounted, Settings, Volumes};

struct World {
    dir: tempfile::TempDir,
    mounted: Mounted,
}

fn at(path: &str) -> Place {
    Place { path: path.into(), id: None }
}

fn make(name: &str, mode: u32) -> Action {
    Action::Make { name: name.into(), mode, uid: 0, gid: 0 }
}

impl World {
    /// `shared/mine` is mounted on `/rw` and on `/ro`, and has links to the file `secret` that is outside.
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let [state, shared, mine, secret] =
            ["state", "shared", "shared/mine", "secret"].map(|name| dir.path().join(name));
        [&state, &mine].iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
        [&secret, &mine.join("file")].iter().for_each(|file| fs::write(file, "as it was").unwrap());
        for (name, target) in
            [("absolute", &*secret), ("relative", "../../secret".as_ref()), ("up", "../..".as_ref())]
        {
            symlink(target, mine.join(name)).unwrap();
        }
        let settings = Settings { host_prefixes: vec![shared], ..Settings::default() };
        let host_path = Some(mine.to_str().unwrap().to_owned());
        let mount = |path: &str| Mount {
            volume: None,
            host_path: host_path.clone(),
            path: path.into(),
            read_only: path == "/ro",
        };
        let volumes = Volumes::open(&state, settings, Box::new(|_| true)).unwrap();
        Self { mounted: volumes.mount(Id::random(), vec![mount("/rw"), mount("/ro")]), dir }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("shared/mine").join(name)
    }

    /// Gives the error's number, or 0.
    fn send(&self, mount: &str, path: &str, action: Action, is_repeat: bool) -> i32 {
        let call = Call { mount: mount.into(), file: at(path), action, is_repeat };
        if let (Answer::Failed { errno }, _) = self.mounted.answer(call, b"data") { errno } else { 0 }
    }

    fn call(&self, path: &str, action: Action) -> i32 {
        self.send("/rw", path, action, false)
    }
}

fn on_a_file() -> [Action; 4] {
    [
        Action::Read { offset: 0, size: 100 },
        Action::Write { offset: 0, appends: false },
        Action::Change(Changes { size: Some(0), ..Changes::default() }),
        Action::List { from: 0 },
    ]
}

fn on_an_entry(name: &str) -> [Action; 5] {
    [
        make(name, libc::S_IFREG),
        Action::Remove { name: name.into(), is_dir: false },
        Action::Rename { name: name.into(), to: at(""), new_name: "taken".into(), replaces: true },
        Action::Rename { name: "file".into(), to: at(""), new_name: name.into(), replaces: true },
        Action::Lookup { name: name.into() },
    ]
}

#[test]
fn no_link_or_path_leads_out_as_root() {
    let world = World::new();
    let secret = world.dir.path().join("secret");
    let before = fs::metadata(&secret).unwrap();
    assert_eq!(world.call("file", Action::Read { offset: 0, size: 100 }), 0);
    for path in ["../../secret", secret.to_str().unwrap(), "up/secret", "..", "up/.", "up/", "absolute/", "/"]
    {
        for action in on_a_file() {
            assert_ne!(world.call(path, action.clone()), 0, "{path}: {action:?}");
        }
        for action in on_an_entry(path) {
            assert_ne!(world.call("", action.clone()), 0, "{action:?}");
        }
        assert_ne!(world.call("file", Action::Link { to: at(path), new_name: "link".into() }), 0);
    }
    for link in ["absolute", "relative", "up"] {
        on_a_file().into_iter().for_each(|action| assert_ne!(world.call(link, action), 0));
        assert_ne!(world.call(link, Action::Lookup { name: "secret".into() }), 0);
        // These act on the link itself.
        let changes =
            Changes { mode: Some(0o777), uid: Some(7), modified: Some((5, 0)), ..Changes::default() };
        assert_eq!(world.call(link, Action::Change(changes)), 0);
        assert_eq!(world.call(link, Action::Link { to: at(""), new_name: format!("{link}2").into() }), 0);
        assert_eq!(
            fs::symlink_metadata(world.path(link))
                .map(|found| (found.uid(), found.mtime(), found.nlink()))
                .unwrap(),
            (7, 5, 2)
        );
    }
    let after = fs::metadata(&secret).unwrap();
    assert_eq!((after.ctime(), after.ctime_nsec()), (before.ctime(), before.ctime_nsec()));

    // The mounted directory itself is swapped for a link.
    fs::rename(world.path(""), world.dir.path().join("shared/other")).unwrap();
    symlink("other", world.dir.path().join("shared/mine")).unwrap();
    assert_eq!(world.call("file", Action::Stat), libc::EIO);
}

#[test]
fn a_read_only_mount_takes_no_change_as_root() {
    let world = World::new();
    let actions = on_a_file().into_iter().chain(on_an_entry("file")).chain([Action::Hold, Action::Release]);
    for action in actions.filter(Action::writes) {
        assert_eq!(world.send("/ro", "file", action, false), libc::EROFS);
    }
    assert_eq!(world.send("/other", "file", Action::Stat, false), libc::ESTALE);
}

#[test]
fn no_device_or_setuid_file_is_made_or_used_as_root() {
    let world = World::new();
    let mode = |name| fs::metadata(world.path(name)).unwrap().mode() & 0o7777;
    let chmod = |mode| Action::Change(Changes { mode: Some(mode), ..Changes::default() });
    let link = || Action::Link { to: at(""), new_name: "link".into() };
    for kind in [libc::S_IFCHR, libc::S_IFBLK] {
        assert_eq!(world.call("", make("device", kind | 0o666)), libc::EPERM);
    }
    assert_eq!((world.call("", make("new", libc::S_IFREG | 0o6755)), mode("new")), (0, 0o755));
    assert_eq!([0o4755, 0o2755].map(|mode| world.call("new", chmod(mode))), [libc::EPERM; 2]);

    // These are the operator's own.
    for change in [
        Action::Write { offset: 0, appends: false },
        Action::Change(Changes { size: Some(1), ..Changes::default() }),
    ] {
        fs::set_permissions(world.path("file"), fs::Permissions::from_mode(0o6755)).unwrap();
        assert_eq!(
            (world.call("file", link()), world.call("file", change), mode("file")),
            (libc::EPERM, 0, 0o755)
        );
    }
    let null = rustix::fs::makedev(1, 3);
    rustix::fs::mknodat(
        rustix::fs::CWD,
        world.path("null"),
        rustix::fs::FileType::CharacterDevice,
        0o600.into(),
        null,
    )
    .unwrap();
    assert_eq!(world.call("", make("fifo", libc::S_IFIFO | 0o666)), 0);
    for action in on_a_file() {
        assert!(world.call("null", action.clone()) != 0 && world.call("fifo", action) != 0);
    }
    assert_eq!([world.call("null", chmod(0o666)), world.call("null", link())], [libc::EPERM; 2]);
}

#[test]
fn a_call_that_is_sent_again_takes_effect_once_as_root() {
    let world = World::new();
    for (path, action) in [
        ("", make("new", libc::S_IFREG | 0o644)),
        ("new", Action::Write { offset: 0, appends: true }),
        ("new", Action::Link { to: at(""), new_name: "link".into() }),
        ("", Action::Rename { name: "link".into(), to: at(""), new_name: "last".into(), replaces: false }),
        ("", Action::Remove { name: "new".into(), is_dir: false }),
    ] {
        assert_eq!(
            [false, true].map(|is_repeat| world.send("/rw", path, action.clone(), is_repeat)),
            [0, 0],
            "{action:?}"
        );
    }
    assert_eq!(fs::read(world.path("last")).unwrap(), b"data");
    assert_eq!(world.call("", make("last", libc::S_IFREG)), libc::EEXIST);
}
