//! The README's first job.

use std::{path::Path, process::Command};

use super::{has, world::in_world};
use crate::fixture::{Host, TORPOR, Tier, stdout};

tiers!(qemu, real: [the_first_job_runs_with_no_key_and_no_network]);

fn the_first_job_runs_with_no_key_and_no_network(tier: Tier) {
    let job = include_str!("../../../README.md").split_once("### Run an agent").unwrap().1;
    let job = job.split("```").nth(1).unwrap().strip_prefix("sh\ntorpor template build").unwrap();
    in_world(|_| {
        // The host has its template already, and the model is made to think for less long.
        let host = Host::on(tier, "");
        let script = format!(
            "trap 'kill $model 2>/dev/null || :' EXIT; {}",
            job.replace("model.py", "model.py --think 2")
        );
        let path =
            format!("{}:{}", Path::new(TORPOR).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("bash");
        shell.args(["-ec", &script]).current_dir(env!("CARGO_MANIFEST_DIR"));
        let said = stdout(shell.env("PATH", path).env("TORPOR_SOCKET", &host.socket).output().unwrap());
        has(&said, "$ echo $(($(cat number) ** 2))");
        assert_eq!(said.matches(" demo ").count(), 4, "{said}");
        assert!(said.lines().rev().take(2).all(|line| line.parse::<u32>().is_ok()), "{said}");
    });
}
