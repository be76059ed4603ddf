//! Keeps a map of what is written to a device, from the reports of `writes.bpf.c`.
//!
//! A write is reported before it begins, and a report can be lost. So the map is handed out only
//! at a moment when the reported sectors add up to the device's own count of them, and no write is
//! under way. That proves that the map has every write, and that each can be read back.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use aya::maps::{self, Map, MapData, RingBuf};

use super::dirty_map::DirtyMap;
use super::kernel_types::KernelTypes;
use super::object::LinkedObject;
use super::queues::has_request_queue;
use crate::device::DeviceNode;
use crate::lock;
use crate::sys::bpf;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/writes.bpf.o"));

const SECTOR_BYTES: u64 = 512;
/// The ring buffer holds 43,000 reports.
const READ_INTERVAL: Duration = Duration::from_millis(10);

pub struct WriteTracer {
    programs: [OwnedFd; 2],
    ring: MapData,
    watched: Mutex<maps::HashMap<MapData, u32, u32>>,
    reader: Mutex<Weak<Mutex<Reader>>>,
}

/// It exists only while a device is watched, so that the programs cost nothing at other times.
struct Reader {
    ring: RingBuf<MapData>,
    /// By device number.
    reported: HashMap<u32, Reported>,
    _attached: Vec<OwnedFd>,
}

struct Reported {
    sectors: u64,
    dirty: DirtyMap,
}

pub struct WriteWatch {
    tracer: Arc<WriteTracer>,
    reader: Arc<Mutex<Reader>>,
    device: DeviceNode,
    /// The sectors that the device had counted before the reports began.
    head_start: Cell<Option<i64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Unsettled {
    #[error("its writes never paused")]
    Busy,
    #[error("the trace lacks writes that the device has counted")]
    Incomplete,
}

impl WriteTracer {
    pub(super) fn load(kernel: &KernelTypes) -> anyhow::Result<Self> {
        let mut object = LinkedObject::new(OBJECT, kernel)?;
        let requests = object.load(("report_request", "block_rq_issue"))?;
        let bios = object.load(("report_bio", "block_bio_queue"))?;
        Ok(Self {
            programs: [requests, bios],
            ring: object.take_map("writes")?,
            watched: Mutex::new(Map::HashMap(object.take_map("watched")?).try_into()?),
            reader: Mutex::default(),
        })
    }

    fn share_reader(&self) -> anyhow::Result<Arc<Mutex<Reader>>> {
        let mut shared = lock(&self.reader);
        if let Some(reader) = shared.upgrade() {
            return Ok(reader);
        }
        let ring = MapData::from_fd(self.ring.fd().as_fd().try_clone_to_owned()?)?;
        let reader = Arc::new(Mutex::new(Reader {
            ring: Map::RingBuf(ring).try_into()?,
            reported: HashMap::new(),
            _attached: self.programs.iter().map(bpf::attach).collect::<Result<_, _>>()?,
        }));
        let weak = Arc::downgrade(&reader);
        thread::Builder::new().name("writes".into()).spawn(move || {
            while weak.upgrade().map(|reader| lock(&reader).read()).is_some() {
                thread::sleep(READ_INTERVAL);
            }
        })?;
        *shared = Arc::downgrade(&reader);
        Ok(reader)
    }
}

impl Reader {
    fn read(&mut self) {
        while let Some(report) = self.ring.next() {
            if let Some((first_sector, sectors, device)) = parse(&report)
                && let Some(reported) = self.reported.get_mut(&device)
            {
                reported.sectors += sectors;
                reported
                    .dirty
                    .mark(first_sector * SECTOR_BYTES..(first_sector + sectors) * SECTOR_BYTES);
            }
        }
    }
}

/// `struct write`.
fn parse(report: &[u8]) -> Option<(u64, u64, u32)> {
    let (first_sector, rest) = report.split_first_chunk()?;
    let &[sectors, device] = rest.as_chunks().0 else { return None };
    let sectors = u32::from_ne_bytes(sectors).into();
    Some((u64::from_ne_bytes(*first_sector), sectors, u32::from_ne_bytes(device)))
}

impl WriteWatch {
    pub(super) fn start(tracer: Arc<WriteTracer>, device: &DeviceNode) -> anyhow::Result<Self> {
        let reader = tracer.share_reader()?;
        let watch = Self { tracer, reader, device: device.clone(), head_start: Default::default() };
        let reported = Reported { sectors: 0, dirty: DirtyMap::new(device.size()) };
        lock(&watch.reader).reported.insert(watch.key(), reported);
        lock(&watch.tracer.watched).insert(
            watch.key(),
            u32::from(!has_request_queue(device)),
            0,
        )?;
        Ok(watch)
    }

    /// Learns where the device's count stands, and forgets what has been written so far.
    ///
    /// A request that has ended is for a moment neither under way nor counted, which would later
    /// look like a lost report. So call this while nothing is written, or several times.
    pub fn calibrate(&self) -> Result<(), Unsettled> {
        self.when_quiet(|ahead, dirty| {
            self.head_start.set(self.head_start.get().max(Some(ahead)));
            dirty.take();
            Ok(())
        })
    }

    /// What has been written since this last succeeded. It does not wait, and a failure may pass.
    pub fn take_dirty(&self) -> Result<DirtyMap, Unsettled> {
        self.when_quiet(|ahead, dirty| match Some(ahead).cmp(&self.head_start.get()) {
            Ordering::Equal => Ok(dirty.take()),
            Ordering::Less => Err(Unsettled::Busy),
            Ordering::Greater => Err(Unsettled::Incomplete),
        })
    }

    /// Unless a write is under way, tells `look` how far the device's count is ahead of the reports.
    fn when_quiet<T>(
        &self,
        look: impl FnOnce(i64, &mut DirtyMap) -> Result<T, Unsettled>,
    ) -> Result<T, Unsettled> {
        let before = self.with_reported(|it| it.sectors);
        // Some kernels count a write to a logical volume when it begins, so once would not show that
        // all the counted ones have ended.
        let [counted, again] = [(); 2].map(|()| self.device.sectors_written_if_idle());
        self.with_reported(|reported| {
            let counted = counted.filter(|_| counted == again && reported.sectors == before);
            look(
                counted.ok_or(Unsettled::Busy)?.wrapping_sub(before).cast_signed(),
                &mut reported.dirty,
            )
        })
    }

    fn with_reported<T>(&self, look: impl FnOnce(&mut Reported) -> T) -> T {
        let mut reader = lock(&self.reader);
        reader.read();
        look(reader.reported.get_mut(&self.key()).expect("a device has only one watch"))
    }

    /// The device number, as the kernel writes it for itself.
    fn key(&self) -> u32 {
        self.device.number.major << 20 | self.device.number.minor
    }
}

impl Drop for WriteWatch {
    fn drop(&mut self) {
        drop(lock(&self.tracer.watched).remove(&self.key()));
        lock(&self.reader).reported.remove(&self.key());
    }
}
