//! The resources that the scheduler gives out, and arithmetic on them.

use std::{
    array,
    iter::Sum,
    ops::{Add, Sub},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Memory,
    Disk,
    Descriptors,
    Slots,
}

pub const RESOURCES: [Resource; 4] =
    [Resource::Memory, Resource::Disk, Resource::Descriptors, Resource::Slots];

/// So much of each [`Resource`]. Sums and differences saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts(pub(super) [u64; 4]);

impl Amounts {
    pub fn of(resource: Resource, amount: u64) -> Self {
        Self(RESOURCES.map(|each| if each == resource { amount } else { 0 }))
    }

    pub fn get(self, resource: Resource) -> u64 {
        self.0[resource as usize]
    }

    /// The first resource that both have some of.
    pub fn overlap(self, other: Self) -> Option<Resource> {
        RESOURCES.into_iter().find(|resource| self.get(*resource) > 0 && other.get(*resource) > 0)
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(array::from_fn(|at| self.0[at].saturating_add(other.0[at])))
    }
}

impl Sub for Amounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(array::from_fn(|at| self.0[at].saturating_sub(other.0[at])))
    }
}

impl Sum for Amounts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}
