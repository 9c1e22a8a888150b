//! Container images, written byte by byte.

use std::{
    fs,
    io::{Read, Write},
    path::Path,
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType;

const IS_ARM: bool = cfg!(target_arch = "aarch64");
pub const OURS: &str = if IS_ARM { "arm64" } else { "amd64" };
pub const FOREIGN: &str = if IS_ARM { "amd64" } else { "arm64" };
const OCI: &str = "application/vnd.oci.image";

/// Each entry is a path and `dir`, `-> TARGET`, `=> TARGET` for a hard link, or a file's contents.
pub fn layer(entries: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, what) in entries {
        let (kind, link, contents) = match what.split_once(' ') {
            Some(("->", target)) => (EntryType::Symlink, target, ""),
            Some(("=>", target)) => (EntryType::Link, target, ""),
            _ if *what == "dir" => (EntryType::Directory, "", ""),
            _ => (EntryType::Regular, "", *what),
        };
        let mut header = tar::Header::new_ustar();
        // The library's own setters refuse the paths that matter most here.
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_size(contents.len() as u64);
        header.set_mode(0o755);
        header.set_uid(1234);
        header.set_gid(0);
        header.set_cksum();
        archive.append(&header, contents.as_bytes()).unwrap();
    }
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&archive.into_inner().unwrap()).unwrap();
    gzip.finish().unwrap()
}

pub fn digest(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn unzipped(layer: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(layer).read_to_end(&mut plain).unwrap();
    plain
}

/// Gives its descriptor.
pub fn write_blob(dir: &Path, kind: &str, bytes: &[u8]) -> Value {
    fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
    fs::write(dir.join("blobs/sha256").join(digest(bytes)), bytes).unwrap();
    json!({ "mediaType": format!("{OCI}.{kind}"), "digest": format!("sha256:{}", digest(bytes)), "size": bytes.len() })
}

pub fn configuration(architecture: &str, layers: &[Vec<u8>]) -> String {
    let ids = Vec::from_iter(layers.iter().map(|layer| format!("sha256:{}", digest(&unzipped(layer)))));
    let (config, rootfs) =
        (json!({ "Env": ["FROM=the=image"] }), json!({ "type": "layers", "diff_ids": ids }));
    json!({ "os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs }).to_string()
}

/// Gives the manifest's descriptor.
pub fn write_image(dir: &Path, architecture: &str, layers: &[Vec<u8>]) -> Value {
    let config = write_blob(dir, "config.v1+json", configuration(architecture, layers).as_bytes());
    let layers = Vec::from_iter(layers.iter().map(|layer| write_blob(dir, "layer.v1.tar+gzip", layer)));
    let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
    write_blob(dir, "manifest.v1+json", manifest.to_string().as_bytes())
}

pub fn write_index(dir: &Path, manifest: &Value) {
    fs::write(dir.join("index.json"), json!({ "schemaVersion": 2, "manifests": [manifest] }).to_string())
        .unwrap();
}

pub fn write_layout(dir: &Path, architecture: &str, layers: &[Vec<u8>]) {
    write_index(dir, &write_image(dir, architecture, layers));
}
