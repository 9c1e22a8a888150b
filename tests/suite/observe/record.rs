//! `torpor record`.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use super::{Helper, alone, bare};
use crate::fixture::{Host, names, refused, signal, until};

/// A row that is still being written is left out.
fn rows(host: &Host, name: &str) -> Vec<BTreeMap<String, String>> {
    let reader = csv::Reader::from_path(host.path("out/raw_data").join(name));
    reader.into_iter().flat_map(csv::Reader::into_deserialize).flatten().collect()
}

#[test]
fn the_benchs_files_are_written_while_the_lock_file_exists() {
    if !alone() {
        return;
    }
    let host = Host::plain();
    let sandbox = host.create();
    let mut command = Command::new("bash");
    command.arg0("containerd-shim-cube-rs").args(["-c", "read", "-id", "=1,\"2\""]);
    let _odd = Helper::spawn(command.stdin(Stdio::piped()));
    let mut command = host.command(&["record", "--out", "out", "-i", "50ms", "--lock-file", "lock"]);
    let mut recorder = Helper::spawn(command.env("TZ", "XXX-5").stderr(Stdio::piped()));
    let said = BufReader::new(recorder.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(said.contains("waiting for lock") && names(&host.path("out/raw_data")).is_empty());
    fs::write(host.path("lock"), "").unwrap();
    until("there are samples", || rows(&host, "host_cpu_raw.csv").len() > 2);
    fs::remove_file(host.path("lock")).unwrap();
    assert!(recorder.0.wait().unwrap().success());

    let ticks = "user,nice,system,idle,iowait,irq,softirq,steal,guest,guest_nice";
    let cpu = format!("cpu_{},ctxt,btime,processes,procs_running,procs_blocked", ticks.replace(',', ",cpu_"));
    for (name, start) in [
        ("vm_cpu_raw.csv", "timestamp,pid,vm_name,utime,stime,pss_mb,rss_mb,memory_mb\n"),
        ("host_mem_raw.csv", "timestamp,MemTotal,MemFree,"),
        ("host_vmstat_raw.csv", "timestamp,nr_free_pages,"),
        ("host_cpu_raw.csv", &format!("timestamp,{cpu},softirq_total,softirq_1,")),
        ("host_percpu_raw.csv", &format!("timestamp,cpu_id,{ticks}\n")),
        ("numa_cpu_map.csv", "node,cpu\n"),
        ("numa_mem_raw.csv", "timestamp,node,total_mb,free_mb,available_mb,swap_cached_mb,active_mb,"),
        ("disk_io_raw.csv", "timestamp,device,reads_completed,reads_merged,sectors_read,read_ms,"),
        ("hostproc_cpu_raw.csv", "timestamp,name,pid,utime,stime,pss_mb\n"),
        ("ublk_cpu_raw.csv", "timestamp,pid,utime,stime\n"),
    ] {
        let text = fs::read_to_string(host.path("out/raw_data").join(name)).unwrap();
        assert!(text.starts_with(start) && rows(&host, name).len() == text.lines().count() - 1, "{text}");
    }

    let (vms, memory) = (rows(&host, "vm_cpu_raw.csv"), rows(&host, "host_mem_raw.csv"));
    assert_eq!(vms.len(), 2 * memory.len());
    assert_eq!([&vms[0]["pid"], &vms[0]["vm_name"]], [&sandbox.pid().to_string(), &sandbox.id]);
    assert_eq!([&vms[1]["vm_name"], &vms[1]["timestamp"]], ["'=1,\"2\"", &memory[0]["timestamp"]]);
    let mib = |cell: &String| cell.parse::<f64>().unwrap();
    assert!(0.0 < mib(&vms[0]["pss_mb"]) && mib(&vms[0]["pss_mb"]) < mib(&vms[0]["rss_mb"]));
    let total = <procfs::Meminfo as procfs::Current>::current().unwrap().mem_total;
    assert!((mib(&memory[0]["MemTotal"]) - total as f64 / 1048576.0).abs() < 0.01);
    let time: jiff::Timestamp = format!("{}+05:00", memory[0]["timestamp"]).parse().unwrap();
    assert!(jiff::Timestamp::now().duration_since(time).as_mins().abs() < 30);
    let daemon = rows(&host, "hostproc_cpu_raw.csv");
    assert_eq!(daemon.len(), 2 * memory.len());
    assert_eq!([&daemon[0]["pid"], &daemon[1]["name"]], [&host.pid().to_string(), "torpor-children"]);

    refused(&host.cli(&["record", "--out", "out"]), 1, "holds a recording already");
    assert_eq!(rows(&host, "vm_cpu_raw.csv"), vms);
}

#[test]
fn without_a_lock_file_it_runs_until_a_signal_or_its_time() {
    let host = bare();
    let mut recorder = Helper::spawn(&mut host.command(&["record", "--out", "out"]));
    until("there is a sample", || !rows(&host, "host_cpu_raw.csv").is_empty());
    signal(recorder.pid(), nix::sys::signal::SIGTERM);
    assert!(recorder.0.wait().unwrap().success());
    assert!(host.cli(&["record", "--out", "timed", "--duration", "10ms"]).status.success());
    refused(&host.cli(&["record", "--out", "never", "--interval", "0"]), 2, "from 10ms");
}
