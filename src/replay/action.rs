//! A recorded action, as shell text.

use std::sync::LazyLock;

pub const EDITOR: &str = "str_replace_editor";
/// The agent's tools for handing in its work. The recording ends at the first of them.
const LAST_WORDS: [&str; 3] = ["submit", "finish", "done"];

/// Gives a shell the editor, unless its guest has one. Nothing is installed, so no snapshot grows.
static WITH_EDITOR: LazyLock<String> = LazyLock::new(|| {
    let source = include_str!("../../python/src/torpor/bench/_editor.py").replace('\'', r"'\''");
    format!("command -v {EDITOR} >/dev/null || {EDITOR}() {{ python3 -I -c '{source}' \"$@\"; }}\n")
});

pub fn program(action: &str) -> &str {
    action.split_whitespace().next().unwrap_or_default()
}

pub fn is_last(action: &str) -> bool {
    LAST_WORDS.contains(&program(action))
}

pub fn to_shell(action: &str) -> String {
    let prelude = if action.contains(EDITOR) { WITH_EDITOR.as_str() } else { "" };
    format!("{prelude}{}", with_input(action).as_deref().unwrap_or(action))
}

/// SWE-agent gives a command such as `edit` the lines that follow it, up to `end_of_edit`. A shell would run them.
fn with_input(action: &str) -> Option<String> {
    let (first, rest) = action.trim().split_once('\n')?;
    let name = program(first);
    let end = format!("end_of_{name}");
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    (is_word && !first.contains("<<") && rest.lines().any(|line| line == end))
        .then(|| format!("{first} <<'{end}'\n{rest}"))
}
