//! Pools and their disks as lines for people.

use blockagent_proto::v1::{GetPoolStatusResponse as Pool, PoolDiskState, PoolType};

use super::text::size;
use super::{names, quote, table};

/// A table of the pools, one of their disks, and why each pool that is unavailable is.
pub fn all(pools: &[Pool]) -> Vec<String> {
    let row = |pool: &Pool| {
        let figure = |text: String| if pool.unavailable.is_empty() { text } else { String::new() };
        let state = match (pool.unavailable.is_empty(), pool.zeroing_bytes) {
            (false, _) => "unavailable",
            (true, 0) => "ok",
            (true, _) => "zeroing",
        };
        let storage = if pool.disks.is_empty() { &pool.dir } else { &pool.volume_group };
        [
            pool.name.clone(),
            names::pool_type(pool.r#type()).to_owned(),
            figure(size(pool.total_bytes)),
            figure(size(pool.free_bytes)),
            figure(size(pool.available_bytes)),
            figure(pool.volume_count.to_string()),
            figure(pool.snapshot_count.to_string()),
            state.to_owned(),
            quote::word(storage),
        ]
    };
    let heading =
        ["NAME", "TYPE", "SIZE", "FREE", "ROOM", "VOLUMES", "SNAPSHOTS", "STATE", "STORAGE"];
    let unavailable = pools.iter().filter(|pool| !pool.unavailable.is_empty());
    let errors = unavailable.map(|pool| format!("error: {}", pool.unavailable)).collect();
    paragraphs([table::with_heading(heading, pools.iter().map(row)), disks(pools), errors])
}

pub fn one(pool: &Pool) -> Vec<String> {
    let is_images = pool.r#type() != PoolType::Lvm;
    let if_images = |text: String| if is_images { text } else { String::new() };
    let tried = |answer| match pool.trial_error.as_str() {
        "" => if answer { "yes" } else { "no" }.to_owned(),
        error => format!("unknown, as {error}"),
    };
    let sector_sizes: Vec<_> = pool.sector_sizes.iter().map(u32::to_string).collect();
    let figures = table::key_values([
        ("Name", pool.name.clone()),
        ("Type", names::pool_type(pool.r#type()).to_owned()),
        ("Folder", quote::word(&pool.dir)),
        ("Volume group", pool.volume_group.clone()),
        ("Free", format!("{} of {}", size(pool.free_bytes), size(pool.total_bytes))),
        (
            "Being zeroed",
            if pool.zeroing_bytes > 0 { size(pool.zeroing_bytes) } else { String::new() },
        ),
        ("Reserve", size(pool.reserve_bytes)),
        ("Overcommit", if_images(format!("{} times", pool.overcommit))),
        ("Provisioned", size(pool.provisioned_bytes)),
        (if is_images { "Room, sparse" } else { "Room" }, size(pool.available_bytes)),
        ("Room, preallocated", if_images(size(pool.available_preallocated_bytes))),
        ("Volumes", pool.volume_count.to_string()),
        ("Snapshots", pool.snapshot_count.to_string()),
        ("Sector sizes", sector_sizes.join(", ")),
        ("Reflink", if_images(tried(pool.reflink))),
        ("Direct I/O", if_images(tried(pool.direct_io))),
    ]);
    paragraphs([figures, disks(std::slice::from_ref(pool))])
}

/// Empty if the pools have none.
fn disks(pools: &[Pool]) -> Vec<String> {
    let mut rows = Vec::new();
    for pool in pools {
        rows.extend(pool.disks.iter().map(|disk| {
            let state = match disk.state() {
                PoolDiskState::NotTaken => format!("not taken: {}", disk.reason),
                state => names::pool_disk_state(state).replace('_', " "),
            };
            let bytes = if disk.path.is_empty() { String::new() } else { size(disk.size_bytes) };
            [pool.name.clone(), quote::word(&disk.id), disk.path.clone(), bytes, state]
        }));
    }
    if rows.is_empty() {
        return Vec::new();
    }
    table::with_heading(["POOL", "DISK", "DEVICE", "SIZE", "STATE"], rows)
}

/// Puts an empty line between those that have any lines.
pub fn paragraphs<const N: usize>(parts: [Vec<String>; N]) -> Vec<String> {
    let parts: Vec<_> = parts.into_iter().filter(|lines| !lines.is_empty()).collect();
    parts.join(&String::new())
}
