//! Printing. Labels, file names and errors may come from a guest, so none reaches a terminal raw.

use std::{
    fmt::Display,
    io::{self, Write},
    time::{Duration, SystemTime},
};

use comfy_table::{Table, presets};
use serde::Serialize;

/// Stands for a value that does not exist.
pub const NONE: &str = "-";

/// Spells out control characters.
pub fn tame(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

pub fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(line(serde_json::to_string_pretty(value)?)?)
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| tame(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    line(table.trim_fmt())
}

pub fn note(text: impl Display) {
    let text = text.to_string().lines().map(tame).collect::<Vec<_>>().join("\n");
    let _ = writeln!(io::stderr(), "torpor: {text}");
}

pub fn complain(error: &anyhow::Error) {
    note(format_args!("{error:#}"));
}

pub fn or_none(value: Option<impl ToString>) -> String {
    value.map_or(NONE.into(), |value| value.to_string())
}

/// How long ago a timestamp was, in its largest unit.
pub fn age(timestamp: &str) -> String {
    or_none(humantime::parse_rfc3339(timestamp).ok().and_then(|then| {
        let seconds = SystemTime::now().duration_since(then).unwrap_or_default().as_secs();
        let units = humantime::format_duration(Duration::from_secs(seconds)).to_string();
        units.split(' ').next().map(str::to_owned)
    }))
}
