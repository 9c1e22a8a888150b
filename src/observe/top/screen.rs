//! How `torpor top` looks, at any size.

use std::{collections::VecDeque, io};

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    text::Line,
    widgets::{self, Block, Cell, RenderDirection, Sparkline, Table},
};
use torpor_system::{
    output::{self, or_none},
    size::Size,
};

use super::dashboard::{Dashboard, Row, Sort};

const TREND_WIDTH: u16 = 16;

struct Column {
    title: &'static str,
    width: u16,
    /// On a narrow screen, the highest go first.
    rank: u8,
    sort: Option<Sort>,
    is_figure: bool,
    text: fn(&Row) -> String,
}

const fn name(
    title: &'static str,
    width: u16,
    rank: u8,
    sort: Option<Sort>,
    text: fn(&Row) -> String,
) -> Column {
    Column { title, width, rank, sort, is_figure: false, text }
}

const fn figure(
    title: &'static str,
    width: u16,
    rank: u8,
    sort: Option<Sort>,
    text: fn(&Row) -> String,
) -> Column {
    Column { is_figure: true, ..name(title, width, rank, sort, text) }
}

const COLUMNS: [Column; 16] = [
    figure("PID", 7, 1, Some(Sort::Pid), |row| row.vmm.pid.to_string()),
    name("SANDBOX", 16, 4, Some(Sort::Id), |row| or_none(row.vmm.sandbox_id.as_ref())),
    name("KIND", 16, 6, None, |row| row.vmm.kind_name().into()),
    name("STATE", 12, 5, Some(Sort::State), |row| row.vmm.state.into()),
    figure("CPU%", 6, 2, Some(Sort::Cpu), |row| decimal(row.cpu_percent, 1)),
    figure("VCPU%", 6, 10, None, |row| decimal(row.vcpu_percent, 1)),
    figure("RSS", 10, 3, Some(Sort::Rss), |row| Size(row.vmm.rss_bytes).to_string()),
    figure("PSS", 10, 9, Some(Sort::Pss), |row| or_none(row.vmm.pss_bytes.map(Size))),
    figure("PSS AGE", 7, 9, None, |row| or_none(row.vmm.memory_age_s.map(|age| format!("{age:.0}s")))),
    figure("PRIVATE", 10, 7, Some(Sort::Private), |row| Size(row.vmm.private_bytes).to_string()),
    figure("SWAP", 10, 14, None, |row| or_none(row.vmm.swap_bytes.map(Size))),
    figure("FAULT/S", 8, 12, Some(Sort::Faults), |row| decimal(row.faults_per_s, 0)),
    figure("IO/S", 10, 11, Some(Sort::Io), |row| or_none(row.io_bytes_per_s.map(bytes))),
    figure("TIME", 8, 13, Some(Sort::Time), |row| format!("{:.1}s", row.vmm.cpu_seconds)),
    name("WHY", 24, 6, None, |row| or_none(row.why.as_ref())),
    name("CPU HISTORY", TREND_WIDTH, 8, None, trend),
];

/// The table alone, as plain text.
pub fn print(board: &Dashboard) -> io::Result<()> {
    let [columns @ .., _history] = COLUMNS.each_ref();
    let rows = board.rows.iter().map(|row| columns.map(|column| (column.text)(row)));
    output::table(columns.map(|column| column.title), rows)
}

pub fn draw(frame: &mut Frame, board: &mut Dashboard) {
    let graph_height = if frame.area().height < 16 { 0 } else { (frame.area().height / 4).min(10) };
    let heights =
        [Constraint::Length(2), Constraint::Length(graph_height), Constraint::Fill(1), Constraint::Length(1)];
    let [summary, graphs, table, keys] = Layout::vertical(heights).areas(frame.area());
    frame.render_widget(ratatui::text::Text::from(summarise(board)), summary);

    let (subject, history) = match board.selected() {
        Some(row) => (row.vmm.pid.to_string(), &row.history),
        None => ("all".into(), &board.history),
    };
    let [left, right] = Layout::horizontal([Constraint::Fill(1); 2]).areas(graphs);
    let percent = |percent| format!("{percent:.0}%");
    graph(frame, left, &format!("CPU of {subject}"), &history.cpu_percent, 10.0, percent, Color::Green);
    graph(frame, right, &format!("Private of {subject}"), &history.private_bytes, 1.0, bytes, Color::Cyan);

    draw_table(frame, table, board);
    frame.render_widget("q quit  ←→ sort  r reverse  ↑↓ graph one VMM  Esc graph all".dim(), keys);
}

fn summarise(board: &Dashboard) -> Vec<Line<'static>> {
    let count = |state| board.rows.iter().filter(|row| row.vmm.state == state).count();
    let (all, running, paused) = (board.rows.len(), count("running"), count("paused"));
    let states = format!(": {running} running, {paused} paused, {} other", all - running - paused);
    let memory =
        board.memory.as_ref().and_then(|memory| Some((Size(memory.mem_available?), Size(memory.mem_total))));
    let memory = or_none(memory.map(|(available, total)| format!("{available} of {total} available")));
    let stalled = board.stalled_percent.map(|percent| format!(", stalled {percent:.1}%")).unwrap_or_default();
    let asleep = Vec::from_iter(board.asleep.iter().map(|(why, count)| format!("{count} {why}"))).join(", ");
    let states = if asleep.is_empty() { states } else { format!("{states}. Paused to disk: {asleep}") };
    vec![
        Line::from(vec![format!("{all} VMM{}", if all == 1 { "" } else { "s" }).bold(), states.into()]),
        Line::from(vec!["Memory".bold(), format!(": {memory}{stalled}").into()]),
    ]
}

/// The scale reaches the highest value in sight, and at least `least`.
fn graph(
    frame: &mut Frame,
    area: Rect,
    title: &str,
    series: &VecDeque<f64>,
    least: f64,
    show: fn(f64) -> String,
    color: Color,
) {
    let shown = series.iter().copied().take(area.width.saturating_sub(2).into());
    let (now, peak) = (series.front().copied().unwrap_or_default(), shown.clone().fold(0.0, f64::max));
    let block = Block::bordered()
        .border_style(Style::new().dark_gray())
        .title(format!(" {title} ").reset().bold())
        .title_bottom(Line::from(format!(" {}, peak {} ", show(now), show(peak)).reset()).right_aligned());
    let heights = shown.map(|value| whole(value / peak.max(least) * 1000.0));
    let bars = Sparkline::default().data(heights).max(1000).direction(RenderDirection::RightToLeft);
    frame.render_widget(bars.fg(color).block(block), area);
}

fn draw_table(frame: &mut Frame, area: Rect, board: &mut Dashboard) {
    let sort = Some(board.sort);
    let up_to = |rank| COLUMNS.iter().filter(move |column| column.rank <= rank || column.sort == sort);
    let fits = |rank: &u8| up_to(*rank).map(|column| column.width + 1).sum::<u16>() <= area.width + 1;
    let columns: Vec<_> = up_to((0..=u8::MAX).take_while(fits).last().unwrap_or_default()).collect();
    let cell = |column: &Column, text: String| {
        Cell::from(if column.is_figure { Line::from(text).right_aligned() } else { Line::from(text) })
    };
    let header = columns.iter().map(|column| match column.sort == sort {
        true => {
            let descends = (column.is_figure && board.sort != Sort::Pid) != board.reversed;
            cell(column, format!("{}{}", column.title, if descends { '▼' } else { '▲' })).yellow()
        }
        false => cell(column, column.title.into()),
    });
    let rows = board.rows.iter().map(|row| {
        let cells = columns.iter().map(|column| cell(column, output::tame(&(column.text)(row))));
        widgets::Row::new(cells).style(match row.vmm.state {
            "running" => Style::new(),
            "unresponsive" => Style::new().red(),
            _ => Style::new().dim(),
        })
    });
    let table = Table::new(rows, columns.iter().map(|column| column.width))
        .header(widgets::Row::new(header).bold())
        .row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table, area, &mut board.table);
}

/// A full bar is one core, or the highest value in sight.
fn trend(row: &Row) -> String {
    let recent = row.history.cpu_percent.iter().copied().take(TREND_WIDTH.into()).rev();
    let full = recent.clone().fold(100.0, f64::max);
    let bar = |percent: f64| "▁▂▃▄▅▆▇█".chars().nth(whole(percent / full * 7.0).try_into().ok()?);
    format!("{:>1$}", recent.filter_map(bar).collect::<String>(), TREND_WIDTH.into())
}

fn decimal(value: Option<f64>, places: usize) -> String {
    or_none(value.map(|value| format!("{value:.places$}")))
}

fn bytes(count: f64) -> String {
    Size(whole(count)).to_string()
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn whole(value: f64) -> u64 {
    value.round() as u64
}
