//! A sandbox's code contexts, which are found among its processes.

use std::{collections::HashSet, sync::Arc};

use serde::Deserialize;
use torpor_protocol::{Exec, ProcessAction, ProcessInfo};
use torpor_system::{error::Code, id::Id};

use super::introduce;
use crate::{
    guest::kernel::CodeContext,
    sandbox::{Handle, Reading},
    template::{E2B_HOME, E2B_USER},
};

pub struct Contexts<'a>(pub &'a Arc<Handle>);

#[derive(Deserialize)]
pub struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

/// A context's process, which may have ended.
struct Kernel {
    context: CodeContext,
    number: u32,
    process: ProcessInfo,
}

/// Gives a language's one name.
pub fn language(asked: Option<&str>) -> anyhow::Result<String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"+#._-".contains(&byte);
    Ok(match &*asked.unwrap_or_default().trim().to_lowercase() {
        "" => "python".into(),
        "js" => "javascript".into(),
        "ts" => "typescript".into(),
        name if name.len() <= 32 && name.bytes().all(is_plain) => name.into(),
        name => return Err(Code::BadRequest.error(format!("{name:.40?} is not the name of a language"))),
    })
}

impl Contexts<'_> {
    /// The user, the directory and the variables of a context's cells. On E2B they run as root, in its user's home.
    pub fn setting(&self, context: &CodeContext) -> Exec {
        let profile = self.0.profile();
        let is_like_e2b = profile.has_e2b_user && profile.defaults.user.as_deref() == Some(E2B_USER);
        let mut env = profile.defaults.env;
        introduce(&self.0.info(), &mut env);
        let cwd = context.cwd.clone().or(profile.defaults.cwd).or(is_like_e2b.then(|| E2B_HOME.into()));
        Exec { user: is_like_e2b.then(|| "root".into()), cwd, env, ..Exec::default() }
    }

    /// Oldest first.
    async fn kernels(&self) -> anyhow::Result<Vec<Kernel>> {
        let kernel =
            |process| CodeContext::of(&process).map(|(context, number)| Kernel { context, number, process });
        Ok(self.0.processes().await?.into_iter().filter_map(kernel).collect())
    }

    async fn last_kernel(&self, id: &str) -> anyhow::Result<Option<Kernel>> {
        Ok(self.kernels().await?.into_iter().rfind(|kernel| kernel.context.id == id))
    }

    /// Python's default context is always there, though its kernel starts at its first cell.
    async fn find(&self, id: &str) -> anyhow::Result<(CodeContext, Option<Kernel>)> {
        match self.last_kernel(id).await? {
            Some(kernel) => Ok((kernel.context.clone(), Some(kernel))),
            None if id == "python" => Ok((CodeContext::default_for(id), None)),
            None => Err(Code::ProcessNotFound.error(format!("the sandbox has no code context {id:.40?}"))),
        }
    }

    /// Each kernel has the number after the last, so requests that come together start only one.
    async fn start(&self, context: &CodeContext, last: Option<&Kernel>) -> anyhow::Result<ProcessInfo> {
        let number = last.map_or(1, |last| last.number.wrapping_add(1));
        let process = self.0.start(context.start(number, self.setting(context))).await?;
        let reading = Reading { process: process.id.clone(), offset: 0, follow: true, is_passive: false };
        let ready = context.await_ready(self.0.read(reading, None).await?.1).await;
        let unwanted = if ready.is_ok() { last.map(|last| &last.process) } else { Some(&process) };
        if let Some(unwanted) = unwanted {
            // Another request may have removed it.
            let _ = self.0.act(unwanted.id.clone(), ProcessAction::Remove).await;
        }
        ready.map(|()| process)
    }

    /// The kernel of the context with this id, or else of the language's default one. It is started if need be.
    pub async fn running(
        &self,
        id: Option<&str>,
        language: &str,
    ) -> anyhow::Result<(CodeContext, ProcessInfo)> {
        let (context, last) = match id {
            Some(id) => self.find(id).await?,
            None => (CodeContext::default_for(language), self.last_kernel(language).await?),
        };
        let process = match last {
            Some(Kernel { process, .. }) if process.exit.is_none() => process,
            last => self.start(&context, last.as_ref()).await?,
        };
        Ok((context, process))
    }

    fn describe(&self, context: CodeContext) -> CodeContext {
        CodeContext { cwd: self.setting(&context).cwd.or(Some("~".into())), ..context }
    }

    pub async fn list(&self) -> anyhow::Result<Vec<CodeContext>> {
        let (found, mut seen) =
            (self.kernels().await?.into_iter().map(|kernel| kernel.context), HashSet::new());
        let all = [CodeContext::default_for("python")].into_iter().chain(found);
        Ok(all
            .filter(|context| seen.insert(context.id.clone()))
            .map(|context| self.describe(context))
            .collect())
    }

    pub async fn create(&self, asked: NewContext) -> anyhow::Result<CodeContext> {
        let language = language(asked.language.as_deref())?;
        let context = CodeContext { id: Id::random().to_string(), language, cwd: asked.cwd };
        self.start(&context, None).await?;
        Ok(self.describe(context))
    }

    pub async fn restart(&self, id: &str) -> anyhow::Result<()> {
        let (context, last) = self.find(id).await?;
        self.start(&context, last.as_ref()).await.map(drop)
    }

    pub async fn remove(&self, id: &str) -> anyhow::Result<()> {
        self.find(id).await?;
        for kernel in self.kernels().await?.into_iter().filter(|kernel| kernel.context.id == id) {
            self.0.act(kernel.process.id, ProcessAction::Remove).await?;
        }
        Ok(())
    }
}
