//! From a Dockerfile's text to its stages and steps.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use parse_dockerfile::{self as syntax, Flag, Instruction, UnescapedString};

use crate::{Action, Command, Copying, Dockerfile, Origin, Source, Stage, Step, heredoc};

const LONGEST_TITLE: usize = 100;
const MOST_INSTRUCTIONS: usize = 1000;
/// A build follows them by recursion.
const MOST_STAGES: usize = 64;

/// The whole command and the here-documents of each `RUN` that has any, by where the parser says that its command starts.
type Documents = BTreeMap<usize, (String, Vec<heredoc::Document>)>;

impl Dockerfile {
    /// An error names its line.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n") + "\n";
        let documents = take_documents(&mut text)?;
        let parsed = syntax::parse(&text).map_err(|error| explain(&error, &text))?;
        ensure!(
            parsed.instructions.len() <= MOST_INSTRUCTIONS,
            "it passes the limit of {MOST_INSTRUCTIONS} instructions"
        );
        ensure!(parsed.stages().len() <= MOST_STAGES, "it passes the limit of {MOST_STAGES} stages");
        let escape = parsed.parser_directives.escape.as_ref().map_or('\\', |directive| directive.value.value);
        let mut file = Self { arguments: Vec::new(), stages: Vec::new(), escape };
        for instruction in &parsed.instructions {
            let start = start_of(instruction);
            let (line, title) = (line_at(&text, start), title(&text[start..], escape));
            let reader = Reader { documents: &documents, escape };
            file.add(instruction, &reader, line, title).with_context(|| format!("line {line}"))?;
        }
        Ok(file)
    }

    fn add(
        &mut self,
        instruction: &Instruction,
        reader: &Reader,
        line: usize,
        title: String,
    ) -> anyhow::Result<()> {
        match (instruction, self.stages.last_mut()) {
            (Instruction::From(from), _) => {
                let [platform] = options("FROM", &from.options, ["platform"])?;
                let name = from.as_.as_ref().map(|(_, name)| name.value.to_lowercase());
                self.stages.push(Stage {
                    name,
                    base: from.image.value.to_string(),
                    platform,
                    line,
                    steps: Vec::new(),
                });
            }
            (Instruction::Arg(arg), None) => self.arguments.push(arg.arguments.value.to_string()),
            (_, None) => bail!("only ARG may come before FROM"),
            (_, Some(stage)) => {
                stage.steps.push(Step { line, title, action: reader.action(instruction)?, is_forced: false })
            }
        }
        Ok(())
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

/// The parser's own message does not say which word it does not know.
fn explain(error: &syntax::Error, text: &str) -> anyhow::Error {
    match text.lines().nth(error.line().wrapping_sub(1)) {
        Some(words) => anyhow!("line {}: {error}: {:.60}", error.line(), words.trim()),
        None => anyhow!("{error}"),
    }
}

/// Joins a line to those that continue it, and leaves out the comments between them.
fn join_lines(text: &str, escape: char) -> String {
    let mut joined = String::new();
    for (index, line) in text.lines().enumerate() {
        if index > 0 && (line.trim().is_empty() || line.trim_start().starts_with('#')) {
            continue;
        }
        match line.trim_end().strip_suffix(escape) {
            Some(start) => joined += start,
            None => return joined + line,
        }
    }
    joined
}

fn title(text: &str, escape: char) -> String {
    let words = Vec::from_iter(join_lines(text, escape).split_whitespace().map(str::to_owned)).join(" ");
    if words.chars().count() > LONGEST_TITLE { format!("{words:.LONGEST_TITLE$}...") } else { words }
}

/// The parser knows only a here-document that a `RUN` starts with. So this takes them all out, and blanks the lines of the others.
fn take_documents(text: &mut String) -> anyhow::Result<Documents> {
    let mut all = Documents::new();
    loop {
        let found = syntax::parse_iter(text)
            .into_iter()
            .flatten()
            .map_while(Result::ok)
            .take(MOST_INSTRUCTIONS)
            .find_map(|instruction| {
                let Instruction::Run(run) = instruction else { return None };
                let syntax::Command::Shell(command) = run.arguments else { return None };
                let has_any = !run.here_docs.is_empty() || command.value.contains("<<");
                (has_any && !all.contains_key(&command.span.start))
                    .then_some((command.span, run.here_docs.len()))
            });
        let Some((rest, parsed)) = found else { return Ok(all) };
        // The parser leaves the word that opens its own here-document out of the command.
        let span = text[..rest.start].rfind("<<").filter(|_| parsed > 0).unwrap_or(rest.start)..rest.end;
        let documents = heredoc::read(text, span.clone())
            .with_context(|| format!("line {}", line_at(text, span.start)))?;
        for document in documents.iter().skip(parsed) {
            let blank =
                text[document.span.clone()].bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' });
            text.replace_range(document.span.clone(), &String::from_iter(blank));
        }
        all.insert(rest.start, (text[span].to_owned(), documents));
    }
}

fn start_of(instruction: &Instruction) -> usize {
    let keyword = match instruction {
        Instruction::Add(it) => &it.add,
        Instruction::Arg(it) => &it.arg,
        Instruction::Cmd(it) => &it.cmd,
        Instruction::Copy(it) => &it.copy,
        Instruction::Entrypoint(it) => &it.entrypoint,
        Instruction::Env(it) => &it.env,
        Instruction::Expose(it) => &it.expose,
        Instruction::From(it) => &it.from,
        Instruction::Healthcheck(it) => &it.healthcheck,
        Instruction::Label(it) => &it.label,
        Instruction::Maintainer(it) => &it.maintainer,
        Instruction::Onbuild(it) => &it.onbuild,
        Instruction::Run(it) => &it.run,
        Instruction::Shell(it) => &it.shell,
        Instruction::Stopsignal(it) => &it.stopsignal,
        Instruction::User(it) => &it.user,
        Instruction::Volume(it) => &it.volume,
        Instruction::Workdir(it) => &it.workdir,
        _ => return 0,
    };
    keyword.span.start
}

/// Gives the values of the `known` options, and refuses any other.
fn options<const N: usize>(
    keyword: &str,
    given: &[Flag],
    known: [&str; N],
) -> anyhow::Result<[Option<String>; N]> {
    if let Some(other) = given.iter().find(|flag| !known.contains(&&*flag.name.value)) {
        bail!("torpor does not support {keyword} --{:.40}", other.name.value);
    }
    let value = |name| given.iter().rfind(|flag| flag.name.value == name)?.value.as_ref().map(text);
    Ok(known.map(value))
}

fn text(word: &UnescapedString) -> String {
    word.value.to_string()
}

struct Reader<'a> {
    documents: &'a Documents,
    escape: char,
}

impl Reader<'_> {
    fn action(&self, instruction: &Instruction) -> anyhow::Result<Action> {
        Ok(match instruction {
            Instruction::Run(run) => {
                options("RUN", &run.options, [])?;
                Action::Run(self.command(&run.arguments)?)
            }
            Instruction::Copy(copy) => {
                // `--link` only says how an image's layers are shared.
                let [from, owner, mode, _] =
                    options("COPY", &copy.options, ["from", "chown", "chmod", "link"])?;
                let origin = from.map_or(Origin::Context(String::new()), Origin::Stage);
                Action::Copy(Copying { origin, owner, mode, ..copying(&copy.src, &copy.dest)? })
            }
            Instruction::Add(add) => {
                let [checksum, owner, mode, _] =
                    options("ADD", &add.options, ["checksum", "chown", "chmod", "link"])?;
                Action::Copy(Copying { is_add: true, checksum, owner, mode, ..copying(&add.src, &add.dest)? })
            }
            Instruction::Env(env) => Action::Env(text(&env.arguments)),
            Instruction::Arg(arg) => Action::Arg(text(&arg.arguments)),
            Instruction::User(user) => Action::User(text(&user.arguments)),
            Instruction::Workdir(dir) => Action::Workdir(text(&dir.arguments)),
            Instruction::Shell(shell) => Action::Shell(shell.arguments.iter().map(text).collect()),
            Instruction::Entrypoint(entry) => Action::Entrypoint(self.command(&entry.arguments)?),
            Instruction::Cmd(cmd) => Action::Cmd(self.command(&cmd.arguments)?),
            Instruction::Expose(_)
            | Instruction::Healthcheck(_)
            | Instruction::Label(_)
            | Instruction::Maintainer(_)
            | Instruction::Stopsignal(_)
            | Instruction::Volume(_) => Action::Nothing,
            Instruction::Onbuild(_) => bail!("torpor does not support ONBUILD"),
            _ => bail!("torpor does not support this instruction"),
        })
    }

    fn command(&self, command: &syntax::Command) -> anyhow::Result<Command> {
        Ok(match command {
            syntax::Command::Exec(words) => Command::Words(words.value.iter().map(text).collect()),
            syntax::Command::Shell(script) => {
                let found = self.documents.get(&script.span.start);
                let (line, documents) =
                    found.map_or((script.value, &[][..]), |(line, documents)| (line, documents));
                heredoc::command(join_lines(line, self.escape), documents)
            }
            _ => bail!("torpor does not support this form of command"),
        })
    }
}

fn copying(sources: &[syntax::Source], destination: &UnescapedString) -> anyhow::Result<Copying> {
    let source = |source: &syntax::Source| match source {
        syntax::Source::Path(path) => Ok(Source::Path(text(path))),
        syntax::Source::HereDoc(document) => {
            Ok(Source::Text { text: document.value.to_string(), expands: document.expand })
        }
        _ => Err(anyhow!("torpor does not support this kind of source")),
    };
    let sources: Vec<_> = sources.iter().map(source).collect::<anyhow::Result<_>>()?;
    let has_text = sources.iter().any(|source| matches!(source, Source::Text { .. }));
    ensure!(
        !has_text || sources.len() == 1 && !destination.value.ends_with('/'),
        "torpor copies a here-document only by itself, and to a file's name"
    );
    Ok(Copying { sources, destination: text(destination), ..Copying::default() })
}
