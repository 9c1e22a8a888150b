//! The CAPE backend, against `tests/fake_cape.py`.

mod leases;
pub mod pool;
mod settings;
mod workloads;
