//! Resolves the name or id that the user typed to a volume or a snapshot.

use blockagent_proto::v1::{self, VolumeKind, source};

use crate::agent::Agent;
use crate::error::{Error, Result};
use crate::output::{names, quote};

/// An id wins over a name, and a name over a claim, so that nothing can hide another's volume.
pub fn find_volume<'a>(volumes: &'a [v1::Volume], text: &str) -> Result<Option<&'a v1::Volume>> {
    let named = || volumes.iter().find(|it| it.name == text && !text.is_empty());
    // Without its pool the agent knows a mounted volume only by its id, which follows from the name.
    let id = blockagent_proto::id::for_pool_volume(text);
    let with_id = |id: &str| volumes.iter().find(|it| it.id == id);
    if let Some(found) = with_id(text).or_else(named).or_else(|| with_id(&id)) {
        return Ok(Some(found));
    }
    let claimed: Vec<_> =
        volumes.iter().filter(|it| !text.is_empty() && names::claim(it) == text).collect();
    if let [one, other, ..] = claimed[..] {
        // A retained volume keeps the name of a claim that has been deleted and made anew.
        return Err(Error::Refused(format!(
            "several volumes were made for the claim {}; use an id, such as {} or {}",
            quote::always(text),
            one.id,
            other.id
        )));
    }
    Ok(claimed.first().copied())
}

fn find_snapshot<'a>(snapshots: &'a [v1::Snapshot], text: &str) -> Option<&'a v1::Snapshot> {
    let named = || snapshots.iter().find(|it| it.name == text && !text.is_empty());
    snapshots.iter().find(|it| it.id == text).or_else(named)
}

/// Resolves to a pool volume, a staged disk, or a disk that is only attached.
pub async fn volume(agent: &Agent, text: &str) -> Result<v1::Volume> {
    let quoted = quote::always(text);
    match pick_volume(&agent.volumes().await?, &agent.devices().await?, text) {
        // If a pool is unavailable, the volume may exist after all, so report that instead.
        Err(Error::Refused(unknown)) => Err(Error::Refused(match agent.check_pools().await {
            Ok(()) => unknown,
            Err(reason) => format!("{quoted} is no disk or mounted volume, and {reason}"),
        })),
        picked => picked,
    }
}

fn pick_volume(volumes: &[v1::Volume], devices: &[v1::Device], text: &str) -> Result<v1::Volume> {
    let mut identified = devices.iter().filter(|device| !device.id.is_empty());
    let disk = identified.clone().find(|device| device.id == text);
    let quoted = quote::always(text);
    match (find_volume(volumes, text)?, disk) {
        (Some(volume), disk) if volume.id == text || disk.is_none() => Ok(volume.clone()),
        (_, Some(disk)) => Ok(v1::Volume { size_bytes: disk.size_bytes, ..absent_disk(text) }),
        _ => Err(Error::Refused(match identified.find(|device| device.path == text) {
            Some(disk) => format!(
                "device names can change, so name {text} by its id: {}",
                quote::word(&disk.id)
            ),
            None => {
                format!("no volume or disk is called {quoted}; see blockctl volumes and devices")
            }
        })),
    }
}

/// For verbs that also make sense for a disk that has gone.
pub async fn volume_or_absent_disk(agent: &Agent, text: &str) -> Result<v1::Volume> {
    match volume(agent, text).await {
        Err(Error::Refused(_)) if !text.starts_with('/') => Ok(absent_disk(text)),
        found => found,
    }
}

fn absent_disk(id: &str) -> v1::Volume {
    v1::Volume { id: id.to_owned(), kind: VolumeKind::Disk.into(), ..Default::default() }
}

pub async fn pool_volume(agent: &Agent, text: &str) -> Result<v1::Volume> {
    let volume = volume(agent, text).await?;
    if volume.kind() != VolumeKind::Pool {
        let id = quote::word(text);
        return Err(Error::Refused(format!("{id} is a disk; only pool volumes can be copied")));
    }
    Ok(volume)
}

pub async fn snapshot(agent: &Agent, text: &str) -> Result<v1::Snapshot> {
    if let Some(snapshot) = find_snapshot(&agent.snapshots().await?, text) {
        return Ok(snapshot.clone());
    }
    agent.check_pools().await?;
    Err(Error::Refused(format!(
        "no snapshot is called {}; see blockctl snapshots",
        quote::always(text)
    )))
}

/// Resolves to a pool volume or a snapshot. Also returns the name of its pool.
pub async fn in_pool(agent: &Agent, text: &str) -> Result<(source::From, String)> {
    let (mut volumes, snapshots) = (agent.volumes().await?, agent.snapshots().await?);
    volumes.retain(|volume| volume.kind() == VolumeKind::Pool);
    let picked = match pick_in_pool(&volumes, &snapshots, text) {
        Err(unknown) => return agent.check_pools().await.and(Err(unknown)),
        Ok(picked) => picked,
    };
    let pool = match &picked {
        source::From::VolumeId(id) => volumes.iter().find(|it| it.id == *id).map(names::pool),
        source::From::SnapshotId(id) => {
            snapshots.iter().find(|it| it.id == *id).map(|it| &*it.pool_name)
        }
    };
    Ok((picked, pool.unwrap_or_default().into()))
}

fn pick_in_pool(
    volumes: &[v1::Volume],
    snapshots: &[v1::Snapshot],
    text: &str,
) -> Result<source::From> {
    let volume = find_volume(volumes, text)?.map(|it| it.id.clone());
    let snapshot = find_snapshot(snapshots, text).map(|it| it.id.clone());
    let quoted = quote::always(text);
    match (volume, snapshot) {
        (Some(id), other) if id == text || other.is_none() => Ok(source::From::VolumeId(id)),
        (other, Some(id)) if id == text || other.is_none() => Ok(source::From::SnapshotId(id)),
        (Some(volume), Some(snapshot)) => Err(Error::Refused(format!(
            "both a volume and a snapshot are called {quoted}; use an id: {volume} or {snapshot}"
        ))),
        _ => Err(Error::Refused(format!(
            "no pool volume or snapshot is called {quoted}; see blockctl volumes and snapshots"
        ))),
    }
}

pub fn volume_ref(volume: &v1::Volume) -> Option<v1::VolumeRef> {
    Some(v1::VolumeRef { id: volume.id.clone(), kind: volume.kind })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn volumes() -> Vec<v1::Volume> {
        [("pool-1", "pool-2"), ("pool-2", "both"), ("pool-3", "vol-1"), ("pool-4", "")]
            .map(|(id, name)| v1::Volume { id: id.into(), name: name.into(), ..Default::default() })
            .into()
    }

    #[test]
    fn an_id_wins_over_a_name() {
        let disk = v1::Device { id: "vol-1".into(), path: "/dev/x".into(), ..Default::default() };
        let devices = [disk, v1::Device::default()];
        let pick = |text| pick_volume(&volumes(), &devices, text).map(|volume| volume.id);
        for (text, id) in [("pool-2", "pool-2"), ("both", "pool-2"), ("vol-1", "vol-1")] {
            assert_eq!(pick(text).unwrap(), id);
        }
        assert!(pick("").is_err());
        assert!(pick("/dev/x").unwrap_err().to_string().ends_with("vol-1"));
    }

    #[test]
    fn a_claim_names_its_volume_unless_two_were_made_for_it() {
        let made_for = |id: &str, name: &str, claim: &str| {
            let claim = Some(v1::ObjectName { namespace: "shop".into(), name: claim.into() });
            let pool = Some(v1::PoolVolume { claim, ..Default::default() });
            v1::Volume { id: id.into(), name: name.into(), pool, ..Default::default() }
        };
        let volumes =
            [("1", "a", "db"), ("2", "b", "wal"), ("3", "shop/wal", "old"), ("4", "d", "old")]
                .map(|(id, name, claim)| made_for(id, name, claim));
        let find = |text| find_volume(&volumes, text).map(|found| found.map(|it| it.id.as_str()));
        assert_eq!([find("shop/db").unwrap(), find("shop/wal").unwrap()], [Some("1"), Some("3")]);
        assert_eq!(find("db").unwrap(), None);
        assert!(find("shop/old").unwrap_err().to_string().ends_with("3 or 4"));
    }

    #[test]
    fn a_name_that_a_volume_and_a_snapshot_share_is_refused() {
        let both =
            [v1::Snapshot { id: "snap-1".into(), name: "both".into(), ..Default::default() }];
        let pick = |text| pick_in_pool(&volumes(), &both, text);
        assert!(pick("both").unwrap_err().to_string().ends_with("pool-2 or snap-1"));
        assert_eq!(pick("snap-1").unwrap(), source::From::SnapshotId("snap-1".into()));
        assert_eq!(pick("pool-2").unwrap(), source::From::VolumeId("pool-2".into()));
    }
}
