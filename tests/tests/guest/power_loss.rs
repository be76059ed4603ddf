//! What was acknowledged before a power cut is whole after it, and what was not can be retried.
//!
//! `BLOCKAGENT_POWER_CUTS` repeats the cuts, which land at other moments each time.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;
use std::{env, thread};

use blockagent_tests::csi::node_client::NodeClient;
use blockagent_tests::guest::{self, Guest, PciDisk};
use blockagent_tests::{
    Access, Csi, KIB, MIB, Source, Status, Volume, cases, data, retry, wait_until,
};

const POOL: &str = "/var/lib/blockagent/pool";
const SIZE: u64 = 8 * MIB;

#[derive(Clone, Copy, Debug)]
enum Work {
    Create,
    Snapshot,
    Restore,
    Format,
}

const ALL_WORK: [Work; 4] = [Work::Create, Work::Snapshot, Work::Restore, Work::Format];

/// A pool with a volume of noise and a snapshot of it.
struct Fixture<'a> {
    guest: &'a Guest,
    csi: Csi,
    origin: Volume,
    snapshot: String,
}

impl<'a> Fixture<'a> {
    fn new(guest: &'a Guest) -> Self {
        let origin = guest.create(Source::Empty, "origin", SIZE, Access::Block).unwrap();
        origin.bring_up();
        let target = origin.target.display();
        guest.run(format!(
            "head -c {SIZE} /dev/urandom >/root/noise; sync; cat /root/noise >{target}"
        ));
        origin.tear_down();
        let snapshot = origin.snapshot("origin").unwrap().snapshot_id;
        Self { guest, csi: guest.csi("local"), origin: (*origin).clone(), snapshot }
    }

    /// Does the `number`th piece of a kind of work, and returns the id of what it made.
    fn perform(&self, work: Work, number: u32) -> Result<String, Status> {
        let name = format!("{work:?}-{number}");
        let create = |source| Ok(self.csi.create_from(source, &name, SIZE, Access::Block)?.id);
        match work {
            Work::Create => create(Source::Empty),
            Work::Snapshot => Ok(self.origin.snapshot(&name)?.snapshot_id),
            Work::Restore => create(Source::Snapshot(&self.snapshot)),
            Work::Format => {
                let volume = self.csi.create(&name, 32 * MIB, Access::EXT4)?;
                stage(&volume).map(|()| volume.id)
            }
        }
    }

    /// Only looks, since repeating a call would make again what had been lost.
    fn assert_whole(&self, work: Work, ids: &[String]) {
        let check = match work {
            Work::Create => format!("[ $(stat -c %s $image) = {SIZE} ]"),
            Work::Snapshot | Work::Restore => "cmp $image /root/noise".into(),
            Work::Format => "e2fsck -fn $image".into(),
        };
        let each = ids.join(" ");
        self.guest.run(format!("for id in {each}; do image={POOL}/$id/image; {check}; done"));
        let known = self.ids();
        assert!(ids.iter().all(|id| known.contains(id)), "{work:?}: {ids:?} against {known:?}");
    }

    fn ids(&self) -> Vec<String> {
        let volumes = self.csi.volumes().unwrap().into_iter().map(|it| it.volume_id);
        volumes.chain(self.csi.snapshots().unwrap().into_iter().map(|it| it.snapshot_id)).collect()
    }

    fn power_on(&self) {
        self.guest.power_on();
        self.guest.csi("local");
    }

    /// Deletes all that the agent lists, and checks that nothing else was there.
    fn clear(self) {
        for id in self.ids() {
            if id.starts_with("snap-") {
                self.csi.delete_snapshot(&id).unwrap();
            } else {
                self.csi.volume(&id, Access::Block).delete().unwrap();
            }
        }
        assert_eq!(self.guest.run(format!("find {POOL} -mindepth 1 -type d")), "");
    }
}

/// Uses a path that needs no script to prepare it, since a cut would make the script panic.
fn with_staging_path(volume: &Volume) -> Volume {
    let staging = volume.csi.kubelet_dir.join("plugins/kubernetes.io/csi").join(&volume.id);
    Volume { staging, ..volume.clone() }
}

fn stage(volume: &Volume) -> Result<(), Status> {
    volume
        .csi
        .socket
        .node(with_staging_path(volume).stage_request(), NodeClient::node_stage_volume)
        .map(drop)
}

cases!(a_cut_amid_creates_snapshots_restores_and_formats_loses_nothing:
    ext4 = Access::EXT4, xfs = Access::XFS);
fn a_cut_amid_creates_snapshots_restores_and_formats_loses_nothing(access: Access) {
    let guest = guest::shared();
    for _ in 0..env::var("BLOCKAGENT_POWER_CUTS").map_or(1, |cuts| cuts.parse().unwrap()) {
        let shop = Fixture::new(&guest);
        let disk = guest.nvme(access.small_size());
        let on_disk = guest.volume("disk", &disk.id, access);
        guest.plug(&disk);
        let acknowledged = work_until_a_cut(&shop, &disk, &on_disk);

        shop.power_on();
        for (work, ids) in ALL_WORK.into_iter().zip(acknowledged) {
            shop.assert_whole(work, &ids);
            let retried = shop.perform(work, ids.len() as u32).unwrap();
            retry(|| with_staging_path(&shop.csi.volume(&retried, Access::EXT4)).unstage())
                .unwrap();
            shop.assert_whole(work, &[retried]);
        }
        shop.clear();

        guest.plug(&disk);
        guest.csi("disk");
        on_disk.stage().unwrap();
        on_disk.unstage().unwrap();
        let check = if access == Access::XFS { "xfs_repair -n" } else { "e2fsck -fn" };
        guest.run(format!("{check} {}", guest.device(&disk)));
        guest.unplug(&disk);
    }
}

/// Keeps a call of each kind going, and cuts the power as the first of mkfs's writes reach `disk`.
/// Returns the ids that were acknowledged.
fn work_until_a_cut(shop: &Fixture, disk: &PciDisk, on_disk: &Volume) -> [Vec<String>; 4] {
    let warmed_up = &AtomicU32::new(0);
    thread::scope(|scope| {
        let workers = ALL_WORK.map(|work| {
            scope.spawn(move || {
                let done = (0..).map_while(|number| {
                    let id = shop.perform(work, number).ok()?;
                    warmed_up.fetch_add((number == 0).into(), SeqCst);
                    Some(id)
                });
                done.collect()
            })
        });
        wait_until("one of each kind", || warmed_up.load(SeqCst) == 4);
        let format = scope.spawn(|| stage(on_disk));
        // The format's marker takes less than this.
        while data::allocated(&disk.file) < 16 * KIB && !format.is_finished() {
            thread::sleep(Duration::from_micros(200));
        }
        let busy = workers.iter().all(|worker| !worker.is_finished());
        shop.guest.cut_power();
        assert!(busy, "a call failed before the cut");
        assert!(format.join().unwrap().is_err(), "the cut came after the format");
        workers.map(|worker| worker.join().unwrap())
    })
}

// With nothing else at work, no other call's sync can make up for a missing one.
cases!(a_cut_right_after_an_answer_loses_nothing: restore = Work::Restore, format = Work::Format);
fn a_cut_right_after_an_answer_loses_nothing(work: Work) {
    let guest = guest::shared();
    let shop = Fixture::new(&guest);
    let id = shop.perform(work, 0).unwrap();
    guest.cut_power();
    shop.power_on();
    shop.assert_whole(work, &[id]);
    shop.clear();
}
