//! Starting a process in a cell.
//!
//! The standard library cannot start one inside a cgroup, and moving one there afterwards waits for
//! an RCU grace period, which is longer than a whole resume.

use std::{
    convert::Infallible,
    ffi::{CString, OsString, c_char},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use fs_err as fs;
use nix::{
    errno::Errno,
    sched::{CloneFlags, setns},
    sys::{
        prctl,
        signal::{SIGKILL, kill},
        stat::{Mode, fchmod},
        wait::waitpid,
    },
    unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, fchdir, fchown, setsid},
};

use super::{trace, vfork};
use crate::jail::Confinement;

pub struct Launch<'a> {
    pub program: &'a Path,
    pub arguments: Vec<OsString>,
    pub dir: &'a fs::File,
    /// Its standard error. A failure to confine or to execute it is told there, with status 126.
    pub log: &'a fs::File,
    /// Files that its user is to own.
    pub writable: &'a [PathBuf],
    /// A file that it will ask to write to, by this path, and needs only to read.
    pub only_reads: Option<&'a Path>,
}

/// What was being done, and why it failed.
type Failure = (&'static str, Errno);

impl Launch<'_> {
    /// Gives the pid of a child that has no environment, and no descriptor of the daemon's.
    pub fn spawn(&self, confinement: &Confinement) -> io::Result<i32> {
        let words = [self.program.as_os_str()].into_iter().chain(self.arguments.iter().map(AsRef::as_ref));
        let words = words.map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?;
        let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
        let null = fs::File::options().read(true).write(true).open("/dev/null")?;
        let writable = self.writable.iter().map(fs::File::open).collect::<io::Result<Vec<_>>>()?;
        let child = || {
            let Err((doing, cause)) = self.become_vmm(confinement, &null, &writable, &argv);
            for words in ["cannot ", doing, ": ", cause.desc()] {
                let _ = nix::unistd::write(self.log, words.as_bytes());
            }
        };
        // SAFETY: the child only makes system calls.
        let pid =
            unsafe { vfork::run(confinement.cgroup.as_ref(), confinement.first_uid.is_some(), &child) }?;
        let child = Pid::from_raw(pid);
        let traced = self.traced(confinement).map_or(Ok(()), |path| trace::open_for_reading(child, path));
        if traced.is_err() {
            let _ = kill(child, SIGKILL).and_then(|()| waitpid(child, None));
        }
        Ok(traced.map(|()| pid)?)
    }

    /// With the daemon's user, a VMM may open whatever the daemon made.
    fn traced(&self, confinement: &Confinement) -> Option<&Path> {
        self.only_reads.filter(|_| confinement.first_uid.is_some())
    }

    /// Runs in the child, where nothing may allocate or take a lock.
    fn become_vmm(
        &self,
        confinement: &Confinement,
        null: &fs::File,
        writable: &[fs::File],
        argv: &[*const c_char],
    ) -> Result<Infallible, Failure> {
        let Confinement { network, mounts, first_uid, .. } = *confinement;
        let enter = || {
            // A session of its own keeps the daemon's terminal and exit from signalling it.
            setsid()?;
            dup2_stdin(null)?;
            dup2_stdout(null)?;
            dup2_stderr(self.log)?;
            network.map_or(Ok(()), |network| setns(network, CloneFlags::CLONE_NEWNET))?;
            mounts.map_or(Ok(()), |mounts| setns(mounts, CloneFlags::CLONE_NEWNS))?;
            fchdir(self.dir)
        };
        enter().map_err(|cause| ("enter its namespaces", cause))?;
        if let Some(first_uid) = first_uid {
            become_user(first_uid, self.log, writable)
                .map_err(|cause| ("give it a user of its own", cause))?;
        }
        if self.traced(confinement).is_some() {
            nix::sys::ptrace::traceme().map_err(|cause| ("trace it, which QEMU before 8.2 needs", cause))?;
        }
        // SAFETY: `argv` and the empty environment end in null pointers. No descriptor is closed before the exec.
        unsafe {
            // The daemon's own descriptors close anyway. This is for any that it inherited.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            libc::execve(argv[0], argv.as_ptr(), [std::ptr::null()].as_ptr());
        }
        Err(("execute it", Errno::last()))
    }
}

/// These calls change one thread. The C library's would signal threads that the child does not have.
fn become_user(first: u32, log: &fs::File, writable: &[fs::File]) -> nix::Result<()> {
    // Its own pid is 1. This /proc has the host's.
    let mut digits = [0; 16];
    // SAFETY: the kernel writes no more than the buffer's length.
    let length = unsafe { libc::readlink(c"/proc/self".as_ptr(), digits.as_mut_ptr().cast(), digits.len()) };
    let digits = digits[..Errno::result(length)?.cast_unsigned()].iter();
    let id = first + digits.fold(0, |pid, digit: &u8| pid * 10 + u32::from(digit - b'0'));
    writable.iter().try_for_each(|file| fchown(file, Some(id.into()), Some(id.into())))?;
    // It opens the log again, by its name in /proc.
    fchown(log, None, Some(id.into()))?;
    fchmod(log, Mode::from_bits_truncate(0o620))?;
    prctl::set_no_new_privs()?;
    let [keep, clear] = [libc::SECBIT_NO_SETUID_FIXUP, libc::PR_CAP_AMBIENT_CLEAR_ALL].map(i64::from);
    // SAFETY: the only memory passed is the list of one group.
    unsafe {
        // Capabilities then last until the exec, so the program may lie where only root can reach.
        Errno::result(libc::prctl(libc::PR_SET_SECUREBITS, keep))?;
        Errno::result(libc::prctl(libc::PR_CAP_AMBIENT, clear, 0i64, 0i64, 0i64))?;
        Errno::result(libc::syscall(libc::SYS_setgroups, 1, &first))?;
        Errno::result(libc::syscall(libc::SYS_setresgid, id, id, id))?;
        Errno::result(libc::syscall(libc::SYS_setresuid, id, id, id)).map(drop)
    }
}
