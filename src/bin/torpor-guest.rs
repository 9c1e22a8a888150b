//! PID 1 in a guest.

fn main() -> std::process::ExitCode {
    torpor::guest_main()
}
