//! `.dockerignore`, and the wildcards in the sources of a `COPY`.

use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use glob::{MatchOptions, Pattern};

const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// Each pattern, with whether it brings files back.
#[derive(Default)]
pub struct Ignore(Vec<(Pattern, bool)>);

/// Docker negates a set of characters with `^`, and takes `**` anywhere.
fn compile(text: &str) -> anyhow::Result<Pattern> {
    let part = |part: &str| match part.strip_prefix("**").filter(|rest| !rest.is_empty()) {
        Some(rest) => format!("**/*{}", rest.replace("**", "*")),
        None if part == "**" => part.into(),
        None => part.replace("**", "*"),
    };
    let pattern = Vec::from_iter(text.replace("[^", "[!").split('/').map(part)).join("/");
    Pattern::new(&pattern).with_context(|| format!("{text:.100?} is not a usable pattern"))
}

pub fn has_wildcards(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Whether one name matches a pattern that has no slash.
pub fn matches(pattern: &str, name: &str) -> anyhow::Result<bool> {
    Ok(compile(&pattern.replace("**", "*"))?.matches_with(name, OPTIONS))
}

impl Ignore {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let lines =
            text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#')).map(str::trim);
        let rule = |line: &str| {
            let path = Path::new(line.strip_prefix('!').unwrap_or(line).trim());
            let path =
                PathBuf::from_iter(path.components().filter(|part| matches!(part, Component::Normal(_))));
            Ok((compile(&path.to_string_lossy())?, line.starts_with('!')))
        };
        lines.filter(|line| !line.is_empty()).map(rule).collect::<anyhow::Result<_>>().map(Self)
    }

    /// `path` is relative. The last pattern that matches it, or a directory above it, decides.
    pub fn excludes(&self, path: &Path) -> bool {
        let applies = |pattern: &Pattern| {
            let mut own = path.ancestors().filter(|path| !path.as_os_str().is_empty());
            own.any(|path| pattern.matches_with(&path.to_string_lossy(), OPTIONS))
        };
        self.0.iter().rfind(|(pattern, _)| applies(pattern)).is_some_and(|(_, brings_back)| !brings_back)
    }

    /// Whether something under a directory that is excluded could be brought back.
    pub fn has_exceptions(&self) -> bool {
        self.0.iter().any(|(_, brings_back)| *brings_back)
    }
}
