//! Loading a module by its name or an alias, for the kernel and for an image that has no kmod.

use std::{collections::HashMap, ffi::CString, io::Read, path::Path};

use anyhow::{Context, ensure};
use fs_err as fs;
use nix::errno::Errno;

pub fn dir() -> nix::Result<String> {
    Ok(format!("/lib/modules/{}", nix::sys::utsname::uname()?.release().display()))
}

/// A module's name, from its file's. A dash and an underscore are the same in it.
pub fn name_of(file: &str) -> Option<String> {
    Some(file.rsplit('/').next()?.split_once(".ko")?.0.replace('-', "_"))
}

/// Its code, which may be compressed on disk.
pub fn read(file: &Path) -> anyhow::Result<Vec<u8>> {
    let mut code = Vec::new();
    niffler::from_path(file)
        .and_then(|(mut reader, _)| Ok(reader.read_to_end(&mut code)?))
        .with_context(|| format!("cannot read the module {}", file.display()))?;
    Ok(code)
}

pub fn run(arguments: &[String]) -> anyhow::Result<()> {
    const USAGE: &str =
        "usage: modprobe [-q] MODULE [PARAMETER...], or -a MODULE...; install kmod for the rest";
    let (flags, words): (Vec<_>, Vec<_>) =
        arguments.iter().map(String::as_str).partition(|word| word.starts_with('-'));
    ensure!(
        !words.is_empty() && flags.iter().all(|flag| ["-q", "-a", "-va", "-v", "--"].contains(flag)),
        USAGE
    );
    if flags.iter().any(|flag| flag.ends_with('a')) {
        return words.iter().try_for_each(|name| load(name, ""));
    }
    load(words[0], &words[1..].join(" "))
}

fn load(wanted: &str, parameters: &str) -> anyhow::Result<()> {
    let (dir, name) = (dir()?, wanted.replace('-', "_"));
    let index = |kind| fs::read_to_string(format!("{dir}/modules.{kind}")).unwrap_or_default();
    let needs = index("dep");
    let needs: HashMap<_, _> = needs
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter_map(|(file, others)| Some((name_of(file)?, (file, others))))
        .collect();
    let mut found = Vec::from_iter(needs.get(&name));
    if found.is_empty() {
        let aliases = index("alias");
        let aliases = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.rsplit_once(' '));
        found.extend(
            aliases
                .filter(|(pattern, _)| matches(pattern, &name))
                .filter_map(|(_, module)| needs.get(module)),
        );
    }
    let is_built_in = || index("builtin").lines().any(|file| name_of(file).as_ref() == Some(&name));
    ensure!(!found.is_empty() || is_built_in(), "there is no module {wanted:?} in {dir}");
    // Of several with one alias, some may be for other hardware.
    let outcomes = found.into_iter().map(|(file, others)| {
        others.split_whitespace().rev().try_for_each(|other| insert(&Path::new(&dir).join(other), ""))?;
        insert(&Path::new(&dir).join(file), parameters)
    });
    outcomes.reduce(Result::or).unwrap_or(Ok(()))
}

fn insert(file: &Path, parameters: &str) -> anyhow::Result<()> {
    match nix::kmod::init_module(&read(file)?, &CString::new(parameters)?) {
        Ok(()) | Err(Errno::EEXIST) => Ok(()),
        Err(error) => Err(error).context(format!("cannot load {}", file.display())),
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    let (Ok(pattern), Ok(name)) = (CString::new(pattern.replace('-', "_")), CString::new(name)) else {
        return false;
    };
    // SAFETY: both are strings that end in NUL.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}
