//! Runs each test in a process of its own. One that finds that it cannot run is reported as ignored.

use std::{
    ffi::OsString,
    io::{Read, Seek},
    path::PathBuf,
    process::{Command, ExitCode, ExitStatus, Stdio},
    sync::OnceLock,
};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

const ONE: &str = "--only-this-test";
/// The status and the last line of a test that did not run, or not all of it.
const SKIPPED: (u8, &str) = (77, "skipped: ");
/// Names a directory that lasts for the whole run.
const SHARED: &str = "TORPOR_TEST_SHARED";

static REASON: OnceLock<String> = OnceLock::new();

pub struct Test {
    pub path: &'static str,
    pub run: fn(),
}

inventory::collect!(Test);

macro_rules! register {
    ($name:ident) => {
        inventory::submit!(crate::runner::Test {
            path: concat!(module_path!(), "::", stringify!($name)),
            run: $name
        });
    };
}

impl Test {
    fn name(&self) -> &'static str {
        self.path.trim_start_matches("suite::")
    }
}

/// The test then counts as ignored, unless it fails.
pub fn skip<T>(why: &str) -> Option<T> {
    let _ = REASON.set(why.replace('\n', " "));
    None
}

/// Gives a file or directory that is made once in a run, whichever test asks first.
pub fn shared(name: &str, make: impl FnOnce(&PathBuf)) -> PathBuf {
    let path = PathBuf::from(std::env::var_os(SHARED).unwrap()).join(name);
    let lock = std::fs::File::create(path.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !path.exists() {
        make(&path);
    }
    path
}

/// The command that runs the calling test.
pub fn this_test() -> [OsString; 3] {
    [std::env::current_exe().unwrap().into(), ONE.into(), std::env::args_os().nth(2).unwrap()]
}

/// Runs a command that ends in [`this_test`], and takes its outcome for this process's own.
pub fn delegate(command: &mut Command) {
    match outcome(command) {
        Ok(Completion::Ignored { reason }) => drop(skip::<()>(&reason.unwrap_or_default())),
        Ok(_) => {}
        Err(failed) => panic!("{}", failed.message().unwrap_or_default()),
    }
}

/// The output goes to a file, since a process that a failed test left would keep a pipe open.
fn outcome(command: &mut Command) -> Result<Completion, Failed> {
    let (mut log, mut output) = (tempfile::tempfile()?, Vec::new());
    let status: ExitStatus =
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).status()?;
    log.rewind()?;
    log.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output);
    if std::env::args().any(|argument| argument == "--nocapture") {
        eprint!("{output}");
    }
    match (status.code(), output.rsplit_once(SKIPPED.1)) {
        (Some(0), _) => Ok(Completion::Completed),
        (Some(code), Some((_, why))) if code == i32::from(SKIPPED.0) => {
            Ok(Completion::ignored_with(why.trim_end()))
        }
        _ => Err(format!("{status}\n{output}").into()),
    }
}

pub fn main() -> ExitCode {
    let mut tests: Vec<_> = inventory::iter::<Test>().collect();
    if let [_, flag, name, ..] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == ONE
    {
        (tests.iter().find(|test| test.name() == name).unwrap().run)();
        let Some(why) = REASON.get() else { return ExitCode::SUCCESS };
        eprintln!("{}{why}", SKIPPED.1);
        return SKIPPED.0.into();
    }
    tests.sort_by_key(|test| test.path);
    let own = tempfile::Builder::new().prefix("torpor-shared").tempdir().unwrap();
    let shared = std::env::var_os(SHARED).unwrap_or(own.path().into());
    let trials = tests.into_iter().map(|test| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([ONE, test.name()]).env(SHARED, &shared);
        Trial::ignorable_test(test.name(), move || outcome(&mut command))
    });
    // The other options are libtest's, which takes any number of filters.
    let (mut arguments, mut filters, mut words) = (Vec::new(), Vec::new(), std::env::args());
    arguments.extend(words.next());
    while let Some(word) = words.next() {
        let takes_value =
            ["--skip", "--test-threads", "--format", "--color", "--logfile"].contains(&word.as_str());
        if word.starts_with('-') { &mut arguments } else { &mut filters }.push(word);
        arguments.extend(takes_value.then(|| words.next()).flatten());
    }
    let arguments = Arguments::from_iter(arguments);
    let matches =
        |name: &str, filter: &String| if arguments.exact { name == filter } else { name.contains(filter) };
    let trials = trials
        .filter(|trial| filters.is_empty() || filters.iter().any(|filter| matches(trial.name(), filter)));
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
