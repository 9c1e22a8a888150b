//! Moving sandboxes, snapshots and templates between daemons.

use std::fs;

use serde_json::{Value, json};

use crate::{
    episode::STEPS,
    fixture::{Host, Tier, refused, request, stdout},
};

tiers!(stand_in, stand_in_cube, qemu, real: [everything_moves_whole_or_thin]);

const MAGIC: &[u8] = b"torpor archive 1\n";

fn export(host: &Host, arguments: &[&str]) -> String {
    let file = host.path(&arguments.concat()).to_str().unwrap().to_owned();
    stdout(host.cli(&[&["export", "--output", &file], arguments].concat()));
    file
}

fn everything_moves_whole_or_thin(tier: Tier) {
    let here = Host::on(tier.clone(), "");
    let there = Host::stopped(tier.clone(), "");
    there.start();
    let import =
        |arguments: &[&str]| json!({ "id": stdout(there.cli(&[&["import"], arguments].concat())).trim() });
    let sandbox = here.create_with(json!({ "metadata": { "job": "é" }, "env": { "GIVEN": "yes" } }));
    let mut proof = vec![("echo $GIVEN; cat mark", "yes\nkept")];
    sandbox.run("echo kept >mark");
    if tier.is_real {
        STEPS[..10].iter().for_each(|(command, _)| drop(sandbox.run(command)));
        proof.extend([STEPS[7], STEPS[9]]);
    } else {
        stdout(there.cli(&["template", "rm", "default"]));
    }
    let check = |moved: crate::fixture::Sandbox| {
        proof.iter().for_each(|(command, printed)| assert_eq!(moved.run(command), *printed));
        moved.kill();
    };

    let moved = there.sandbox(&import(&[&export(&here, &[&sandbox.id])]));
    assert_eq!((moved.state(), &moved.get("")["metadata"]["job"]), ("running".into(), &json!("é")));
    check(moved);

    let snapshot = sandbox.snapshot();
    sandbox.pause();
    let thin = export(&here, &[&sandbox.id, "--thin"]);
    let size = fs::metadata(&thin).unwrap().len();
    eprintln!("thin, it takes {size} bytes");
    assert!(size <= 12 << 20 && sandbox.state() == "paused");
    refused(&there.cli(&["import", &thin]), 1, "export the template \"default\"");
    let template = export(&here, &["default"]);
    import(&[&template]);
    refused(&there.cli(&["import", &template]), 1, "already");
    let moved = there.sandbox(&import(&[&thin]));
    assert_eq!(moved.state(), "paused");
    check(moved);
    import(&[&export(&here, &[&snapshot, "--thin"]), "--name", "moved"]);
    check(there.create_with(json!({ "template": "moved" })));
    assert_eq!(there.fsck(&[]).1, [""; 0]);
}

/// Gives an archive with a right checksum, whatever `change` does to what is inside it.
fn repacked(archive: &[u8], change: impl FnOnce(&mut Value, &mut Vec<u8>)) -> Vec<u8> {
    let plain = zstd::decode_all(archive.strip_prefix(MAGIC).unwrap()).unwrap();
    let (length, rest) = plain.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u32::from_be_bytes(*length) as usize);
    let (mut header, mut data) = (serde_json::from_slice(header).unwrap(), data.to_vec());
    change(&mut header, &mut data);
    let header = header.to_string();
    let plain = [&u32::try_from(header.len()).unwrap().to_be_bytes(), header.as_bytes(), &data].concat();
    [MAGIC, &zstd::encode_all(&plain[..], 1).unwrap()].concat()
}

fn sample(host: &Host) -> Vec<u8> {
    let sandbox = host.create();
    sandbox.run("echo kept >mark");
    sandbox.pause();
    let archive = host.send("GET", &sandbox.route("/export"), "").body.to_vec();
    sandbox.kill();
    archive
}

#[test]
fn a_cut_altered_oversized_or_hostile_archive_leaves_nothing() {
    let host = Host::plain();
    let good = sample(&host);
    let set = |pointer: &str, value: Value| {
        repacked(&good, |header, _| *header.pointer_mut(pointer).unwrap() = value)
    };
    let configured = |change: fn(&mut Value)| {
        repacked(&good, |header, _| {
            let mut config = serde_json::from_str(header["contents"]["config"].as_str().unwrap()).unwrap();
            change(&mut config);
            header["contents"]["config"] = config.to_string().into();
        })
    };
    let mut altered = good.clone();
    *altered.last_mut().unwrap() ^= 1;
    for (archive, status, words) in [
        (vec![], 400, "not one that"),
        (b"torpor archive 2\n".to_vec(), 400, "upgrade torpor"),
        (good[..good.len() - 1].to_vec(), 400, "cut short"),
        ([&good[..], b"more"].concat(), 400, "altered"),
        (altered, 400, "altered"),
        (repacked(&good, |_, data| data[0] = 1), 400, "out of place"),
        (set("/contents/data_bytes", 1.into()), 400, "more than it says"),
        (set("/contents/files/disk", u64::MAX.into()), 400, "too large"),
        (set("/contents/files/memory", 4096.into()), 400, "cannot use the archive"),
        (
            repacked(&set("/contents/files/disk", (8u64 << 40).into()), |header, _| {
                header["contents"]["data_bytes"] = (8u64 << 40).into()
            }),
            507,
            "disk",
        ),
        (set("/contents/vmm/version", "1.0".into()), 409, "made by stand-in 1.0"),
        (set("/cpu_features", json!(["avx9000"])), 409, "avx9000"),
        (configured(|config| config["disks"][0]["path"] = "/etc/hostname".into()), 400, "/disks/0/path"),
        (configured(|config| config["disks"][0]["image_type"] = "Qcow2".into()), 400, "a disk"),
        (configured(|config| config["serial"] = json!({ "mode": "File", "file": "x" })), 400, "/serial/file"),
        (configured(|config| config["serial"] = json!(["x", "File"])), 400, "a list"),
        (configured(|config| config["memory"]["zones"][0]["shared"] = true.into()), 400, "its memory"),
        (configured(|config| config["fs"] = json!([{ "tag": "host" }])), 400, "fs"),
    ] {
        let reply = host.send("POST", "/v1/import", archive);
        assert!(reply.status == status && reply.text().contains(words), "{words}: {}", reply.text());
    }
    assert!(host.sandboxes().is_empty());
    host.assert_no_leaks();
}

#[test]
fn a_mutated_archive_is_refused_or_runs() {
    let host = Host::plain();
    let (good, mut random) =
        (sample(&host), fastrand::Rng::with_seed(crate::fixture::setting("TORPOR_FUZZ_SEED", 1)));
    for _ in 0..crate::fixture::setting("TORPOR_FUZZ_CASES", 200) {
        let mut plain = zstd::decode_all(&good[MAGIC.len()..]).unwrap();
        let at = random.usize(..plain.len().min(3000));
        plain[at] = if random.bool() { random.u8(b'0'..=b'9') } else { random.u8(..) };
        let reply =
            host.send("POST", "/v1/import", [MAGIC, &zstd::encode_all(&plain[..], 1).unwrap()].concat());
        assert!(reply.status != 500, "at {at}: {}", reply.text());
        assert_eq!(
            host.sandboxes().iter().map(|sandbox| sandbox.kill()).count(),
            usize::from(reply.status == 201 && reply.expect(201)["sandbox"].is_object())
        );
    }
}

#[test]
fn a_crash_or_an_error_at_any_step_leaves_a_whole_copy_or_none() {
    let host = Host::plain();
    let (archive, source) = (sample(&host), host.create());
    source.run("echo kept >mark");
    for (method, path, body) in
        [("GET", source.route("/export?thin=true"), vec![]), ("POST", "/v1/import".into(), archive)]
    {
        host.steps();
        assert!(host.send(method, &path, body.clone()).status < 300);
        for step in std::collections::BTreeSet::from_iter(host.steps()) {
            for verb in ["crash", "fail"] {
                let order = host.inject(verb, &step);
                drop(request(&host.socket, method, &path, body.clone()));
                crate::fixture::until(&step, || !order.exists());
                host.crash_and_restart();
                for sandbox in host.sandboxes() {
                    assert_eq!(sandbox.run("cat mark"), "kept", "{verb} at {step}");
                    (sandbox.id != source.id).then(|| sandbox.kill());
                }
                host.assert_no_leaks();
            }
        }
    }
}

#[test]
fn an_archive_of_the_first_format_opens() {
    let host = Host::plain();
    if let Some(path) = std::env::var_os("TORPOR_NEW_ARCHIVE") {
        fs::write(path, repacked(&sample(&host), |header, _| header["cpu_features"] = json!([]))).unwrap();
    }
    let archive = fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stores/archive-1")).unwrap();
    assert_eq!(host.sandbox(&host.send("POST", "/v1/import", archive).expect(201)).run("cat mark"), "kept");
}
