//! The here-documents of a `RUN`.

use std::ops::Range;

use anyhow::Context;

use crate::{Command, words};

/// Runs a script that starts with `#!`. `/dev/shm` is in RAM, so the file is in no image.
const RUN_AS_PROGRAM: &str =
    r#"printf %s "$0" >/dev/shm/.step$$ && chmod +x /dev/shm/.step$$ && exec /dev/shm/.step$$"#;

pub struct Document {
    /// Its lines in the Dockerfile, with the one that ends it.
    pub span: Range<usize>,
    lines: String,
    body: String,
}

/// The name that ends the here-document which a word such as `<<-"END"` opens, and whether tabs are stripped.
fn opening(word: &str) -> Option<(String, bool)> {
    let rest = word.trim_start_matches(|first: char| first.is_ascii_digit()).strip_prefix("<<")?;
    let name = rest.strip_prefix('-').unwrap_or(rest);
    let is_shift = name.starts_with(|first: char| first.is_ascii_digit()) || name.contains([')', '<']);
    (!name.is_empty() && !is_shift).then(|| (name.replace(['"', '\'', '\\'], ""), rest.starts_with('-')))
}

/// Reads those that follow the command at `command` in `text`.
pub fn read(text: &str, command: Range<usize>) -> anyhow::Result<Vec<Document>> {
    let mut at = command.end + text[command.end..].find('\n').map_or(0, |rest| rest + 1);
    let words = words::split(&text[command], '\\');
    // A shell also takes a space after `<<`. Such a word may be a shift, so it counts only if a line ends its document.
    let spaced = |pair: &[&str]| opening(&pair.concat()).filter(|_| matches!(pair[0], "<<" | "<<-"));
    let mut documents = Vec::new();
    for (index, word) in words.iter().enumerate() {
        let certain = opening(word);
        let Some((name, strips)) = certain.clone().or_else(|| words.get(index..index + 2).and_then(spaced))
        else {
            continue;
        };
        let lines = Vec::from_iter(text[at..].split_inclusive('\n'));
        let strip = |line: &'_ str| if strips { line.trim_start_matches('\t') } else { line }.to_owned();
        let last = lines.iter().position(|line| strip(line).trim_end_matches('\n') == name);
        if last.is_none() && certain.is_none() {
            continue;
        }
        let last = last.with_context(|| format!("no line ends the here-document {name:.40}"))?;
        let (body, lines) = (lines[..last].iter().map(|line| strip(line)).collect(), lines[..=last].concat());
        documents.push(Document { span: at..at + lines.len(), lines, body });
        at = documents[documents.len() - 1].span.end;
    }
    Ok(documents)
}

/// A document by itself is the script. Otherwise the shell is given the documents as they were written.
pub fn command(line: String, documents: &[Document]) -> Command {
    match documents {
        [] => Command::Script(line),
        [Document { body, .. }] if words::split(&line, '\\').len() == 1 => match body.starts_with("#!") {
            true => Command::Words(["/bin/sh", "-c", RUN_AS_PROGRAM, body].map(Into::into).into()),
            false => Command::Script(body.clone()),
        },
        _ => Command::Script(documents.iter().fold(line + "\n", |script, document| script + &document.lines)),
    }
}
