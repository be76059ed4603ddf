//! Checks what only encrypted or limited volumes need. A lack is a fault only on a node that has one.

use crate::backing::Record;
use crate::check::{Check, Severity};
use crate::encryption::CRYPTSETUP;
use crate::limits::Cgroups;
use crate::volume::{Staged, Volumes};

pub fn checks(volumes: &Volumes) -> Vec<Check> {
    encryption(volumes).into_iter().chain([limits(volumes)]).collect()
}

fn encryption(volumes: &Volumes) -> Option<Check> {
    let name = "encryption";
    Some(match volumes.tools.programs.last_check(CRYPTSETUP)? {
        Ok(program) => Check::passed(name, program.describe()),
        Err(unusable) if any_volume(volumes, |it| it.encrypted, |it| it.luks_device.is_some()) => {
            Check::failed(name, Severity::Error, &unusable.problem, unusable.fix())
        }
        Err(unusable) => Check::passed(name, format!("not in use, and would fail: {unusable}")),
    })
}

fn limits(volumes: &Volumes) -> Check {
    let name = "I/O limits";
    match Cgroups::find() {
        Ok(cgroups) => Check::passed(name, format!("enforced in {}", cgroups.describe())),
        Err(why) if any_volume(volumes, |it| !it.limits.is_empty(), |it| !it.limits.is_empty()) => {
            let message = format!("not enforced, as {}", why.cause);
            Check::failed(name, Severity::Warning, message, why.fix)
        }
        Err(why) => {
            Check::passed(name, format!("not in use, and would not be enforced, as {}", why.cause))
        }
    }
}

/// Reads only memory.
fn any_volume(
    volumes: &Volumes,
    in_pool: fn(&Record) -> bool,
    staged: fn(&Staged) -> bool,
) -> bool {
    volumes.ids(None).iter().map(|id| volumes.get(id)).any(|volume| {
        volume.backing.cached_entry(volume.id).is_some_and(|it| in_pool(&it.record))
            || volume.staged().is_some_and(|it| staged(&it))
    })
}
