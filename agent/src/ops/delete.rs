//! Deleting a volume or a snapshot.

use crate::backing;
use crate::volume::{Error, Outcome, Volume, host_use};

pub fn delete(volume: Volume<'_>) -> Result<Outcome, Error> {
    let (Volume { id, shared, .. }, pool) = (volume, volume.pool()?);
    if shared.exports.holds(id) {
        return Err(Error::BeingExported);
    }
    let is_lost = match volume.check_whereabouts() {
        Err(backing::Error::Lost { .. }) => true,
        checked => checked.map(|()| false)?,
    };
    let can_be_staged = !id.is_snapshot();
    if can_be_staged {
        host_use::check_detached(volume)?;
    }
    if !is_lost {
        // A record that cannot be read refuses the delete, which must then change nothing.
        pool.entry(id)?;
        pool.check_present()?;
        pool.check_no_other_writer(id)?;
    }
    if can_be_staged {
        shared.registry.remove(id)?;
        shared.registry.set_unstaged(id, false)?;
        volume.forget_contents();
    }
    shared.forget_failed_copy(id)?;
    let mut changed = !is_lost && pool.delete(id)?;
    // It may also have been lost in another pool, before it came to this one.
    for named_pool in shared.backings.pools_with(id) {
        changed |= named_pool.forget(id)?;
    }
    Ok(Outcome::changed(changed))
}
