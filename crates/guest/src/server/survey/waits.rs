//! What a thread that is blocked is waiting for, from the system call that it is in.

use std::{os::unix::fs::FileExt, time::Duration};

use nix::time::{ClockId, clock_gettime};
use procfs::process::{Process, Syscall};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// For this much time to pass, and nothing else.
    Sleep(Duration),
    /// For an event, but for no longer than this.
    Timed(Duration),
    /// To read its standard input.
    Input,
}

/// Stands for the time of a wait that a signal has restarted, since the kernel no longer says which call that was.
const UNKNOWN: Duration = Duration::from_secs(2);

/// Gives nothing for any other wait, and for a thread that is not blocked.
pub fn of(process: &Process, call: Syscall) -> Option<Wait> {
    let Syscall::Blocked { syscall_number, argument_registers: arguments, .. } = call else {
        return None;
    };
    // Reads the seconds and the fraction that an argument points to. A null pointer cannot be read.
    let time = |argument: usize, nanoseconds: u64| {
        let mut words = [[0; 8]; 2];
        process.mem().ok()?.read_exact_at(words.as_flattened_mut(), arguments[argument]).ok()?;
        let [seconds, fraction] = words.map(u64::from_ne_bytes);
        Some(
            Duration::from_secs(seconds)
                .saturating_add(Duration::from_nanos(fraction.saturating_mul(nanoseconds))),
        )
    };
    let until = |argument, clock| Some(time(argument, 1)?.saturating_sub(clock_gettime(clock).ok()?.into()));
    #[expect(clippy::cast_possible_truncation, reason = "the kernel reads the same part of the register")]
    let int = |argument: usize| arguments[argument] as libc::c_int;
    let milliseconds = |argument| int(argument).try_into().ok().map(Duration::from_millis);
    // With no descriptors to wait for, `select` and `poll` only sleep.
    let on = |count, time: Option<_>| time.map(if int(count) == 0 { Wait::Sleep } else { Wait::Timed });
    match syscall_number {
        libc::SYS_read | libc::SYS_readv if int(0) == 0 => Some(Wait::Input),
        libc::SYS_nanosleep => time(0, 1).map(Wait::Sleep),
        libc::SYS_clock_nanosleep if int(1) & libc::TIMER_ABSTIME == 0 => time(2, 1).map(Wait::Sleep),
        libc::SYS_clock_nanosleep => until(2, ClockId::from_raw(int(0))).map(Wait::Sleep),
        libc::SYS_restart_syscall => Some(Wait::Timed(UNKNOWN)),
        libc::SYS_pselect6 => on(0, time(4, 1)),
        libc::SYS_ppoll => on(1, time(2, 1)),
        libc::SYS_epoll_pwait => milliseconds(3).map(Wait::Timed),
        libc::SYS_epoll_pwait2 => time(3, 1).map(Wait::Timed),
        libc::SYS_rt_sigtimedwait => time(2, 1).map(Wait::Timed),
        libc::SYS_futex => match (int(1) & libc::FUTEX_CMD_MASK, int(1) & libc::FUTEX_CLOCK_REALTIME) {
            (libc::FUTEX_WAIT, _) => time(3, 1).map(Wait::Timed),
            (libc::FUTEX_WAIT_BITSET, 0) => until(3, ClockId::CLOCK_MONOTONIC).map(Wait::Timed),
            (libc::FUTEX_WAIT_BITSET, _) => until(3, ClockId::CLOCK_REALTIME).map(Wait::Timed),
            _ => None,
        },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => on(0, time(4, 1000)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => on(1, milliseconds(2)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => milliseconds(3).map(Wait::Timed),
        _ => None,
    }
}

/// The wait of a timer that is a descriptor, if it is armed.
pub fn of_timerfd(pid: i32, fd: i32) -> Option<Wait> {
    let info = std::fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")).ok()?;
    let (seconds, rest) = info.split_once("it_value: (")?.1.split_once(", ")?;
    let left = Duration::new(seconds.parse().ok()?, rest.split_once(')')?.0.parse().ok()?);
    (!left.is_zero()).then_some(Wait::Timed(left))
}

/// Whether any process has asked for a signal at a later time, as `alarm` and the program `timeout` do.
pub fn is_any_alarm_set() -> bool {
    let timers = std::fs::read_to_string("/proc/timer_list").unwrap_or_default();
    timers.contains(" it_real_fn,") || timers.contains(" posix_timer_fn,")
}
