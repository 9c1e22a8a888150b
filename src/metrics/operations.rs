//! What this daemon has done since it started.

use std::{
    sync::{LazyLock, atomic::AtomicU64},
    time::Duration,
};

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

pub static OPERATIONS: LazyLock<Operations> = LazyLock::new(Operations::new);

type ByOperation<M> = Family<[(&'static str, String); 1], M>;

pub struct Operations {
    durations: ByOperation<Histogram>,
    failures: ByOperation<Counter>,
    ended_vmms: Counter<f64, AtomicU64>,
}

impl Operations {
    fn new() -> Self {
        // From a millisecond to two minutes.
        let durations =
            ByOperation::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 18)));
        let operations = Self { durations, failures: Family::default(), ended_vmms: Counter::default() };
        // Prometheus sees no increase in a series that is born at 1.
        for operation in ["create", "exec", "pause", "resume", "snapshot", "rollback", "kill"] {
            let label = [("operation", operation.to_owned())];
            drop(operations.durations.get_or_create(&label));
            drop(operations.failures.get_or_create(&label));
        }
        operations
    }

    pub fn observe(&self, operation: &str, seconds: f64, failed: bool) {
        let label = [("operation", operation.to_owned())];
        self.durations.get_or_create(&label).observe(seconds);
        self.failures.get_or_create(&label).inc_by(failed.into());
    }

    pub(super) fn vmm_ended(&self, cpu: Duration) {
        self.ended_vmms.inc_by(cpu.as_secs_f64());
    }

    pub fn register(&self, registry: &mut Registry) {
        let Self { durations, failures, ended_vmms } = self;
        registry.register("operation_duration_seconds", "Time taken, failures included", durations.clone());
        registry.register("operation_failures", "Operations that failed", failures.clone());
        let help = "CPU time of this daemon's VMMs that have ended, however short their lives";
        registry.register("ended_vmm_cpu_seconds", help, ended_vmms.clone());
    }
}
