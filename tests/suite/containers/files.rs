//! Writing and copying files, as a shell would.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
    process::Command,
};

use crate::fixture::{Host, Tier, refused, stdout};

mod any_guest {
    use super::*;

    tiers!(stand_in, qemu, real: [a_write_goes_through_links, a_tree_with_any_names_is_copied_whole, cp_keeps_what_cp_a_keeps]);
}

tiers!(qemu, real: [a_write_reaches_the_images_files_and_a_full_disk_keeps_them]);

fn a_write_goes_through_links(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    sandbox.run("echo old and long >one; chmod 640 one; ln one two; mkdir dir; ln -s ../made dir/dangling");
    sandbox.run("ln -s dir/dangling chain; ln -s loop loop");
    let write =
        |name: &str| host.send("PUT", &sandbox.route(&format!("/files?path={name}")), name.to_owned());
    write("one").expect(200);
    write("chain").expect(200);
    assert_eq!(
        sandbox.run("cat two made; stat -c ' %h %a' one; readlink chain"),
        "onechain 2 640\ndir/dangling"
    );
    write("loop").refused(400, "bad_request", "loop of symlinks");
}

fn a_write_reaches_the_images_files_and_a_full_disk_keeps_them(tier: Tier) {
    let host = Host::with_workbench(tier);
    let sandbox = host.create();
    let write = |path: &str, contents: Vec<u8>| {
        host.send("PUT", &sandbox.route(&format!("/files?path={path}")), contents)
    };
    for path in ["/srv/image/a", "/srv/image/dangling", "/srv/image/e", "/proc/sys/kernel/domainname"] {
        write(path, b"new\n".into()).expect(200);
    }
    let look = "cd /srv/image; cat a-twin nowhere /proc/sys/kernel/domainname; getfattr --only-values -n user.note e";
    assert_eq!(sandbox.run(look), "new\nnew\nnew\ntwo\nlines");

    sandbox.run("fallocate -l $(($(df --output=avail . | tail -n 1) - 1500))K big");
    // The second fits once, and not beside the copy that arrives first.
    for (path, size) in [("/srv/work/new", 3 << 20), ("/srv/image/a", 1 << 20)] {
        write(path, vec![1; size]).refused(507, "no_disk_space", "a larger --disk");
    }
    fs::write(host.path("large"), vec![1; 3 << 20]).unwrap();
    refused(&host.cli(&["cp", "large", &format!("{}:.", sandbox.id)]), 1, "a larger --disk");
    assert_eq!(sandbox.run("ls -A; cat /srv/image/a"), "big\nnew");
}

fn a_tree_with_any_names_is_copied_whole(tier: Tier) {
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let dir = host.path("tree").join(OsStr::from_bytes(b"d\xe9j\xe0"));
    fs::create_dir_all(&dir).unwrap();
    for name in [&b"caf\xe9"[..], b"caf\xe8", b"new\nline", b"50%+&=#?", b"z"].map(OsStr::from_bytes) {
        fs::write(dir.join(name), name.as_bytes()).unwrap();
        symlink(dir.join(name).strip_prefix(host.path("tree")).unwrap(), host.path("tree").join(name))
            .unwrap();
    }
    let inside = format!("{}:tree", sandbox.id);
    stdout(host.cli(&["cp", "tree", &inside]));
    assert_eq!(sandbox.run("cat tree/caf$'\\xe9' | od -An -tx1"), " 63 61 66 e9");
    stdout(host.cli(&["cp", &inside, "back"]));
    stdout(
        Command::new("diff")
            .args(["-r", "--no-dereference"])
            .args(["tree", "back"].map(|name| host.path(name)))
            .output()
            .unwrap(),
    );
}

fn cp_keeps_what_cp_a_keeps(tier: Tier) {
    const MAKE: &str = r#"mkdir tree && cd tree
        mkdir empty closed sticky && chmod 1777 sticky
        echo old >old && ln old closed/twin && ln -s old link && ln -s nowhere dangling && mkfifo -m 640 fifo
        echo secret >private && chmod 400 private && echo 'echo ran' >tool && chmod 751 tool && : >' -a b'
        deep=$(printf 'd/%.0s' $(seq 200)) && mkdir -p $deep && echo bottom >$deep/file
        chmod 555 closed
        touch -d '2020-02-03 04:05:06.123456789' old empty closed . && touch -hd 2001-01-01 link fifo
        cd .. && cp -a tree reference"#;
    const DESCRIBE: &str = r"find . ! -type d -printf '%p %y %m %n %s %T@ %l\n' -o -printf '%p %m %T@\n' | LC_ALL=C sort
        find . -type f -print0 | LC_ALL=C sort -z | xargs -0 cat";
    let host = Host::on(tier, "");
    let sandbox = host.create();
    let on_host = |dir: &str, script: &str| {
        let output = Command::new("sh").args(["-ec", script]).current_dir(host.path(dir)).output();
        stdout(output.unwrap()).trim_end().to_owned()
    };
    on_host("", MAKE);
    let (expected, inside) = (on_host("reference", DESCRIBE), format!("{}:tree", sandbox.id));
    stdout(host.cli(&["cp", "tree", &inside]));
    assert_eq!(sandbox.run(&format!("cd tree; {DESCRIBE}")), expected);
    stdout(host.cli(&["cp", &inside, "back"]));
    assert_eq!(on_host("back", DESCRIBE), expected);

    // A guest's program never becomes set-id on the host.
    sandbox.run("chmod 6755 tree/tool; chmod u+w tree/closed");
    stdout(host.cli(&["cp", &format!("{inside}/tool"), "tool"]));
    assert_eq!(on_host("", "chmod u+w */closed; stat -c %a tool"), "755");
}
