//! What a stage has set so far, and the work that each step asks for under that.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use serde::Serialize;

use crate::{
    Action, Command, Dockerfile,
    words::{self, Variables},
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Steps get these without an `ARG`.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"];

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub env: Variables,
    /// Those that the stage has declared with `ARG`, and that have values.
    pub arguments: Variables,
    pub user: Option<String>,
    pub cwd: Option<String>,
    /// Unset, it is `/bin/sh -c`.
    pub shell: Option<Vec<String>>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// Whether the stage has set `cmd` itself. If not, a new entry point clears it.
    pub has_own_cmd: bool,
}

/// A change to a stage's files, with all variables expanded. Equal work on equal files gives equal files.
#[derive(Debug, Serialize)]
pub enum Work {
    Run {
        words: Vec<String>,
        env: Variables,
        user: String,
        cwd: String,
    },
    /// Its destination is absolute. With no sources, it only makes that directory.
    Copy(Copying),
}

/// A `COPY` or an `ADD`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Copying {
    pub origin: Origin,
    pub sources: Vec<Source>,
    pub destination: String,
    pub owner: Option<String>,
    /// In octal.
    pub mode: Option<String>,
    /// Whether archives are unpacked, and URLs are fetched.
    pub is_add: bool,
    pub checksum: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub enum Origin {
    /// The files with this name that came with the build. A Dockerfile has only one set, with an empty name.
    Context(String),
    /// A stage's name or number, a template or an image.
    Stage(String),
}

#[derive(Clone, Debug, Serialize)]
pub enum Source {
    Path(String),
    Text { text: String, expands: bool },
}

/// Counts the text that one step expands to, since a short line can name a long variable many times.
#[derive(Default)]
struct Room(std::cell::Cell<usize>);

impl Room {
    fn take(&self, text: String) -> anyhow::Result<String> {
        self.0.update(|taken| taken + text.len());
        ensure!(self.0.get() <= 2 << 20, "it expands to more than the limit of 2 MiB");
        Ok(text)
    }
}

impl Default for Origin {
    fn default() -> Self {
        Self::Context(String::new())
    }
}

impl Dockerfile {
    /// The variables that `FROM` may use, with the values that were `given` for them.
    pub fn global_arguments(&self, given: &Variables, architecture: &str) -> anyhow::Result<Variables> {
        let values = [
            ("PLATFORM", format!("linux/{architecture}")),
            ("OS", "linux".into()),
            ("ARCH", architecture.into()),
        ];
        let known = ["TARGET", "BUILD"]
            .map(|side| values.clone().map(|(name, value)| (format!("{side}{name}"), value)));
        let mut settings =
            Settings { arguments: known.into_iter().flatten().collect(), ..Settings::default() };
        for text in &self.arguments {
            settings.declare(text, given, &Variables::new(), self.escape)?;
        }
        Ok(settings.arguments)
    }

    pub fn expand(&self, text: &str, variables: &Variables) -> anyhow::Result<String> {
        words::expand(text, variables, self.escape)
    }
}

/// `path`, from `cwd`, with no `.` or `..` in it. It keeps a slash at its end.
fn absolute(cwd: Option<&str>, path: &str) -> String {
    let mut clean = PathBuf::from("/");
    for part in Path::new(cwd.unwrap_or("/")).join(path).components() {
        match part {
            Component::ParentDir => _ = clean.pop(),
            part => clean.push(part),
        }
    }
    clean.extend(matches!(path.rsplit('/').next(), Some("" | "." | "..")).then_some(""));
    clean.to_string_lossy().into()
}

impl Settings {
    /// For a stage that starts from these settings.
    pub fn inherited(mut self) -> Self {
        self.env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        Self { arguments: Variables::new(), has_own_cmd: false, ..self }
    }

    fn variables(&self) -> Variables {
        self.arguments.clone().into_iter().chain(self.env.clone()).collect()
    }

    fn declare(
        &mut self,
        text: &str,
        given: &Variables,
        global: &Variables,
        escape: char,
    ) -> anyhow::Result<()> {
        let (mut variables, room) = (self.variables(), Room::default());
        for word in words::split(text, escape) {
            let (name, default) =
                word.split_once('=').map_or((word, None), |(name, default)| (name, Some(default)));
            let default = default.map(|text| words::expand(text, &variables, escape)).transpose()?;
            let Some(value) = given.get(name).cloned().or(default).or(global.get(name).cloned()) else {
                continue;
            };
            variables.insert(name.into(), room.take(self.env.get(name).unwrap_or(&value).clone())?);
            self.arguments.insert(name.into(), value);
        }
        self.check_size()
    }

    fn check_size(&self) -> anyhow::Result<()> {
        let bytes: usize =
            self.arguments.iter().chain(&self.env).map(|(name, value)| name.len() + value.len()).sum();
        ensure!(bytes <= 256 << 10, "the variables take more than the limit of 256 KiB");
        Ok(())
    }

    fn words(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Words(words) => words.clone(),
            Command::Script(script) => {
                let shell = self.shell.clone().unwrap_or(vec!["/bin/sh".into(), "-c".into()]);
                shell.into_iter().chain([script.clone()]).collect()
            }
        }
    }

    fn run(&self, command: &Command, user: Option<&String>, given: &Variables) -> Work {
        let proxies =
            given.clone().into_iter().filter(|(name, _)| PROXIES.contains(&name.to_lowercase().as_str()));
        Work::Run {
            words: self.words(command),
            env: proxies.chain(self.variables()).collect(),
            user: user.map_or("root", String::as_str).into(),
            cwd: self.cwd.clone().unwrap_or("/".into()),
        }
    }

    /// Takes one step. `given` has the build's arguments, and `global` those that `FROM` may use.
    pub fn apply(
        &mut self,
        action: &Action,
        (given, global): (&Variables, &Variables),
        escape: char,
    ) -> anyhow::Result<Option<Work>> {
        let (variables, room) = (self.variables(), Room::default());
        let expand = |text: &str| room.take(words::expand(text, &variables, escape)?);
        match action {
            Action::Run(command) => return Ok(Some(self.run(command, self.user.as_ref(), given))),
            Action::RunAs(command, user) => return Ok(Some(self.run(command, Some(user), given))),
            Action::Copy(copy) => {
                return self.copy(copy, &variables, global, escape).map(|copy| Some(Work::Copy(copy)));
            }
            Action::Workdir(text) => {
                let dir = absolute(self.cwd.as_deref(), &format!("{}/", expand(text)?));
                self.cwd = Some(dir.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(&dir).into());
                return Ok(Some(Work::Copy(Copying {
                    destination: dir,
                    owner: self.user.clone(),
                    ..Copying::default()
                })));
            }
            Action::Env(text) => match words::split(text, escape).as_slice() {
                [name, _, ..] if !name.contains('=') => {
                    self.env.insert(expand(name)?, expand(text.trim()[name.len()..].trim())?);
                }
                pairs => {
                    for pair in pairs {
                        let (name, value) =
                            pair.split_once('=').with_context(|| format!("{pair:.80} is not NAME=VALUE"))?;
                        self.env.insert(expand(name)?, expand(value)?);
                    }
                }
            },
            Action::Arg(text) => self.declare(text, given, global, escape)?,
            Action::User(text) => self.user = Some(expand(text)?).filter(|user| !user.is_empty()),
            Action::Shell(words) => self.shell = Some(words.clone()),
            Action::Cmd(command) => (self.cmd, self.has_own_cmd) = (self.words(command), true),
            Action::Entrypoint(command) => {
                self.entrypoint = self.words(command);
                self.cmd.retain(|_| self.has_own_cmd);
            }
            Action::Nothing => {}
        }
        self.check_size().map(|()| None)
    }

    fn copy(
        &self,
        copy: &Copying,
        variables: &Variables,
        global: &Variables,
        escape: char,
    ) -> anyhow::Result<Copying> {
        let room = Room::default();
        let expand = |text: &String| room.take(words::expand(text, variables, escape)?);
        let source = |source: &Source| match source {
            Source::Path(path) => expand(path).map(Source::Path),
            Source::Text { text, expands: true } => room
                .take(words::expand_document(text, variables, escape)?)
                .map(|text| Source::Text { text, expands: false }),
            literal => Ok(literal.clone()),
        };
        let origin = match &copy.origin {
            Origin::Stage(name) => Origin::Stage(words::expand(
                name,
                &global.clone().into_iter().chain(variables.clone()).collect(),
                escape,
            )?),
            context => context.clone(),
        };
        Ok(Copying {
            origin,
            sources: copy.sources.iter().map(source).collect::<anyhow::Result<_>>()?,
            destination: absolute(self.cwd.as_deref(), &expand(&copy.destination)?),
            owner: copy.owner.as_ref().map(expand).transpose()?,
            mode: copy.mode.as_ref().map(expand).transpose()?,
            is_add: copy.is_add,
            checksum: copy.checksum.as_ref().map(expand).transpose()?,
        })
    }
}
