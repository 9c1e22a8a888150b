//! What `torpor doctor` tries. Nothing is submitted.

use anyhow::Context;

use super::{Settings, cli::Cli, settings::Account, token::Token};

/// Gives each check's name and outcome. One that depends on a check that failed is left out.
pub async fn check(settings: &Settings) -> Vec<(&'static str, anyhow::Result<String>)> {
    let binary = settings.binary().map(|path| format!("{} is there", path.display()));
    let mut checks = vec![("cape binary", binary)];
    let Account { controller_url, pool, user, meta_root } = match settings.account() {
        Ok(account) => account,
        Err(error) => {
            checks.push(("cape settings", Err(error)));
            return checks;
        }
    };
    checks.push(("cape token", Token::read(settings).map(|_| "it is readable, and well formed".into())));
    if checks.iter().all(|(_, outcome)| outcome.is_ok()) {
        let answered = Cli { settings, controller_url: &controller_url }.ping().await;
        checks.push(("cape controller", answered.map(|()| format!("{controller_url} answers"))));
    }
    let nearest = meta_root.ancestors().find(|dir| dir.exists()).unwrap_or(&meta_root);
    let writable = tempfile::tempfile_in(nearest)
        .with_context(|| format!("cannot write in {}; check cape.meta_root", nearest.display()));
    let detail = format!("pool {pool} as {user}; {} is writable from here", meta_root.display());
    checks.push(("cape settings", writable.map(|_| detail)));
    checks
}
