//! What e2b's `Template` asks for, as a Dockerfile of one stage.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use torpor_dockerfile::{
    Action, Command, Copying, Dockerfile, Origin, Source, Stage, Step, has_wildcards, quote,
};

use super::{listing::template_name, options::Others};
use crate::{
    sandbox::Services,
    template::{E2B_HOME, E2B_USER, ENTRY_POINT_LOG},
};

/// The image that e2b starts from unless it is told otherwise.
const BASE_IMAGE: &str = "e2bdev/base";
/// Runs its first argument with bash, where there is one.
const SHELL: [&str; 3] = ["/bin/sh", "-c", r#"exec "$(command -v bash || echo /bin/sh)" -c "$0""#];
/// As on E2B, a user who is named is made if need be, and may use sudo. An image need not have `useradd`.
const ADD_USER: &str = r#"grep -q "^$0:" /etc/passwd && exit
id=1000; while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
echo "$0:x:$id:$id::/home/$0:$(command -v bash || echo /bin/sh)" >>/etc/passwd
grep -qs "^$0:" /etc/group || echo "$0:x:$id:" >>/etc/group
[ ! -f /etc/shadow ] || echo "$0:*:::::::" >>/etc/shadow
mkdir -p "/home/$0" /etc/sudoers.d && chown "$id:$id" "/home/$0" &&
printf 'Defaults !fqdn\n%s ALL=(ALL:ALL) NOPASSWD: ALL\n' "$0" >"/etc/sudoers.d/$id" && chmod 440 "/etc/sudoers.d/$id""#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    from_image: Option<String>,
    from_template: Option<String>,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    steps: Vec<Instruction>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    pub others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instruction {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

fn add_user(name: &str) -> Option<Action> {
    let is_name = name.starts_with(char::is_alphabetic)
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let words = ["/bin/sh", "-c", ADD_USER, name].map(Into::into).to_vec();
    (is_name && name != "root").then(|| Action::RunAs(Command::Words(words), "root".into()))
}

impl Plan {
    /// The hashes of the uploads that it copies from.
    pub fn uploads(&self) -> BTreeSet<&String> {
        self.steps.iter().filter_map(|step| step.files_hash.as_ref()).collect()
    }

    /// Each step's line is its number, by which the SDK finds it in its caller's code. What comes before them has line 0.
    pub fn dockerfile(&self, service: &Services) -> anyhow::Result<Dockerfile> {
        let store = &service.templates.store;
        let base = match (&self.from_template, self.from_image.as_deref()) {
            (Some(name), _) => store.get(&template_name(service, name.clone()))?.record.name.clone(),
            (None, None | Some(BASE_IMAGE)) if store.get(&template_name(service, "base".into())).is_ok() => {
                template_name(service, "base".into())
            }
            (None, Some(image)) if store.get(image).is_ok_and(|found| found.record.is_operators()) => {
                image.into()
            }
            // A client's template may have the same name.
            (None, image) => format!("docker://{}", image.unwrap_or(BASE_IMAGE)),
        };
        let defaults =
            store.get(&base).map(|template| template.record.profile.defaults.clone()).unwrap_or_default();
        let mut first = vec![("SHELL bash".into(), Action::Shell(SHELL.map(Into::into).to_vec()))];
        if defaults.user.is_none() {
            first.extend(add_user(E2B_USER).map(|action| (format!("add the account {E2B_USER}"), action)));
            first.push((format!("USER {E2B_USER}"), Action::User(E2B_USER.into())));
            first.extend(
                defaults
                    .cwd
                    .is_none()
                    .then(|| (format!("WORKDIR {E2B_HOME}"), Action::Workdir(E2B_HOME.into()))),
            );
        }
        let mut steps = Vec::from_iter(first.into_iter().map(|(title, action)| Step {
            line: 0,
            title,
            action,
            is_forced: false,
        }));
        let mut user = defaults.user.unwrap_or(E2B_USER.into());
        for (step, line) in self.steps.iter().zip(1..) {
            let title =
                format!("{:.20} {:.100}", step.kind, step.args.join(" ").trim_end().replace('\n', " "));
            let actions = step.actions(&mut user).with_context(|| format!("step {line}, {title}"))?;
            let is_forced = step.force == Some(true);
            steps.extend(actions.into_iter().map(|action| Step {
                line,
                title: title.clone(),
                action,
                is_forced,
            }));
        }
        let stage = Stage { base: quote(&base), steps, ..Stage::default() };
        Ok(Dockerfile { arguments: Vec::new(), stages: vec![stage], escape: '\\' })
    }

    /// The set-up command that starts the one command, and waits until the other succeeds.
    pub fn setup(&self) -> anyhow::Result<Option<String>> {
        let [start, ready] = [&self.start_cmd, &self.ready_cmd]
            .map(|command| command.as_deref().filter(|text| !text.is_empty()));
        if start.or(ready).is_none() {
            return Ok(None);
        }
        let (start, ready) =
            (shlex::try_quote(start.unwrap_or(":"))?, shlex::try_quote(ready.unwrap_or("sleep 20"))?);
        Ok(Some(format!(
            "(eval {start}) >{ENTRY_POINT_LOG} 2>&1 & job=$!; status=0
            check() {{ [ -z \"$job\" ] || kill -0 $job 2>/dev/null || {{ wait $job; status=$?; job=; }}
                [ $status = 0 ] || {{ cat {ENTRY_POINT_LOG}; exit $status; }}; }}
            until (eval {ready}); do check; sleep 1; done; check"
        )))
    }
}

impl Instruction {
    /// `user` is the one that the steps have set so far.
    fn actions(&self, user: &mut String) -> anyhow::Result<Vec<Action>> {
        let given = |at: usize| self.args.get(at).filter(|text| !text.is_empty());
        let needed = |at: usize| given(at).context("it has too few arguments");
        Ok(vec![match self.kind.to_uppercase().as_str() {
            "RUN" => {
                let command = Command::Script(needed(0)?.clone());
                given(1).map_or(Action::Run(command.clone()), |user| Action::RunAs(command, user.clone()))
            }
            "COPY" => {
                // The archive holds only what the pattern matched.
                let source = match needed(0)?.contains("**") {
                    true => {
                        Vec::from_iter(needed(0)?.split('/').take_while(|part| !has_wildcards(part)))
                            .join("/")
                            + "/."
                    }
                    false => needed(0)?.clone(),
                };
                Action::Copy(Copying {
                    origin: Origin::Context(self.files_hash.clone().context("it has no filesHash")?),
                    sources: vec![Source::Path(quote(&source).replace('$', r"\$"))],
                    destination: quote(needed(1)?),
                    owner: Some(quote(given(2).unwrap_or(user))),
                    mode: given(3).map(|mode| quote(mode)),
                    ..Copying::default()
                })
            }
            kind @ ("ENV" | "ARG") => {
                let (pairs, rest) = self.args.as_chunks();
                ensure!(rest.is_empty(), "each name needs a value");
                let text =
                    Vec::from_iter(pairs.iter().map(|[name, value]| format!("{name}={}", quote(value))))
                        .join(" ");
                if kind == "ENV" { Action::Env(text) } else { Action::Arg(text) }
            }
            "WORKDIR" => Action::Workdir(quote(needed(0)?)),
            "USER" => {
                user.clone_from(needed(0)?);
                return Ok(add_user(user).into_iter().chain([Action::User(quote(user))]).collect());
            }
            _ => bail!("torpor has no such step"),
        }])
    }
}
