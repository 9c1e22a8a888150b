//! PID 1 in a guest, or the workload on a CAPE node.

fn main() -> std::process::ExitCode {
    torpor_guest::main()
}
