//! What `torpor top` shows: rates and history from one sample to the next, in the order that the keys chose.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, HashMap, VecDeque},
    time::Instant,
};

use clap::ValueEnum;
use procfs::{Current, Meminfo, MemoryPressure};
use ratatui::{crossterm::event::KeyCode, widgets::TableState};
use serde::Serialize;

use crate::observe::Reading;

/// Samples kept for the graphs, which draw one in each column.
const HISTORY: usize = 240;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Sort {
    Pid,
    Id,
    State,
    Cpu,
    Rss,
    Pss,
    Private,
    Faults,
    Io,
    Time,
}

impl Sort {
    pub const ALL: [Self; 10] = [
        Self::Pid,
        Self::Id,
        Self::State,
        Self::Cpu,
        Self::Rss,
        Self::Pss,
        Self::Private,
        Self::Faults,
        Self::Io,
        Self::Time,
    ];
}

/// A VMM, and its rates since the sample before. A percent is of one core.
#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub vmm: Reading,
    pub cpu_percent: Option<f64>,
    pub vcpu_percent: Option<f64>,
    pub faults_per_s: Option<f64>,
    pub io_bytes_per_s: Option<f64>,
    /// Why the daemon keeps its sandbox awake.
    pub why: Option<String>,
    #[serde(skip)]
    pub history: History,
}

/// Why each of the daemon's sandboxes is awake or asleep, with its VMM's pid if it has one.
pub type Reasons = Vec<(Option<i32>, String)>;

/// Newest first.
#[derive(Default)]
pub struct History {
    pub cpu_percent: VecDeque<f64>,
    pub private_bytes: VecDeque<f64>,
}

pub struct Dashboard {
    /// In the order shown.
    pub rows: Vec<Row>,
    /// Of all VMMs together.
    pub history: History,
    /// How many sandboxes are paused for each reason.
    pub asleep: BTreeMap<String, usize>,
    pub memory: Option<Meminfo>,
    /// The share of the last ten seconds in which some task waited for memory.
    pub stalled_percent: Option<f32>,
    pub sort: Sort,
    pub reversed: bool,
    pub table: TableState,
    sampled: Option<Instant>,
}

impl History {
    fn push(&mut self, cpu_percent: f64, private_bytes: u64) {
        for (series, value) in
            [(&mut self.cpu_percent, cpu_percent), (&mut self.private_bytes, private_bytes as f64)]
        {
            series.push_front(value);
            series.truncate(HISTORY);
        }
    }
}

impl Dashboard {
    pub fn new(sort: Sort) -> Self {
        Self {
            rows: Vec::new(),
            history: History::default(),
            asleep: BTreeMap::new(),
            memory: None,
            stalled_percent: None,
            sort,
            reversed: false,
            table: TableState::default(),
            sampled: None,
        }
    }

    pub fn selected(&self) -> Option<&Row> {
        self.rows.get(self.table.selected()?)
    }

    pub fn absorb(&mut self, now: Instant, vmms: Vec<Reading>, reasons: Reasons) {
        let mut awake = HashMap::new();
        self.asleep.clear();
        for (pid, why) in reasons {
            match pid {
                Some(pid) => _ = awake.insert(pid, why),
                None => *self.asleep.entry(why).or_default() += 1,
            }
        }
        let (selected, seconds) =
            (self.selected_pid(), self.sampled.replace(now).map(|then| (now - then).as_secs_f64()));
        let mut earlier: HashMap<_, _> = self.rows.drain(..).map(|row| (row.vmm.pid, row)).collect();
        for vmm in vmms {
            let before = earlier.remove(&vmm.pid).filter(|before| before.vmm.cpu_seconds <= vmm.cpu_seconds);
            // All that a new VMM has done, it did since the last sample.
            let rate = |count: fn(&Reading) -> Option<f64>| {
                let start = before.as_ref().map_or(Some(0.0), |before| count(&before.vmm))?;
                Some((count(&vmm)? - start).max(0.0) / seconds?)
            };
            let mut row = Row {
                cpu_percent: rate(|vmm| Some(vmm.cpu_seconds * 100.0)),
                vcpu_percent: rate(|vmm| Some(vmm.vcpu_seconds * 100.0)),
                faults_per_s: rate(|vmm| Some((vmm.minor_faults + vmm.major_faults) as f64)),
                io_bytes_per_s: rate(|vmm| Some((vmm.read_bytes? + vmm.write_bytes?) as f64)),
                why: awake.remove(&vmm.pid),
                history: before.map(|before| before.history).unwrap_or_default(),
                vmm,
            };
            row.history.push(row.cpu_percent.unwrap_or_default(), row.vmm.private_bytes);
            self.rows.push(row);
        }
        let cpu_percent =
            self.rows.iter().filter_map(|row| row.cpu_percent).fold(0.0, |sum, more| sum + more);
        self.history.push(cpu_percent, self.rows.iter().map(|row| row.vmm.private_bytes).sum());
        self.memory = Meminfo::current().ok();
        self.stalled_percent = MemoryPressure::current().ok().map(|pressure| pressure.some.avg10);
        self.arrange(selected);
    }

    pub fn press(&mut self, key: KeyCode) {
        let sorts = Sort::ALL;
        let beside = |step| sorts[(self.sort as usize + step) % sorts.len()];
        let (at, last) = (self.table.selected(), self.rows.len().saturating_sub(1));
        let down = |rows: usize| Some(at.map_or(rows - 1, |at| at + rows).min(last));
        match key {
            KeyCode::Right | KeyCode::Char('>' | 's') => self.sort = beside(1),
            KeyCode::Left | KeyCode::Char('<') => self.sort = beside(sorts.len() - 1),
            KeyCode::Char('r') => self.reversed = !self.reversed,
            KeyCode::Down | KeyCode::Char('j') => self.table.select(down(1)),
            KeyCode::PageDown => self.table.select(down(20)),
            KeyCode::End => self.table.select(Some(last)),
            KeyCode::Up | KeyCode::Char('k') => self.table.select(at.and_then(|at| at.checked_sub(1))),
            KeyCode::PageUp => self.table.select(at.map(|at| at.saturating_sub(20))),
            KeyCode::Home | KeyCode::Esc => self.table.select(None),
            _ => {}
        }
        self.arrange(self.selected_pid());
    }

    fn selected_pid(&self) -> Option<i32> {
        self.selected().map(|row| row.vmm.pid)
    }

    /// Names ascend and figures descend. The selection follows its VMM.
    fn arrange(&mut self, selected: Option<i32>) {
        let figure = |row: &Row| match self.sort {
            Sort::Pid | Sort::Id | Sort::State => None,
            Sort::Cpu => row.cpu_percent,
            Sort::Rss => Some(row.vmm.rss_bytes as f64),
            Sort::Pss => row.vmm.pss_bytes.map(|bytes| bytes as f64),
            Sort::Private => Some(row.vmm.private_bytes as f64),
            Sort::Faults => row.faults_per_s,
            Sort::Io => row.io_bytes_per_s,
            Sort::Time => Some(row.vmm.cpu_seconds),
        };
        self.rows.sort_by(|a, b| {
            let order = match self.sort {
                Sort::Id => a.vmm.sandbox_id.cmp(&b.vmm.sandbox_id),
                Sort::State => a.vmm.state.cmp(b.vmm.state),
                _ => figure(b).partial_cmp(&figure(a)).unwrap_or(Ordering::Equal),
            };
            let order = order.then(a.vmm.pid.cmp(&b.vmm.pid));
            if self.reversed { order.reverse() } else { order }
        });
        self.table.select(self.rows.iter().position(|row| Some(row.vmm.pid) == selected));
    }
}
