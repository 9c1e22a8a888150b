//! `torpor top`: sampling, and the terminal.

mod dashboard;
mod screen;

use std::{
    io::{self, IsTerminal},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
};
use tokio::{
    sync::mpsc,
    time::{MissedTickBehavior, interval},
};
use torpor_system::{output, process::interruption};

use self::dashboard::Dashboard;
pub use self::dashboard::{Reasons, Sort};
use super::{Ask, Reading, readings};

pub struct Top {
    pub interval: Duration,
    pub sort: Sort,
    /// Asks the daemon, and gives nothing if there is none.
    pub reasons: Arc<dyn Fn() -> BoxFuture<'static, Reasons> + Send + Sync>,
}

enum Input {
    Sample(Instant, Vec<Reading>, Reasons),
    Terminal(Event),
}

impl Top {
    /// Where there is no terminal, this prints the first interval's figures and ends.
    pub async fn run(self, json: bool) -> anyhow::Result<()> {
        let mut board = Dashboard::new(self.sort);
        board.absorb(Instant::now(), readings(Ask::InTurn).await?, (self.reasons)().await);
        if json || !io::stdout().is_terminal() {
            tokio::time::sleep(self.interval).await;
            board.absorb(Instant::now(), readings(Ask::InTurn).await?, (self.reasons)().await);
            return if json { output::json(&board.rows) } else { Ok(screen::print(&board)?) };
        }
        let interrupted = interruption()?;
        let mut terminal = ratatui::try_init()?;
        let outcome = tokio::select! {
            outcome = self.watch(&mut terminal, board) => outcome,
            () = interrupted => Ok(()),
        };
        ratatui::restore();
        Ok(outcome?)
    }

    async fn watch(&self, terminal: &mut DefaultTerminal, mut board: Dashboard) -> io::Result<()> {
        let (keys, mut inputs) = mpsc::channel(16);
        // Apart from the keys, so that a hung VMM does not hold them up.
        let (samples, mut ticks) = (keys.clone(), interval(self.interval));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        let reasons = self.reasons.clone();
        tokio::spawn(async move {
            while !samples.is_closed() {
                ticks.tick().await;
                let (now, vmms, reasons) = (Instant::now(), readings(Ask::InTurn).await, reasons().await);
                let _ = samples.send(vmms.map(|vmms| Input::Sample(now, vmms, reasons))).await;
            }
        });
        std::thread::spawn(move || while keys.blocking_send(event::read().map(Input::Terminal)).is_ok() {});
        loop {
            terminal.draw(|frame| screen::draw(frame, &mut board))?;
            match inputs.recv().await.transpose()? {
                Some(Input::Sample(now, vmms, reasons)) => board.absorb(now, vmms, reasons),
                Some(Input::Terminal(Event::Key(key))) => match key.code {
                    KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                    KeyCode::Char('q') => return Ok(()),
                    code => board.press(code),
                },
                Some(Input::Terminal(_)) => {}
                None => return Ok(()),
            }
        }
    }
}
