//! Starting the VMM whose guest's RAM is to become a base.

use std::sync::Arc;

use torpor_system::sparse;
use torpor_vmm::{Blueprint, Release, Starter, Vmm, jail::Cell};

use crate::snapshot::Image;

/// Makes an empty base, and starts a VMM that is to boot `blueprint` with its RAM there.
pub async fn start_for_base(
    starter: &Starter,
    cell: &Cell,
    release: &Release,
    image: &Image,
    blueprint: &mut Blueprint,
) -> anyhow::Result<Arc<Vmm>> {
    sparse::blank(&image.base(), blueprint.memory.0)?;
    blueprint.memory_file = Image::from_inside().base();
    let mut site = image.site(cell);
    site.writable.push(image.base());
    starter.to_boot(&site, release, blueprint).await
}
