//! The LVM volume group beneath a pool: finding it, making it from empty disks, and changing it.
//!
//! ```text
//!            a disk is proven empty             a disk goes
//! no disks ─────────────────────────▶ whole ◀───────────────▶ some disks lost
//!     ▲                                 ▲        it returns          │ the rest go
//!     │   accept-pool, or on_loss       └────── they return ───┐     ▼
//!     └─────────────────────────────────────────────────────── all disks lost
//! ```
//!
//! A thread of its own keeps a [`View`] of the group in memory, so reading the pool starts no
//! program and waits for no disk. Only a [`Change`] runs `lvm`, and there is one at a time.

mod cause;
mod change;
mod command;
mod extents;
mod intake;
mod label;
mod loss;
mod patterns;
mod record;
mod report;
mod search;
mod status;
mod view;

use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

pub use self::cause::Cause;
pub use self::change::Change;
pub use self::extents::{Allocation, Extents};
pub use self::patterns::DiskPatterns;
pub use self::report::{LogicalVolume, Report};
pub use self::status::preview;
pub use self::view::View;

use self::command::Lvm;
use self::intake::Intake;
use self::record::GroupRecord;
use super::disk::Disks;
use super::{Error, PoolType};
use crate::device::{DeviceNode, Disk};
use crate::store::{self, Durability};
use crate::sys::{Failure, IoContext};
use crate::tool::Tools;
use crate::{crash, lock};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(2);
/// Calls that come just after the agent has started wait this long for the group to be found.
const START_TIMEOUT: Duration = Duration::from_secs(8);
/// While a change has taken longer than this, calls fail rather than wait for it.
const HUNG_AFTER: Duration = Duration::from_secs(30);

/// Where a pool's volume group comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// The agent makes it.
    Disks { patterns: DiskPatterns, on_loss: OnLoss },
    /// The operator has made it, and may have volumes of their own in it.
    VolumeGroup(String),
}

/// What to do when every disk has come back blank.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum OnLoss {
    #[default]
    Refuse,
    Recreate,
}

pub struct Settings {
    pub pool: String,
    pub pool_type: PoolType,
    pub origin: Origin,
    /// The disks that the node's other pools ask for, by pool.
    pub other_pools: Vec<(String, DiskPatterns)>,
    pub state_dir: PathBuf,
}

/// Runs some work while no volume is staged on the disk, or fails if one is.
pub type WithDiskLocked = dyn Fn(&DeviceNode, &mut dyn FnMut()) -> Result<(), Error> + Send + Sync;

/// The parts of the agent that every group uses.
#[derive(Clone)]
pub struct Services {
    pub disks: Arc<Disks>,
    pub tools: Arc<Tools>,
    pub with_disk_locked: Arc<WithDiskLocked>,
}

pub struct Group {
    settings: Settings,
    pub services: Services,
    lvm: Lvm,
    started: Instant,
    /// Never held during I/O.
    state: Mutex<State>,
    state_changed: Condvar,
    /// Only the upkeep thread uses this.
    intake: Mutex<Intake>,
}

struct State {
    record: GroupRecord,
    view: Result<Arc<View>, Cause>,
    /// When the running [`Change`] began its present step.
    busy_since: Option<Instant>,
    has_started: bool,
    /// Some disk's label names a group of this pool.
    has_seen_labels: bool,
    search: search::History,
    /// The disks that match and were left alone, and why.
    not_taken: Vec<(Disk, String)>,
}

impl Group {
    /// Reads only `state_dir`. Nothing is looked for until [`Self::start_upkeep`].
    pub fn new(settings: Settings, services: Services) -> Arc<Self> {
        let (record, cause) = match read_record(&settings) {
            Ok(record) => (record, Cause::Starting),
            Err(error) => (empty_record(&settings), Cause::BadRecord(error.to_string())),
        };
        let state = State {
            record,
            view: Err(cause),
            busy_since: None,
            has_started: false,
            has_seen_labels: false,
            search: search::History::default(),
            not_taken: Vec::new(),
        };
        let group = Arc::new(Self {
            lvm: Lvm::new(Arc::clone(&services.tools), &settings.pool),
            settings,
            services,
            started: Instant::now(),
            state: Mutex::new(state),
            state_changed: Condvar::new(),
            intake: Mutex::default(),
        });
        group.reserve_disks(&lock(&group.state).record);
        group
    }

    /// Starts the thread that follows the disks. It calls `after_each_round` without a [`Change`].
    pub fn start_upkeep(
        self: &Arc<Self>,
        mut after_each_round: impl FnMut() + Send + 'static,
    ) -> Result<(), Failure> {
        let group = Arc::clone(self);
        let upkeep = move || {
            loop {
                // This keeps the doctor's check of it current.
                drop(group.lvm.program());
                // Beginning a change brings the view up to date.
                drop(group.begin_change());
                group.follow_disks();
                after_each_round();
                if !mem::replace(&mut lock(&group.state).has_started, true) {
                    group.state_changed.notify_all();
                }
                thread::sleep(UPKEEP_INTERVAL);
            }
        };
        thread::Builder::new().name("pool".into()).spawn(upkeep).map(drop).doing("start a thread")
    }

    pub fn pool_name(&self) -> &str {
        &self.settings.pool
    }

    /// The group's name, even while it is unavailable.
    pub fn name(&self) -> Option<String> {
        lock(&self.state).record.group.as_ref().map(|it| it.name.clone())
    }

    /// False for a pool that has never had a group on this node, and so has handed out nothing.
    pub fn may_have_volumes(&self) -> bool {
        let state = self.state_after_start();
        let found_nothing =
            matches!(state.view, Err(Cause::NoTool(_) | Cause::NoDisks | Cause::NoSuchGroup(_)));
        state.record.group.is_some() || state.has_seen_labels || !found_nothing
    }

    /// Whether the loss of all its disks has been accepted, and it has no new ones yet.
    pub fn has_lost_everything(&self) -> bool {
        let state = lock(&self.state);
        state.record.has_given_up_a_group && matches!(state.view, Err(Cause::NoDisks))
    }

    /// The group as last seen. Never waits.
    pub fn last_view(&self) -> Option<Arc<View>> {
        lock(&self.state).view.clone().ok()
    }

    /// The group, which may lack some of its disks.
    pub fn view(&self) -> Result<Arc<View>, Error> {
        self.state_after_start().view.clone().map_err(|cause| self.unavailable(&cause))
    }

    /// The group, if it has all its disks and can be changed.
    pub fn whole_view(&self) -> Result<Arc<View>, Error> {
        let view = self.view()?;
        self.check_whole(&view)?;
        match lock(&self.state).is_hung() {
            true => Err(self.unavailable(&Cause::Hung)),
            false => Ok(view),
        }
    }

    /// Waits until the group is no longer as `seen`, for up to `timeout`.
    pub fn wait_for_change(&self, seen: Option<&Arc<View>>, timeout: Duration) {
        let is_same =
            |state: &mut State| state.view.as_ref().ok().map(Arc::as_ptr) == seen.map(Arc::as_ptr);
        drop(self.state_changed.wait_timeout_while(lock(&self.state), timeout, is_same));
    }

    pub fn unavailable(&self, cause: &Cause) -> Error {
        cause.explain(&self.settings.pool).into()
    }

    fn check_whole(&self, view: &View) -> Result<(), Error> {
        match view.missing_disks().as_slice() {
            [] => Ok(()),
            missing => Err(self.unavailable(&Cause::SomeDisksLost(self.name_disks(missing)))),
        }
    }

    fn state_after_start(&self) -> MutexGuard<'_, State> {
        let left = START_TIMEOUT.saturating_sub(self.started.elapsed());
        let waited =
            self.state_changed.wait_timeout_while(lock(&self.state), left, |it| !it.has_started);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Logs it if the pool goes or returns.
    fn set_view(&self, view: Result<Arc<View>, Cause>) {
        let problem = |view: &Result<Arc<View>, Cause>| match view {
            Ok(view) => self.check_whole(view).err().map(|it| it.to_string()),
            Err(cause) => Some(self.unavailable(cause).to_string()),
        };
        let now = problem(&view);
        let before = mem::replace(&mut lock(&self.state).view, view);
        self.state_changed.notify_all();
        let was_whole = before.as_ref().is_ok_and(|it| it.was_whole());
        match now {
            None if !was_whole => tracing::info!("the pool {} has its disks", self.settings.pool),
            Some(now) if was_whole || problem(&before).as_ref() != Some(&now) => {
                tracing::error!("{now}");
            }
            _ => {}
        }
    }

    fn record(&self) -> GroupRecord {
        lock(&self.state).record.clone()
    }

    /// The caller must be in a [`Change`]. The record changes in memory even if it cannot be written.
    fn update_record(&self, change: impl FnOnce(&mut GroupRecord)) -> Result<(), Failure> {
        let mut record = self.record();
        change(&mut record);
        if mem::replace(&mut lock(&self.state).record, record.clone()) == record {
            return Ok(());
        }
        self.reserve_disks(&record);
        self.write_record(&record)
    }

    fn write_record(&self, record: &GroupRecord) -> Result<(), Failure> {
        let path = record_path(&self.settings);
        path.parent().map_or(Ok(()), |dir| store::make_folder(dir, 0o700))?;
        store::write(&path, record, Durability::Durable)?;
        crash::point("lvm.group_recorded");
        Ok(())
    }

    /// Nothing holds a disk on which no volume is active, so it could be staged as raw block.
    fn reserve_disks(&self, record: &GroupRecord) {
        let ids = record.members_and_joining().filter_map(|disk| disk.id.clone());
        self.services.disks.inventory.set_disks_of_pool(&self.settings.pool, ids);
    }
}

impl State {
    fn is_hung(&self) -> bool {
        self.busy_since.is_some_and(|since| since.elapsed() > crash::shortened(HUNG_AFTER))
    }
}

impl Settings {
    /// `None` if the operator has made the group.
    fn patterns(&self) -> Option<&DiskPatterns> {
        match &self.origin {
            Origin::Disks { patterns, .. } => Some(patterns),
            Origin::VolumeGroup(_) => None,
        }
    }

    /// The tag of a group that the agent has made.
    fn type_tag(&self) -> String {
        format!("blockagent.type={}", self.pool_type.name())
    }
}

fn record_path(settings: &Settings) -> PathBuf {
    settings.state_dir.join(format!("pools/{}.group.json", settings.pool))
}

fn empty_record(settings: &Settings) -> GroupRecord {
    let volume_group = match &settings.origin {
        Origin::VolumeGroup(name) => Some(name.clone()),
        Origin::Disks { .. } => None,
    };
    GroupRecord { volume_group, ..GroupRecord::default() }
}

fn read_record(settings: &Settings) -> Result<GroupRecord, store::Error> {
    let (empty, read) =
        (empty_record(settings), store::read::<GroupRecord>(&record_path(settings))?);
    Ok(read.filter(|it| it.volume_group == empty.volume_group).unwrap_or(empty))
}
