//! Keeps the kernel's I/O limits for a staged volume as its record says. They are optional: no
//! failure here stops a stage or a teardown.
//!
//! The kernel keeps a limit by device number, and a loop device's outlasts its detach.

use super::{Outcome, Problem, Reason, Stack, Staged, Volume};
use crate::device::{BlockDevice, DeviceNumber};
use crate::limits::{Cgroups, Limits};
use crate::sys::Failure;

const NOT_ENFORCED: &str = "its I/O limits are not enforced";

/// The limits that its backing has kept for a volume.
pub fn kept_for(stack: &Stack<'_>) -> Outcome<Limits> {
    let kept = stack.volume.backing.limits(stack.history_key());
    let limits = kept.as_ref().copied().unwrap_or_default();
    Outcome::warn_on_error("it has no I/O limits", kept.map(drop)).with_value(limits)
}

pub fn apply(staged: &Staged) -> Outcome {
    if staged.limits.is_empty() {
        return Outcome::default();
    }
    match Cgroups::find() {
        Ok(cgroups) => {
            Outcome::warn_on_error(NOT_ENFORCED, cgroups.set(device(staged), staged.limits))
        }
        Err(why) => Outcome::warn_on_error(NOT_ENFORCED, Err(why)),
    }
}

/// Takes a volume's limits out of the kernel, even if its device or its record has gone.
pub fn remove(volume: Volume<'_>, staged: Option<&Staged>) {
    if staged.is_some_and(|it| it.limits.is_empty()) {
        return;
    }
    let Ok(cgroups) = Cgroups::find() else { return };
    let removed = match staged {
        Some(staged) if staged.node().is_some() => cgroups.lift(device(staged), staged.limits),
        Some(staged) => remove_from_gone_device(volume, &cgroups, staged),
        None if volume.backing.owns_devices() => volume
            .backing
            .find_attached(volume.id, None)
            .and_then(|node| node.iter().try_for_each(|node| cgroups.clear(node.number))),
        None => Ok(()),
    };
    if let Err(error) = removed {
        tracing::warn!(volume_id = %volume.id, "its I/O limits remain: {error}");
    }
}

/// Lifts what an earlier user of a newly attached device has left on it, and what this volume has left
/// on an earlier device. A disk's limits may be the operator's own, and stay.
pub fn remove_inherited(stack: &Stack<'_>) {
    let (volume, earlier) = (stack.volume, stack.volume.staged());
    if earlier.as_ref().is_some_and(|it| it.node().is_some()) {
        return;
    }
    earlier.iter().for_each(|earlier| remove(volume, Some(earlier)));
    if volume.backing.owns_devices() {
        clear_new_device(volume, stack.bottom());
    }
}

/// For a device that the agent has just attached.
pub(super) fn clear_new_device(volume: Volume<'_>, device: &BlockDevice) {
    if let Ok(Err(error)) = Cgroups::find().map(|it| it.clear(device.node.number)) {
        tracing::warn!(volume_id = %volume.id, "it has an earlier device's I/O limits: {error}");
    }
}

/// Lifts the limits until the result is dropped, for work that waits for the volume's I/O while it
/// holds the volume's lock. After a crash, the next agent puts them back.
pub fn lift(staged: Option<&Staged>) -> Option<Lifted> {
    let staged = staged.filter(|it| !it.limits.is_empty() && it.node().is_some())?;
    if let Err(error) = Cgroups::find().ok()?.lift(device(staged), staged.limits) {
        tracing::warn!(volume_id = %staged.id, "its I/O limits slow the agent's own work: {error}");
    }
    Some(Lifted(staged.clone()))
}

/// Whether a volume's limits hold for the agent's own reads of it too.
pub(super) fn bind_the_agent() -> bool {
    Cgroups::find().is_ok_and(|it| it.bind_services())
}

pub struct Lifted(Staged);

impl Drop for Lifted {
    fn drop(&mut self) {
        for warning in self.0.node().iter().flat_map(|_| apply(&self.0).warnings) {
            tracing::warn!(volume_id = %self.0.id, "{warning}");
        }
    }
}

/// Whether the kernel has other limits for the volume than its record says, or has them for a device
/// that has gone. Only reads.
pub fn need_repair(staged: &Staged, cgroups: &Cgroups) -> bool {
    !staged.limits.is_empty()
        && (staged.node().is_none() || !cgroups.have(device(staged), staged.limits))
}

/// `is_busy` says that an operation is running, which may have lifted them on purpose.
pub(super) fn problem(staged: &Staged, is_busy: bool) -> Option<Problem> {
    let why = match (!staged.limits.is_empty()).then(Cgroups::find)? {
        Err(why) => why.to_string(),
        Ok(cgroups) if is_busy || cgroups.have(device(staged), staged.limits) => return None,
        Ok(cgroups) => format!(
            "io.max lacks them in {}. The agent keeps trying, and its log says why",
            cgroups.describe()
        ),
    };
    Some(Problem { reason: Reason::LimitsNotEnforced, message: format!("{NOT_ENFORCED}: {why}") })
}

/// The number may be another limited volume's by now.
fn remove_from_gone_device(
    volume: Volume<'_>,
    cgroups: &Cgroups,
    staged: &Staged,
) -> Result<(), Failure> {
    let has_it_now = |other: &Staged| {
        device(other) == device(staged) && !other.limits.is_empty() && other.node().is_some()
    };
    match volume.shared.registry.all().iter().any(has_it_now) {
        true => Ok(()),
        false => cgroups.lift_if(device(staged), staged.limits),
    }
}

/// `io.max` takes no partition. Beneath dm-crypt, the kernel's own threads make the requests.
fn device(staged: &Staged) -> DeviceNumber {
    if staged.luks_device.is_some() { staged.device.number } else { staged.disk }
}
