//! What sandboxes see of each other's files and of the host's, and what that costs.

use std::{fs, os::unix::fs::MetadataExt};

use serde_json::json;

use crate::fixture::{Host, Mount, Tier, names, refused, setting, stdout};

tiers!(qemu, real: [
    sandboxes_share_a_volume_and_a_host_directory,
    a_data_set_is_in_no_checkpoint,
    a_full_disk_fails_a_write_and_not_a_pause,
]);

fn sandboxes_share_a_volume_and_a_host_directory(tier: Tier) {
    let outside = tempfile::tempdir().unwrap();
    let shared = outside.path().join("shared");
    fs::create_dir_all(shared.join("own")).unwrap();
    fs::write(outside.path().join("secret"), "secret").unwrap();
    std::os::unix::fs::symlink("own", shared.join("link")).unwrap();
    let host = Host::on(tier, &format!("[volumes]\nhost_prefixes = [{shared:?}]"));
    let (files, dir) = (host.create_volume("data", "8M"), shared.display());
    for (path, words) in
        [("..", "not within an allowed"), ("link", "without following"), ("none", "cannot resolve")]
    {
        refused(&host.cli(&["create", "-v", &format!("{dir}/{path}:/x")]), 1, words);
    }
    refused(&host.cli(&["create", "-v", "data:/etc/passwd/x"]), 1, "cannot mount /etc/passwd/x");
    let first =
        host.create_mounting(&["data:/data", &format!("{dir}/own:/host/own"), &format!("{dir}:/host:ro")]);
    let second = host.create_mounting(&["data:/mnt/v"]);

    first.run("cd /data; echo one >a; mkdir d; printf '#!/bin/sh\necho ran' >d/run; chmod +x d/run; ln -s d/run s; ln a b; mkfifo f; touch -d @-5.25 b");
    assert_eq!(
        second.run("cd /mnt/v; cat a; ./s; stat -c '%h %F %.2Y' a; ls; ! cat new 2>/dev/null"),
        "one\nran\n2 regular file -5.25\na\nb\nd\nf\ns"
    );
    first.run("cd /data; echo two >a; echo new >new; mv d e; cp /bin/echo .");
    assert_eq!(second.run("cd /mnt/v; cat b new; e/run; ./echo mapped"), "two\nnew\nran\nmapped");
    let append = |dir: &str| format!("for n in $(seq 100); do echo $n >>{dir}/log; done");
    std::thread::scope(|scope| {
        drop(
            [(&first, "/data"), (&second, "/mnt/v")]
                .map(|(sandbox, dir)| scope.spawn(move || sandbox.run(&append(dir)))),
        )
    });
    assert_eq!(second.run("sort /mnt/v/log | uniq -c | awk '$1 == 2' | wc -l"), "100");
    assert_eq!(first.run("mkdir /data/many; cd /data/many; touch $(seq -f a-rather-long-name-%g 300); ls | wc -l; rm -r $PWD"), "300");

    // The guest's own users own their files, and the agent's file calls work there.
    let by_agent = first.exec(json!({ "user": "agent", "command": "cd /data; umask 222; echo mine >mine; stat -c '%U %a' mine; echo no >a" }));
    assert!(
        by_agent["stdout"] == "agent 444\n" && by_agent["stderr"].as_str().unwrap().contains("denied"),
        "{by_agent}"
    );
    host.send("PUT", &first.route("/files?path=/data/e/up"), "uploaded").expect(200);
    assert_eq!(host.send("GET", &second.route("/files?path=/mnt/v/e/up"), "").text(), "uploaded");

    first.run("cd /host/own; echo out >out; ln -s ../../secret link; ! cat link && ! touch ../x && ! mknod null c 1 3 && ! chmod u+s out");
    assert_eq!(
        (fs::read(shared.join("own/out")).unwrap(), names(&shared.join("own")).len()),
        (b"out\n".into(), 2)
    );
    assert_eq!(fs::metadata(shared.join("own/out")).unwrap().mode() & 0o7777, 0o644);

    assert!(first.run("head -c 9M /dev/zero 2>&1 >/data/big; df -k /data").contains("No space left"));
    assert!(fs::metadata(files.join("big")).unwrap().len() > 7 << 20);
    // A move may make a directory grow, and a new name in the same one may not.
    first.run("cd /data/e; while true >fill$((++n)); do :; done; mv up down && ! mv down .. && rm -f fill*");
    second.run("rm /mnt/v/big; head -c 6M /dev/zero >/mnt/v/fits; df -k /mnt/v | grep ' 8192 '");
    refused(&host.cli(&["volume", "rm", "data"]), 1, "is mounted");
    assert_eq!(host.get("/v1/volumes/data")["sandboxes"], json!([first.id, second.id]));
    [first, second].iter().for_each(|sandbox| sandbox.kill());
    assert_eq!(fs::read(files.join("a")).unwrap(), b"two\n");
    stdout(host.cli(&["volume", "rm", "data"]));
}

/// `TORPOR_MODEL_DATA_MIB=1024 TORPOR_MODEL_READERS=10` is the size that the manual's figure is for.
fn a_data_set_is_in_no_checkpoint(tier: Tier) {
    let host = Host::on(tier, "");
    let (files, mebibytes) = (host.create_volume("set", "4G"), setting("TORPOR_MODEL_DATA_MIB", 48));
    let script = format!(
        "head -c {0}M /dev/urandom >large; head -c {0}M /dev/urandom | split -b 512K; cat large x* | cksum",
        mebibytes / 2
    );
    let sum =
        stdout(std::process::Command::new("sh").args(["-c", &script]).current_dir(&files).output().unwrap());
    for _ in 0..setting("TORPOR_MODEL_READERS", 1) {
        let (reader, start) = (host.create_mounting(&["set:/set:ro"]), std::time::Instant::now());
        // One file stays open.
        assert_eq!(
            reader.run("cd /set; sleep infinity <large &>/dev/null & cat large x* | cksum"),
            sum.trim()
        );
        let (time, held) = (start.elapsed(), reader.get("/metrics")["private_bytes"].as_u64().unwrap());
        reader.pause_and_settle();
        let stored = reader.size("exclusive_bytes");
        println!(
            "read {mebibytes} MiB in {time:.1?}; its VMM held {} MiB, and it takes {} KiB paused",
            held >> 20,
            stored >> 10
        );
        assert!(stored < 10 << 20);
    }
}

fn a_full_disk_fails_a_write_and_not_a_pause(tier: Tier) {
    let disk = Mount::tmpfs("2G");
    let host = Host::on_with_disk(tier, &disk);
    let files = host.create_volume("data", "1G");
    let sandbox = host.create_mounting(&["data:/data"]);
    let filler = fs::File::create(disk.path().join("filler")).unwrap();
    let take = |bytes: u64| nix::fcntl::posix_fallocate(&filler, 0, bytes.cast_signed()).unwrap();
    let (free, mut taken) = (torpor_common::files::free_space(disk.path()).unwrap(), 0);
    while host.post("/v1/volumes", json!({})).status == 201 {
        taken += 16 << 20;
        take(taken.min(free));
    }
    filler.set_len(taken - (32 << 20)).unwrap();
    let written = sandbox.run("LC_ALL=C dd if=/dev/zero of=/data/big bs=256K count=400 2>&1; true");
    let length = fs::metadata(files.join("big")).unwrap().len();
    assert!(
        written.contains("No space left") && written.contains(&format!("\n{length} bytes")),
        "{length}: {written}"
    );
    sandbox.pause();
}
