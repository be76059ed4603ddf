//! Copies one or more volumes or snapshots as they all were at one instant.
//!
//! Those in use are copied live if they can be. The fallback is one pass, during which the
//! filesystems are frozen and nothing else may be written to.

use super::freeze::CopyAttempt;
use super::live_copy::{self, Fallback};
use super::member::{Member, while_frozen};
use super::{Error, Volume, limits};
use crate::backing::{self, Draft, Progress, Source};
use crate::id::VolumeId;
use crate::store::unix_seconds;

/// One copy to make: `source`, which is `volume`'s data, into `draft`.
#[derive(Clone, Copy)]
pub struct CopyRequest<'a> {
    pub volume: Volume<'a>,
    pub source: &'a Source,
    pub draft: &'a dyn Draft,
}

/// The copies have all that had been written by one instant, and nothing later. Returns its time,
/// in Unix seconds. A failure is remembered under `copy_id`. They stop once `is_wanted` says no.
pub fn copy_consistently(
    requests: &[CopyRequest<'_>],
    copy_id: &VolumeId,
    progress: &Progress,
    is_wanted: &dyn Fn() -> bool,
) -> Result<u64, Error> {
    let members = requests.iter().map(Member::open).collect::<Result<Vec<_>, _>>()?;
    let is_noticed = |it: &Member<'_>| {
        it.device.is_some() && !it.request.draft.is_copied_at_once(it.request.source)
    };
    if !members.iter().any(is_noticed) {
        return copy_in_one_pass(&members, copy_id, progress, is_wanted);
    }
    let Fallback { why, has_copied } =
        match live_copy::copy(&members, copy_id, progress, is_wanted)? {
            Ok(time) => return Ok(time),
            Err(fallback) => fallback,
        };
    tracing::warn!(volume_id = %copy_id, "copying in one pass, not live: {why}");
    let start_again = || {
        if has_copied {
            // Clearing can take long, and is wasted on a copy that will be refused.
            let lifted = lift_limits(&members);
            requests[0].volume.shared.freezer.check_copy_can_succeed(copy_id, &members, false)?;
            drop(lifted);
            requests.iter().try_for_each(|it| it.draft.clear())?;
        }
        copy_in_one_pass(&members, copy_id, progress, is_wanted)
    };
    start_again().map_err(|error| match error {
        Error::Torn | Error::TooLargeToFreeze { .. } | Error::FreezeExpired(_) => {
            Error::NotLive { why, error: Box::new(error) }
        }
        error => error,
    })
}

fn copy_in_one_pass(
    members: &[Member<'_>],
    copy_id: &VolumeId,
    progress: &Progress,
    is_wanted: &dyn Fn() -> bool,
) -> Result<u64, Error> {
    let lifted = lift_limits(members);
    let attempt = prepare_to_freeze(members, copy_id, !lifted.is_empty())?;
    while_frozen(members, attempt.as_ref(), is_wanted, &|unfrozen, may_continue| {
        copy_all(members, unfrozen, progress, may_continue)
    })
}

/// A low limit would slow the trial copy, and a freeze would last until the throttled writes were out.
fn lift_limits(members: &[Member<'_>]) -> Vec<limits::Lifted> {
    members.iter().filter_map(|it| limits::lift(it.staged.as_ref())).collect()
}

/// `None` if nothing is mounted.
fn prepare_to_freeze(
    members: &[Member<'_>],
    copy_id: &VolumeId,
    has_limits: bool,
) -> Result<Option<CopyAttempt>, Error> {
    if members.iter().all(|it| it.mount.is_none()) {
        return Ok(None);
    }
    let freezer = &members[0].request.volume.shared.freezer;
    let check = || freezer.check_copy_can_succeed(copy_id, members, false);
    // A copy that is refused at every retry must not flush past the limits each time.
    let checked = has_limits.then(check).transpose()?;
    members.iter().try_for_each(Member::sync)?;
    checked.map_or_else(check, Ok)
}

/// What is not frozen must not be written to. One source may be, if its copy is one atomic step,
/// since that step is then the instant for all.
fn copy_all(
    members: &[Member<'_>],
    unfrozen: &[&Member<'_>],
    progress: &Progress,
    may_continue: &dyn Fn() -> bool,
) -> Result<u64, Error> {
    let time = unix_seconds();
    let flush = || unfrozen.iter().try_for_each(|it| it.flush_device());
    flush()?;
    let counts = Vec::from_iter(unfrozen.iter().map(|it| (it, it.write_count())));
    // One device's cache may hold a write while a later one to another has reached its storage.
    let flush_again = || if unfrozen.len() > 1 { flush() } else { Ok(()) };
    flush_again()?;
    let is_consistent = || {
        let written =
            counts.iter().filter(|(it, count)| count.is_none() || it.write_count() != *count);
        match written.map(|(member, _)| member).collect::<Vec<_>>()[..] {
            [] => true,
            [only] => only.device.is_some() && only.request.draft.shares_blocks(),
            _ => false,
        }
    };
    let copied = members.iter().try_for_each(|member| {
        let CopyRequest { source, draft, .. } = member.request;
        draft.copy_from(source, progress, &|| may_continue() && is_consistent())
    });
    match copied.and_then(|()| Ok(flush_again()?)) {
        Ok(()) if is_consistent() => Ok(time),
        Ok(()) => Err(Error::Torn),
        Err(backing::Error::CopyStopped) if may_continue() => Err(Error::Torn),
        Err(error) => Err(error.into()),
    }
}
