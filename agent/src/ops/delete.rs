//! Deleting a volume or a snapshot.

use crate::volume::{Error, Outcome, Volume, host_use};

pub fn delete(volume: Volume<'_>) -> Result<Outcome, Error> {
    let (Volume { id, shared, .. }, pool) = (volume, volume.pool()?);
    let can_be_staged = !id.is_snapshot();
    if can_be_staged {
        host_use::check_detached(volume)?;
        // A record that cannot be read refuses the delete, which must then change nothing.
        pool.entry(id)?;
    }
    pool.check_present()?;
    pool.check_no_other_writer(id)?;
    if can_be_staged {
        shared.registry.remove(id)?;
        shared.registry.set_unstaged(id, false)?;
        volume.forget_contents();
    }
    shared.freezer.forget_failed_copy(id)?;
    Ok(Outcome::changed(pool.delete(id)?))
}
