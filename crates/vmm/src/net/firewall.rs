//! Getting guests' packets through a host firewall that forwards nothing by default, as Docker's and ufw's do.
//!
//! A packet must be accepted by every chain on its hook, so torpor's own table cannot do that. Its rules still hold.

use serde::Deserialize;

use super::{DOWNLINK, tools::nft};

#[derive(Deserialize)]
struct Listing {
    nftables: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    chain: Option<Chain>,
}

#[derive(Deserialize)]
struct Chain {
    family: String,
    table: String,
    name: String,
    hook: Option<String>,
    policy: Option<String>,
}

/// Adds rules for the sandboxes' links to each forwarding chain that drops by default, unless it mentions them.
pub fn let_guests_pass() -> anyhow::Result<()> {
    let Listing { nftables } = serde_json::from_str(&nft(&["--json"], "list chains")?)?;
    let drops = |chain: &Chain| {
        ["ip", "inet"].contains(&&*chain.family)
            && (chain.hook.as_deref(), chain.policy.as_deref()) == (Some("forward"), Some("drop"))
    };
    for Chain { family, table, name, .. } in nftables.into_iter().filter_map(|item| item.chain).filter(drops)
    {
        let chain = format!("{family} {table} {name}");
        if !nft(&[], &format!("list chain {chain}"))?.contains(&format!("\"{DOWNLINK}")) {
            let rule = |side| format!("insert rule {chain} {side} \"{DOWNLINK}*\" counter accept\n");
            nft(&[], &["iifname", "oifname"].map(rule).concat())?;
        }
    }
    Ok(())
}
