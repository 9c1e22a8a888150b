//! Turning one open for writing into an open for reading, as a VMM starts.
//!
//! QEMU before 8.2 opens its memory file for writing, though it maps it privately. That file is
//! shared with other sandboxes, so a confined VMM may not. The daemon traces the new process up to
//! that call, takes the flag out and lets go, before any of a guest's bytes have been read.

use std::{io::IoSliceMut, os::unix::ffi::OsStrExt, path::Path};

use nix::{
    sys::{
        ptrace::{self, Options},
        signal::Signal,
        uio::{RemoteIoVec, process_vm_readv},
        wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid},
    },
    unistd::Pid,
};
use torpor_common::in_memory;

/// Call on the thread that started `child`, which asked to be traced. A child that exits first is
/// left to be reaped.
pub fn open_for_reading(child: Pid, path: &Path) -> nix::Result<()> {
    let wanted = [path.as_os_str().as_bytes(), b"\0"].concat();
    let mut has_options = false;
    loop {
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
        if let Ok(WaitStatus::Exited(..) | WaitStatus::Signaled(..)) = waitid(Id::Pid(child), peek) {
            return Ok(());
        }
        let signal = match waitpid(child, None)? {
            WaitStatus::PtraceSyscall(_) if rewrite(child, &wanted)? => return ptrace::detach(child, None),
            WaitStatus::Stopped(_, signal) if signal != Signal::SIGTRAP => Some(signal),
            _ => None,
        };
        if !std::mem::replace(&mut has_options, true) {
            let options =
                Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_EXITKILL;
            ptrace::setoptions(child, options)?;
        }
        ptrace::syscall(child, signal)?;
    }
}

/// Says whether this was the call.
fn rewrite(child: Pid, wanted: &[u8]) -> nix::Result<bool> {
    let mut registers = ptrace::getregs(child)?;
    #[cfg(target_arch = "x86_64")]
    let (call, path, flags) = (registers.orig_rax, registers.rsi, &mut registers.rdx);
    #[cfg(target_arch = "aarch64")]
    let (call, path, flags) = (registers.regs[8], registers.regs[1], &mut registers.regs[2]);
    let for_writing = u64::from(libc::O_RDWR.cast_unsigned());
    if call != libc::SYS_openat.cast_unsigned() || *flags & for_writing == 0 {
        return Ok(false);
    }
    let (mut found, remote) =
        (vec![0; wanted.len()], RemoteIoVec { base: in_memory(path), len: wanted.len() });
    if process_vm_readv(child, &mut [IoSliceMut::new(&mut found)], &[remote]).is_err() || found != wanted {
        return Ok(false);
    }
    *flags &= !for_writing;
    ptrace::setregs(child, registers).map(|()| true)
}
