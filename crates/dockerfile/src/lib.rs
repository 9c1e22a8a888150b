//! Reading a Dockerfile, and working out what each of its steps asks for. Nothing here runs anything.

mod heredoc;
mod ignore;
mod parse;
mod settings;
mod words;

pub use self::{
    ignore::{Ignore, has_wildcards, matches},
    settings::{Copying, Origin, Settings, Source, Work},
    words::{Variables, quote},
};

/// Text in it is as it was written, with its variables and quotes.
#[derive(Clone, Debug)]
pub struct Dockerfile {
    /// The arguments of the `ARG`s that come before the first stage.
    pub arguments: Vec<String>,
    pub stages: Vec<Stage>,
    /// The character that takes a backslash's place.
    pub escape: char,
}

#[derive(Clone, Debug, Default)]
pub struct Stage {
    /// In lower case.
    pub name: Option<String>,
    pub base: String,
    pub platform: Option<String>,
    pub line: usize,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub line: usize,
    /// Its start, for people.
    pub title: String,
    pub action: Action,
    /// Whether it must run even if it is cached.
    pub is_forced: bool,
}

#[derive(Clone, Debug)]
pub enum Action {
    Run(Command),
    /// The same, as this user.
    RunAs(Command, String),
    Copy(Copying),
    Env(String),
    Arg(String),
    User(String),
    Workdir(String),
    Shell(Vec<String>),
    Entrypoint(Command),
    Cmd(Command),
    /// It only describes a container, as `LABEL` and `EXPOSE` do.
    Nothing,
}

#[derive(Clone, Debug)]
pub enum Command {
    /// A program and its arguments.
    Words(Vec<String>),
    /// For the stage's shell.
    Script(String),
}
