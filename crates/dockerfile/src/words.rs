//! Quotes and variables in the arguments of instructions other than `RUN`.

use std::{collections::BTreeMap, iter::Peekable, str::Chars};

use anyhow::{Context, bail, ensure};
use glob::Pattern;

pub type Variables = BTreeMap<String, String>;

/// A variable that doubles on every line would otherwise fill the daemon's memory.
const LONGEST: usize = 1 << 20;
const DEEPEST: usize = 32;

/// Text that [`expand`] makes `text` of again, except that its variables are expanded.
pub fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
}

/// Splits at the spaces that are not quoted. The words keep their quotes.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut open, mut is_escaped) = (None, false);
    let is_gap = |letter: char| {
        let was_escaped = std::mem::take(&mut is_escaped);
        match (letter, open) {
            _ if was_escaped => {}
            (_, None | Some('"')) if letter == escape => is_escaped = true,
            ('"' | '\'', None) => open = Some(letter),
            _ if open == Some(letter) => open = None,
            _ => return open.is_none() && letter.is_whitespace(),
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

/// Expands the variables in a word, and removes its quotes.
pub fn expand(text: &str, variables: &Variables, escape: char) -> anyhow::Result<String> {
    Lexer { rest: text.chars().peekable(), variables, escape, depth: 0 }.until(None, Quoting::Outside)
}

/// The same for a here-document, in which quotes are plain text.
pub fn expand_document(text: &str, variables: &Variables, escape: char) -> anyhow::Result<String> {
    Lexer { rest: text.chars().peekable(), variables, escape, depth: 0 }.until(None, Quoting::Document)
}

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    Outside,
    Double,
    Document,
}

struct Lexer<'a> {
    rest: Peekable<Chars<'a>>,
    variables: &'a Variables,
    escape: char,
    depth: usize,
}

impl Lexer<'_> {
    fn until(&mut self, end: Option<char>, quoting: Quoting) -> anyhow::Result<String> {
        let mut text = String::new();
        self.depth += 1;
        ensure!(self.depth <= DEEPEST, "its variables are nested too deeply");
        loop {
            let next = self.rest.next();
            if next == end {
                self.depth -= 1;
                return Ok(text);
            }
            match (
                next.with_context(|| format!("a closing {} is missing", end.unwrap_or_default()))?,
                quoting,
            ) {
                ('$', _) => text += &self.variable()?,
                (letter, _) if letter == self.escape => {
                    let is_special = |next: &char| {
                        quoting == Quoting::Outside || [letter, '$'].contains(next) || Some(*next) == end
                    };
                    text.push(self.rest.next_if(is_special).unwrap_or(letter));
                }
                ('"', Quoting::Outside) => text += &self.until(Some('"'), Quoting::Double)?,
                ('\'', Quoting::Outside) => {
                    text.extend(std::iter::from_fn(|| self.rest.next_if(|next| *next != '\'')));
                    self.rest.next().context("a closing ' is missing")?;
                }
                (letter, _) => text.push(letter),
            }
            ensure!(text.len() <= LONGEST, "it expands to more than 1 MiB");
        }
    }

    /// Reads what follows a `$`.
    fn variable(&mut self) -> anyhow::Result<String> {
        let is_braced = self.rest.next_if_eq(&'{').is_some();
        let name = String::from_iter(std::iter::from_fn(|| {
            self.rest.next_if(|next| next.is_alphanumeric() || *next == '_')
        }));
        let value = self.variables.get(&name).cloned();
        if !is_braced {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        }
        let minds_empty = self.rest.next_if_eq(&':').is_some();
        let (operator, is_set) =
            (self.rest.next(), value.as_ref().is_some_and(|value| !minds_empty || !value.is_empty()));
        let value = value.unwrap_or_default();
        if operator == Some('}') && !name.is_empty() {
            return Ok(value);
        }
        let is_greedy = matches!(operator, Some('#' | '%'))
            && self.rest.next_if(|next| Some(*next) == operator).is_some();
        let word = self.until(Some('}'), Quoting::Outside)?;
        Ok(match operator {
            Some('-') if !is_set => word,
            Some('+') => {
                if is_set {
                    word
                } else {
                    String::new()
                }
            }
            Some('?') if !is_set => bail!("{name:.80} is not set: {word:.200}"),
            Some('-' | '?') => value,
            Some(side @ ('#' | '%')) => trim(&value, &word, side == '#', is_greedy)?.into(),
            _ => bail!("torpor does not support this form of ${{{name:.80}...}}"),
        })
    }
}

/// Removes the shortest or the longest start or end that matches a pattern.
fn trim<'a>(value: &'a str, pattern: &str, is_start: bool, is_greedy: bool) -> anyhow::Result<&'a str> {
    let pattern = Pattern::new(pattern)?;
    ensure!(value.len() <= 4096, "a pattern can be removed only from a value of up to 4 KiB");
    let cuts = (0..=value.len()).filter_map(|at| value.split_at_checked(at));
    let mut rests = cuts.filter_map(|(start, end)| match is_start {
        true => pattern.matches(start).then_some(end),
        false => pattern.matches(end).then_some(start),
    });
    Ok(if is_start == is_greedy { rests.next_back() } else { rests.next() }.unwrap_or(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_expand_as_in_a_shell() {
        let variables = Variables::from([("A".into(), "x.y.z".into()), ("EMPTY".into(), String::new())]);
        for (text, expected) in [
            (
                r#"$A/${A}b "$A 'q'" '$A' \$A a\ b "a\b\"" $ $NONE"#,
                r#"x.y.z/x.y.zb x.y.z 'q' $A $A a b a\b" $ "#,
            ),
            (
                "${NONE:-${A}} ${EMPTY:-d} [${EMPTY-d}] ${A:+set} [${NONE+set}] ${A:?why}",
                "x.y.z d [] set [] x.y.z",
            ),
            ("${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A%none}", "y.z z x.y x x.y.z"),
        ] {
            assert_eq!(expand(text, &variables, '\\').unwrap(), expected);
        }
        for text in ["'open", "\"open", "${A", "${}", "${NONE:?why}", "${A/x/y}", &"${N:-".repeat(9999)] {
            assert!(expand(text, &variables, '\\').is_err(), "{text:.20}");
        }
        assert_eq!(split(r#"a="b c"  d='e "f' g\ h"#, '\\'), [r#"a="b c""#, r#"d='e "f'"#, r"g\ h"]);
    }
}
