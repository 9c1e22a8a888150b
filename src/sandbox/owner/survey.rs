//! Finding out whether a running guest is working.
//!
//! A guest is asked shortly after each use, less and less often while it works, and seldom while it is idle. It is always
//! asked once more before it is paused or killed for idleness, so the rest only decides how promptly that happens.

use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::time::{Instant, timeout};
use torpor_protocol::{Ability, Findings, Survey, Work};
use torpor_system::output::tame;

use super::Owner;
use crate::{
    backend::{Guest, Status},
    sandbox::{Event, Why},
    scheduler::Resource,
};

/// The least and the most time from a use to the first survey.
const FIRST: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));
/// The same from a call to a model. Until the guest has been found to be only waiting, nobody else can have its room.
const AFTER_CALL: Duration = Duration::from_millis(50);
/// The most time between two surveys of a guest that is working, and the time between two of one that is not.
const WHILE_WORKING: Duration = Duration::from_secs(30);
const WHILE_IDLE: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(5);
/// The least time over which a VMM's use of the CPU is measured.
const CPU_WINDOW: Duration = Duration::from_millis(50);
/// A timeout that is this near is not worth a sleep.
const IMMINENT: Duration = Duration::from_secs(1);

/// The last survey of the guest that is running now.
pub struct Surveyed {
    pub findings: Findings,
    at: Instant,
    /// How many requests had ended by then.
    pub uses: u64,
    cpu: Duration,
    /// Since when every survey has found it working.
    working_since: Instant,
}

impl Owner {
    /// The last survey, unless a request has used the guest since.
    fn fresh_survey(&self) -> Option<&Surveyed> {
        self.surveyed.as_ref().filter(|last| last.uses == self.handle.activity.uses())
    }

    /// Gives nothing while a request needs the guest awake anyway.
    pub(super) fn next_survey(&self) -> Option<Instant> {
        let timers = &self.handle.record().timers;
        let ttl = timers.pause_after_idle().into_iter().chain(timers.kill_after_idle()).min();
        let first = ttl.map_or(FIRST.1, |ttl| (ttl / 4).clamp(FIRST.0, FIRST.1));
        let first = if self.handle.activity.calls() > 0 { AFTER_CALL } else { first };
        let due = match self.fresh_survey() {
            Some(last) if last.findings.work.is_some() || self.handle.activity.is_working() => {
                last.at + ((last.at - last.working_since) / 4).clamp(first, WHILE_WORKING)
            }
            Some(last) => last.at + WHILE_IDLE,
            None => self.handle.activity.last_request().max(self.running_since?) + first,
        };
        (self.handle.activity.users() == 0).then_some(due)
    }

    /// Says whether the guest is working, and tells the scheduler and clients so.
    pub(super) async fn survey(&mut self) -> bool {
        let (activity, meter) = (self.handle.activity.clone(), self.machine.status().meter);
        let uses = activity.uses();
        let start = (Instant::now(), meter.cpu());
        let guest = self.machine.guest().ok().filter(|guest| guest.abilities.has(Ability::Surveys));
        let has_gateway = guest.as_ref().is_some_and(|guest| guest.abilities.has(Ability::Gateway));
        let lacks_news = has_gateway && self.carrier.as_ref().is_some_and(|carrier| !carrier.is_attached());
        let answer = OptionFuture::from(guest.as_ref().map(|guest| self.ask(guest))).await.flatten();
        let mut findings = match answer {
            Some(findings) => {
                Findings { work: findings.work.or(lacks_news.then_some(Work::Network)), ..findings }
            }
            None => self.guess(start, guest.is_some()).await,
        };
        findings.work =
            findings.work.or(findings.next_timeout.filter(|left| *left <= IMMINENT).map(|_| Work::Timer));
        findings.process = findings.process.map(|name| tame(&format!("{name:.40}")));
        let (at, earlier) =
            (Instant::now(), self.surveyed.take().filter(|last| last.findings.work.is_some()));
        let is_working = findings.work.is_some();
        if is_working != earlier.is_some() {
            let detail = findings.work.map(|work| Why::from(work).describe(findings.process.as_deref()));
            let event = Event::new(if is_working { "busy" } else { "idle" });
            self.registry.events.emit(Event {
                id: Some(self.entry.id.clone()),
                state: Some(self.info().state),
                detail,
                ..event
            });
        }
        let working_since = earlier.filter(|last| last.uses == uses).map_or(at, |last| last.working_since);
        self.surveyed = Some(Surveyed { findings, at, uses, cpu: meter.cpu(), working_since });
        activity.set_working(is_working);
        self.publish();
        is_working
    }

    /// The same, unless a request comes first. That has no need to wait, and makes the answer stale.
    pub(super) async fn is_still_idle(&mut self) -> bool {
        let activity = self.handle.activity.clone();
        let uses = activity.uses();
        let used = async {
            while activity.users() == 0 && activity.uses() == uses {
                activity.changed.notified().await;
            }
        };
        tokio::select! {
            biased;
            () = used => false,
            is_working = self.survey() => !is_working,
        }
    }

    async fn ask(&self, guest: &Guest) -> Option<Findings> {
        // After work, the idle time starts now in any case.
        let looks_back = self.fresh_survey().is_some_and(|last| last.findings.work.is_none());
        let survey = Survey { looks_back, is_awaited: self.handle.activity.waiters() > 0 };
        let asked =
            guest.stall.resource().is_none().then(|| timeout(PATIENCE, guest.endpoint.survey(survey)));
        OptionFuture::from(asked).await?.ok()?.ok()
    }

    /// For a bare kernel, an agent from an earlier release, or one that `is_silent`. It goes by the VMM's CPU time since `start`.
    async fn guess(&self, start: (Instant, Duration), is_silent: bool) -> Findings {
        tokio::time::sleep_until(start.0 + CPU_WINDOW).await;
        let Status { meter, stall, .. } = self.machine.status();
        // A guest that cannot get a CPU is silent too, so only one that has hung is taken for idle.
        let parts = if is_silent { 50 } else { 2 };
        let is_busy =
            |(at, cpu): (Instant, Duration)| meter.cpu().saturating_sub(cpu) * parts >= at.elapsed();
        let work = match stall.resource() {
            // It cannot finish what it was doing.
            Some(lacking) => Some(if lacking == Resource::Disk { Work::Disk } else { Work::Cpu }),
            None => self
                .fresh_survey()
                .map(|last| (last.at, last.cpu))
                .into_iter()
                .chain([start])
                .any(is_busy)
                .then_some(Work::Cpu),
        };
        Findings { work, memory_used: u64::MAX, has_doubtful_timers: is_silent, ..Findings::default() }
    }
}
