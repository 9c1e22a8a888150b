//! Making a child that shares the daemon's memory until it executes a program, as `posix_spawn` does.
//!
//! A `fork` would copy the daemon's page tables, and have it fault on each page that it next writes. The C library has
//! no such call that takes a cgroup or a pid namespace.

use std::{arch::asm, io, mem::MaybeUninit, os::fd::AsRawFd};

use fs_err as fs;
use linux_raw_sys::general::{CLONE_INTO_CGROUP, CLONE_NEWPID, CLONE_VFORK, CLONE_VM, SIGCHLD, clone_args};

/// Runs `child` in a new process, and gives its pid once it has executed a program or exited. It exits with status 126 if
/// `child` returns.
///
/// A confined child is the first process of a pid namespace. The kernel ends all that it forks before
/// it frees its pid, and so its user id, for another VMM.
///
/// # Safety
///
/// `child` may only make system calls. It must not allocate, take a lock or panic.
pub unsafe fn run(cgroup: Option<&fs::File>, is_confined: bool, child: &dyn Fn()) -> io::Result<i32> {
    let mut stack = [MaybeUninit::<u128>::uninit(); 4096];
    let (bottom, size) = (stack.as_mut_ptr() as u64, size_of_val(&stack) as u64);
    let flags = u64::from(CLONE_VM | CLONE_VFORK | if is_confined { CLONE_NEWPID } else { 0 });
    let arguments = cgroup.map(|cgroup| clone_args {
        flags: CLONE_INTO_CGROUP | flags,
        exit_signal: SIGCHLD.into(),
        cgroup: cgroup.as_raw_fd().cast_unsigned().into(),
        stack: bottom,
        stack_size: size,
        // SAFETY: the rest are numbers, and zero leaves each unused.
        ..unsafe { std::mem::zeroed() }
    });
    let (call, first, second) = match &arguments {
        Some(arguments) => {
            (libc::SYS_clone3, std::ptr::from_ref(arguments) as u64, size_of::<clone_args>() as u64)
        }
        // Containers often forbid clone3.
        None => (libc::SYS_clone, flags | u64::from(SIGCHLD), bottom + size),
    };
    let (entry, child) = (enter as extern "C" fn(&&dyn Fn()) -> !, &raw const child);
    let outcome: i64;
    // SAFETY: the child starts on `stack`, calls `enter` and never comes back. This thread waits meanwhile, so all that the
    // child borrows stays alive.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", "test rax, rax", "jnz 2f", "mov rdi, r13", "call r12", "2:",
            inlateout("rax") call => outcome, in("rdi") first, in("rsi") second, in("r12") entry, in("r13") child,
            out("rcx") _, out("r11") _);
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", "cbnz x0, 2f", "mov x0, x10", "blr x9", "2:",
            in("x8") call, inlateout("x0") first => outcome, in("x1") second, in("x9") entry, in("x10") child);
    }
    let outcome = i32::try_from(outcome).map_err(io::Error::other)?;
    if outcome < 0 { Err(io::Error::from_raw_os_error(-outcome)) } else { Ok(outcome) }
}

extern "C" fn enter(child: &&dyn Fn()) -> ! {
    child();
    // SAFETY: this runs none of the parent's exit handlers.
    unsafe { libc::_exit(126) }
}
