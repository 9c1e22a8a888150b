//! Sizes by CubeSandbox id, on directories that are laid out as Cube's source lays them out.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};

use super::{
    bare,
    du::{MIB, Xfs, reflink, write},
    pick,
    shim::ID,
};
use crate::fixture::{Host, refused, stdout};

const OTHER: &str = "ffffffffffffffffffffffffffffffff";

fn serve(host: &Host, root: &Path) {
    let [pause, snapshot, storage] = ["pausevm", "toolbox", "storage"].map(|name| root.join(name));
    host.configure(&format!(
        "[cube]\npause_dir = {pause:?}\nsnapshot_dir = {snapshot:?}\nstorage_dir = {storage:?}"
    ));
    host.start();
}

fn put(path: &Path, value: Value) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, value.to_string()).unwrap();
}

/// A pause package's three JSON files. Its volumes are named after `snapshot`.
fn package(dir: &Path, sandbox: &str, snapshot: &str, more: Value) {
    let [memory, rootfs] = ["memory", "rootfs"].map(|volume| format!("tpl-{snapshot}-{volume}"));
    let mut catalog = json!({ "kind": "pause_snapshot", "memory_vol": memory, "rootfs_vol": rootfs });
    catalog.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    put(&dir.join("catalog.json"), catalog);
    let socket = format!("/run/vc/vm//{sandbox}/cube.sock");
    put(&dir.join("snapshot/config.json"), json!({ "vsock": { "socket": socket } }));
    put(&dir.join("snapshot/state.json"), json!({}));
}

/// The layout, the four sizes in whole MiB, the generations and the files.
#[track_caller]
fn sizes(host: &Host) -> Value {
    let mut sizes = host.printed(&["sizes", ID]);
    assert_eq!(sizes, host.get(&format!("/v1/cube/sandboxes/{ID}/snapshot-sizes")));
    let bytes = "logical_bytes disk_bytes inherited_bytes cumulative_bytes";
    bytes.split(' ').for_each(|key| sizes[key] = json!(sizes[key].as_u64().map(|bytes| bytes / MIB)));
    let figures = pick(&sizes, &format!("layout {bytes} generations files"));
    assert_eq!(figures.as_array().unwrap().contains(&Value::Null), sizes["reason"].is_string(), "{sizes}");
    figures
}

fn reason(host: &Host) -> String {
    String::from_utf8(host.cli(&["sizes", ID]).stderr).unwrap()
}

#[test]
fn the_first_layout_is_a_dump_beside_a_disk() {
    let (host, dump) = (bare(), format!("pausevm/{ID}"));
    serve(&host, &host.path(""));
    let (dump, disk) = (host.path(&dump), host.path("storage/io.cubelet.internal.v1.storage/emptydir/1234"));
    let config = |disk: &Path| json!({ "disks": [{ "path": disk }, { "path": "/image", "readonly": true }] });
    put(&dump.join("config.json"), config(&disk));
    put(&dump.join("state.json"), json!({}));
    write(&disk, 2, 100);
    assert_eq!(sizes(&host), json!(["pausevm", null, null, null, null, 1, null]));
    write(&dump.join("memory-ranges"), 4, 4);
    assert_eq!(sizes(&host), json!(["pausevm", 4, 4, 0, 6, 1, 3]));
    assert!(stdout(host.cli(&["sizes", &format!("{ID}\r")])).contains("4.0 MiB"));

    write(&host.path("private"), 8, 8);
    put(&dump.join("config.json"), config(&host.path("storage/../private")));
    assert_eq!(sizes(&host), json!(["pausevm", 4, 4, 0, null, 1, 3]));
    assert!(reason(&host).contains("outside the configured directories"));
}

#[test]
fn the_second_layout_names_volumes_in_any_directory_of_the_pool() {
    let host = bare();
    serve(&host, &host.path(""));
    let (pool, homes) = (host.path("storage/cubecow-reflink/volumes"), host.path("toolbox/cubebox"));
    write(&pool.join(format!("origin/sb-{ID}-rootfs-gen0")), 1, 50);
    write(&pool.join(format!("origin/sb-{OTHER}-rootfs-gen0")), 8, 50);
    assert_eq!(sizes(&host), json!([null, null, null, null, 1, null, null]));

    package(&homes.join("snap-a/2C512M"), ID, "snap-a", json!({}));
    package(&homes.join("snap-b/2C512M.tmp"), ID, "snap-b", json!({}));
    package(&homes.join("snap-c/2C512M"), ID, "snap-c", json!({ "kind": "runtime_snapshot" }));
    package(&homes.join("snap-d/2C512M"), OTHER, "snap-d", json!({}));
    write(&pool.join("elsewhere/tpl-snap-a-memory"), 4, 512);
    assert!(reason(&host).contains(r#""tpl-snap-a-rootfs" is in no local pool"#));
    write(&pool.join("origin/tpl-snap-a-rootfs"), 2, 50);
    assert_eq!(sizes(&host), json!(["cubebox", 562, 6, 0, 7, 1, 5]));
}

#[test]
fn the_third_layout_shares_extents_with_its_template() {
    let host = bare();
    let xfs = Xfs::mount(&host);
    serve(&host, &xfs.0);
    let (pool, homes) =
        (xfs.0.join("storage/xfs/objects/volumes/t"), xfs.0.join("storage/xfs/pause-snapshots"));
    write(&pool.join("tpl-t-memory"), 16, 128);
    write(&pool.join(format!("sb-{ID}-rootfs-gen1")), 2, 32);
    for (snapshot, changed) in [("snap-z", 1), ("snap-a", 4)] {
        package(&homes.join(snapshot).join("metadata"), ID, snapshot, json!({ "backend": "xfs" }));
        symlink("metadata", homes.join(snapshot).join("2C128M")).unwrap();
        reflink(&pool.join("tpl-t-memory"), &pool.join(format!("tpl-{snapshot}-memory")));
        write(&pool.join(format!("tpl-{snapshot}-memory")), changed, 128);
        reflink(&pool.join(format!("sb-{ID}-rootfs-gen1")), &pool.join(format!("tpl-{snapshot}-rootfs")));
    }
    let older = fs::File::open(homes.join("snap-z/metadata/snapshot/config.json")).unwrap();
    older.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(sizes(&host), json!(["xfs", 160, 4, 12 + 2, 1 + 4 + 15 + 2, 2, 5]));
}

#[test]
fn what_is_remote_or_outside_the_roots_is_not_measured() {
    let host = bare();
    serve(&host, &host.path(""));
    write(&host.path("private/memory-ranges"), 1, 1);
    fs::create_dir(host.path("pausevm")).unwrap();
    symlink("../private", host.path("pausevm").join(ID)).unwrap();
    refused(&host.cli(&["sizes", ID]), 1, "no pause snapshot or volume");
    let reply = host.send("GET", "/v1/cube/sandboxes/..%2Fprivate/snapshot-sizes", "");
    reply.refused(400, "bad_request", "not a CubeSandbox id");

    package(&host.path("storage/s3/pause-snapshots/snap-a/metadata"), ID, "snap-a", json!({}));
    assert_eq!(sizes(&host), json!(["s3", null, null, null, null, 1, null]));
    assert!(reason(&host).contains(r#""s3" backend"#));

    fs::remove_dir_all(host.path("storage/s3")).unwrap();
    let (metadata, memory) =
        ("storage/xfs/pause-snapshots/snap-a/metadata", host.path("private/memory-ranges"));
    package(&host.path(metadata), ID, "snap-a", json!({ "memory_vol": memory, "rootfs_vol": memory }));
    assert_eq!(sizes(&host), json!(["xfs", null, null, null, null, 1, null]));
}
