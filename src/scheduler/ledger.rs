//! The claims that are held or waiting, and carrying out the decisions about them.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::oneshot, time::Instant};

use super::{
    Activity, Amounts, Gauge, Resource,
    decide::{Claim, Decision, Stage, decide},
    memory::Budget,
};

/// A claim's arrival, and its place among those of that instant.
pub type Key = (Instant, u64);

#[derive(Default)]
pub struct Ledger {
    count: u64,
    pub accounts: BTreeMap<Key, Account>,
    pub waiting: BTreeMap<Key, oneshot::Sender<Result<(), Resource>>>,
    pub budget: Budget,
    /// Whether a running guest is short of memory, or the host is.
    pub is_tight: bool,
}

pub struct Account {
    pub claim: Claim,
    pub activity: Option<Arc<Activity>>,
    /// Once it is set, this says what the claim needs.
    pub gauge: Option<Arc<Gauge>>,
}

impl Account {
    fn need(&self) -> Amounts {
        self.gauge.as_ref().map_or(self.claim.need, |gauge| gauge.amounts())
    }

    /// The sandbox whose VM it is for.
    fn vm(&self) -> Option<&Arc<Activity>> {
        self.activity.as_ref().filter(|_| self.gauge.is_some() || self.claim.need.get(Resource::Memory) > 0)
    }
}

impl Ledger {
    pub fn open(&mut self, claim: Claim, activity: Option<Arc<Activity>>) -> Key {
        self.count += 1;
        let key = (claim.since, self.count);
        self.accounts.insert(key, Account { claim, activity, gauge: None });
        key
    }

    pub fn held(&self) -> Amounts {
        self.accounts.values().filter(|account| account.claim.stage == Stage::Held).map(Account::need).sum()
    }

    pub fn gauges(&self) -> Vec<Arc<Gauge>> {
        self.accounts.values().filter_map(|account| account.gauge.clone()).collect()
    }

    /// The claims as they stand now, with one for each sandbox's VM.
    pub fn claims(&self, now: Instant) -> (Vec<Key>, Vec<Claim>) {
        let held = self.accounts.values().filter(|account| account.claim.stage == Stage::Held);
        let mut counted: HashSet<_> = held.filter_map(Account::vm).map(Arc::as_ptr).collect();
        let claims = self.accounts.iter().filter_map(|(key, account)| {
            let mut claim = Claim { need: account.need(), ..account.claim };
            if let Some(gauge) = &account.gauge {
                (claim.used, claim.growth) = (gauge.used(), gauge.growth());
                claim.stopped = gauge.stop().map(|(_, since)| since);
            }
            match (claim.stage, account.vm()) {
                (Stage::Held, Some(activity)) => {
                    let (stage, since) = activity.stage(now, claim.stopped.is_some());
                    (claim.stage, claim.since) = (stage, since.unwrap_or(claim.since));
                }
                (_, Some(activity)) if !counted.insert(Arc::as_ptr(activity)) => return None,
                _ => {}
            }
            Some((*key, self.fitted(claim)))
        });
        claims.unzip()
    }

    /// One guest may pass the budget by itself, as by its VMM's overhead, for as long as the host really has the memory.
    fn fitted(&self, claim: Claim) -> Claim {
        let excess = |bytes: u64| {
            if bytes <= self.budget.physical { bytes.saturating_sub(self.budget.now) } else { 0 }
        };
        let need = claim.need - Amounts::of(Resource::Memory, excess(claim.need.get(Resource::Memory)));
        Claim { need, used: claim.used - excess(claim.used), ..claim }
    }

    pub fn reconsider(&mut self, capacity: Amounts, evict_after: Duration) {
        let now = Instant::now();
        let (keys, claims) = self.claims(now);
        self.is_tight = claims.iter().map(|claim| claim.used).sum::<u64>() > self.budget.now;
        // A guest that is alone has nobody to make way for it, so it may use the part that is otherwise left spare.
        let mut vms = claims.iter().filter(|claim| claim.need.get(Resource::Memory) > 0);
        let is_alone =
            vms.next().is_some_and(|claim| claim.growth != Amounts::default()) && vms.next().is_none();
        let spare =
            self.budget.alone().saturating_sub(self.budget.now.max(self.held().get(Resource::Memory)));
        let capacity = capacity + Amounts::of(Resource::Memory, if is_alone { spare } else { 0 });
        for (index, decision) in decide(capacity, &claims, now, evict_after) {
            let Some(Account { claim, activity, gauge }) = self.accounts.get_mut(&keys[index]) else {
                continue;
            };
            let settle =
                |short| gauge.iter().for_each(|gauge| gauge.settle(claims[index].growth, short, now));
            let mut tell = |verdict| self.waiting.remove(&keys[index]).map(|waiter| waiter.send(verdict));
            match decision {
                Decision::Evict => {
                    activity
                        .iter()
                        .for_each(|activity| activity.ask_to_leave(claims[index].stage == Stage::InUse));
                }
                Decision::Grow => settle(None),
                Decision::Withhold(resource) => {
                    settle(Some(resource));
                    self.is_tight = true;
                }
                Decision::Grant => {
                    (claim.stage, claim.since) = (Stage::Held, now);
                    tell(Ok(()));
                }
                Decision::Refuse(resource) => {
                    tell(Err(resource));
                    self.accounts.remove(&keys[index]);
                }
            }
        }
        // A guest may have come to need no more while it was being stopped.
        for (key, _) in keys
            .iter()
            .zip(&claims)
            .filter(|(_, claim)| claim.stopped.is_some() && claim.growth == Amounts::default())
        {
            self.accounts[key].gauge.iter().for_each(|gauge| gauge.settle(Amounts::default(), None, now));
        }
    }
}
