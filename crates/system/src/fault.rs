//! Named steps at which tests crash the daemon or make it fail. Release builds have none.
//!
//! `TORPOR_FAULTS` names a directory. Each step appends its name to `seen` there. A file named
//! `crash.STEP`, `panic.STEP` or `fail.STEP` is used up by the next arrival at that step; one named `hold.STEP`
//! keeps arrivals waiting until it is removed.

use std::io;

#[cfg(not(debug_assertions))]
pub fn step(_name: &str) -> io::Result<()> {
    Ok(())
}

#[cfg(debug_assertions)]
pub fn step(name: &str) -> io::Result<()> {
    use std::{fs, io::Write, path::PathBuf, time::Duration};

    let Some(dir) = std::env::var_os("TORPOR_FAULTS").map(PathBuf::from) else { return Ok(()) };
    let order = |verb| dir.join(format!("{verb}.{name}"));
    // A test may have left the daemon no descriptor for this.
    let seen = fs::File::options().append(true).create(true).open(dir.join("seen"));
    let _ = seen.and_then(|mut seen| seen.write_all(format!("{name}\n").as_bytes()));
    while order("hold").exists() {
        tokio::task::block_in_place(|| std::thread::sleep(Duration::from_millis(5)));
    }
    if fs::remove_file(order("crash")).is_ok() {
        nix::sys::signal::raise(nix::sys::signal::SIGKILL)?;
    }
    assert!(fs::remove_file(order("panic")).is_err(), "injected bug at {name}");
    match fs::remove_file(order("fail")) {
        Ok(()) => Err(io::Error::other(format!("injected I/O error at {name}"))),
        Err(_) => Ok(()),
    }
}
