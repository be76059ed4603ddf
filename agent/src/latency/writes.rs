//! Keeps a map of what is written to a device, from the reports of `writes.bpf.c`.
//!
//! A write is reported before it begins, and a report can be lost. So the map is handed out only
//! at a moment when the reported sectors add up to the device's own count of them, and no write is
//! under way. The map then has every write, and each can be read back.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use aya::maps::{self, Map, MapData, RingBuf};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::dirty_map::DirtyMap;
use super::kernel_types::KernelTypes;
use super::object::{Function, LinkedObject};
use super::queues::has_request_queue;
use super::reported::Reported;
use crate::device::DeviceNode;
use crate::lock;
use crate::sys::bpf;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/writes.bpf.o"));

/// They run in the order in which they are attached.
const FUNCTIONS: [Function; 4] = [
    ("report_request", "block_rq_issue"),
    ("report_skipped", "block_rq_issue"),
    ("report_bio", "block_bio_queue"),
    ("report_skipped_bio", "block_bio_queue"),
];
/// The ring buffer holds 43,000 reports.
const READ_INTERVAL: Duration = Duration::from_millis(10);

pub struct WriteTracer {
    programs: Vec<OwnedFd>,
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

pub struct WriteWatch {
    tracer: Arc<WriteTracer>,
    reader: Arc<Mutex<Reader>>,
    device: DeviceNode,
}

impl WriteTracer {
    pub(super) fn load(kernel: &KernelTypes) -> anyhow::Result<Self> {
        let mut object = LinkedObject::new(OBJECT, kernel)?;
        let programs = FUNCTIONS.into_iter().map(|it| object.load(it)).collect::<Result<_, _>>()?;
        Ok(Self {
            programs,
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
                reported.add(first_sector, sectors);
            }
        }
    }

    /// A report can wait behind one that another processor is still writing.
    fn has_unread_reports(&self) -> bool {
        let mut ring = [PollFd::new(&self.ring, PollFlags::IN)];
        poll(&mut ring, Some(&Timespec::default())) != Ok(0)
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
    pub(super) fn start(
        tracer: Arc<WriteTracer>,
        device: &DeviceNode,
        size: u64,
    ) -> anyhow::Result<Self> {
        ensure!(device.counts_io(), "{device} has queue/iostats off");
        let reader = tracer.share_reader()?;
        let watch = Self { tracer, reader, device: device.clone() };
        lock(&watch.reader).reported.insert(watch.key(), Reported::new(size));
        let wants_bios = u32::from(!has_request_queue(device));
        lock(&watch.tracer.watched).insert(watch.key(), wants_bios, 0)?;
        Ok(watch)
    }

    /// Learns where the device's count stands, and forgets what has been written so far. Returns
    /// false if a write is under way.
    ///
    /// A request that has ended is for a moment neither under way nor counted, which would later
    /// look like a lost report. So call this while nothing is written, or several times.
    pub fn calibrate(&self) -> bool {
        self.when_quiet(Reported::calibrate).is_some()
    }

    /// What has been written since the last map. `None` while a write is under way, and for good
    /// once [`Self::has_lost_writes`].
    pub fn take_dirty(&self) -> Option<DirtyMap> {
        self.when_quiet(Reported::take_dirty).flatten()
    }

    pub fn has_lost_writes(&self) -> bool {
        self.reported(&mut lock(&self.reader)).has_lost_writes
    }

    /// Unless a write is under way, gives `look` the reports and the device's count.
    fn when_quiet<T>(&self, look: impl FnOnce(&mut Reported, u64) -> T) -> Option<T> {
        let before = self.reported(&mut lock(&self.reader)).sectors;
        // Some kernels count a write to a logical volume when it begins, so once would not show that
        // all the counted ones have ended.
        let [counted, again] = [(); 2].map(|()| self.device.sectors_written_if_idle());
        let reader = &mut *lock(&self.reader);
        reader.read();
        let is_all_read = !reader.has_unread_reports();
        let reported = self.reported(reader);
        let counted =
            counted.filter(|_| counted == again && is_all_read && reported.sectors == before)?;
        Some(look(reported, counted))
    }

    fn reported<'r>(&self, reader: &'r mut Reader) -> &'r mut Reported {
        reader.read();
        reader.reported.get_mut(&self.key()).expect("a device has only one watch")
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
