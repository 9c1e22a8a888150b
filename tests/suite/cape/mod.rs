//! The CAPE backend, against `tests/fake_cape.py`.

mod leases;
mod pool;
mod settings;
mod workloads;
