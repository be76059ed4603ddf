//! The calls in which the caller reads or writes a volume's data itself. Each request of their
//! streams gets one response, which the operation's own thread gives.

use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use blockagent_proto::v1::import_volume_request::Step;
use blockagent_proto::v1::{
    self as api, ExportVolumeRequest, ExportVolumeResponse, ImportVolumeRequest,
    ImportVolumeResponse,
};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status, Streaming};

use super::call::Call;
use super::{Api, reply, request};
use crate::backing::{self, SharedBlocks};
use crate::id::VolumeId;
use crate::lock;
use crate::ops::queue::Job;
use crate::ops::{self, OpenSnapshot, Runner};
use crate::sys::{self, Failure, IoContext};
use crate::volume::Error;

pub type Answers<R> = ReceiverStream<Result<R, Status>>;

/// Both streams of a call, for a thread that blocks.
struct Dialogue<Q, R> {
    requests: Mutex<Streaming<Q>>,
    answers: mpsc::Sender<Result<R, Status>>,
}

impl<Q, R> Dialogue<Q, R> {
    /// Admits only root. Also returns the first request.
    async fn open(request: Request<Streaming<Q>>) -> Result<(Call, Q, Self, Answers<R>), Status> {
        let (metadata, extensions, mut requests) = request.into_parts();
        let (mut call, ()) = Call::open(Request::from_parts(metadata, extensions, ()))?;
        call.require_root()?;
        // The work lasts for as long as the streams do.
        call.deadline = None;
        let first = requests.message().await?;
        let first =
            first.ok_or_else(|| request::invalid("the stream", "is empty. Send a request"))?;
        let (answers, sent) = mpsc::channel(1);
        Ok((
            call,
            first,
            Self { requests: Mutex::new(requests), answers },
            ReceiverStream::new(sent),
        ))
    }

    /// Answers the last request, and waits for the next. `None` if the caller has ended its stream.
    fn answer(&self, response: R) -> Result<Option<Q>, Error> {
        self.answers.blocking_send(Ok(response)).or(Err(Error::Abandoned))?;
        Handle::current().block_on(lock(&self.requests).message()).or(Err(Error::Abandoned))
    }
}

impl Api {
    pub(super) async fn export(
        &self,
        request: Request<Streaming<ExportVolumeRequest>>,
    ) -> Result<Answers<ExportVolumeResponse>, Status> {
        let (call, first, dialogue, answers) = Dialogue::open(request).await?;
        let id = request::id("source_id", &first.source_id)?;
        let base = Some(&first.base_snapshot_id).filter(|it| !it.is_empty());
        let base = base.map(|it| request::id("base_snapshot_id", it)).transpose()?;
        if base.as_ref() == Some(&id) {
            return Err(request::invalid(
                "base_snapshot_id",
                "is the source. Name another snapshot",
            ));
        }
        let job = Job { others: Vec::from_iter(base.clone()), ..call.unshared_job("export", &id) };
        let (api, last) = (self.clone(), dialogue.answers.clone());
        let reader = Exporter { dialogue, runner: Arc::clone(&self.runner), id };
        tokio::spawn(async move {
            let work = api.run(&call, job, move |it, progress| {
                ops::export(it, base.as_ref(), progress, &reader)
            });
            if let Err(status) = work.await {
                drop(last.send(Err(status)).await);
            }
        });
        Ok(answers)
    }

    pub(super) async fn import(
        &self,
        request: Request<Streaming<ImportVolumeRequest>>,
    ) -> Result<Answers<ImportVolumeResponse>, Status> {
        let (call, first, dialogue, answers) = Dialogue::open(request).await?;
        let Some(Step::Begin(begin)) = first.step else {
            return Err(request::invalid("begin", "is missing. Send it first"));
        };
        let want = request::import(&begin)?;
        let (name, id) = (want.volume.name.clone(), VolumeId::for_pool_volume(&want.volume.name));
        let job =
            Job { name, pool: Some(want.volume.pool.clone()), ..call.unshared_job("import", &id) };
        let (api, last) = (self.clone(), dialogue.answers.clone());
        tokio::spawn(async move {
            let made = api.run(&call, job, move |it, _| ops::import(it, &want, &dialogue)).await;
            let volume = made.map(|it| Some(reply::volume(&it.value)));
            drop(last.send(volume.map(|volume| ImportVolumeResponse { file: None, volume })).await);
        });
        Ok(answers)
    }
}

struct Exporter {
    dialogue: Dialogue<ExportVolumeRequest, ExportVolumeResponse>,
    runner: Arc<Runner>,
    /// The job's.
    id: VolumeId,
}

impl ops::Reader for Exporter {
    fn is_there(&self) -> bool {
        !self.dialogue.answers.is_closed()
    }

    fn read(&self, source: OpenSnapshot<'_>, base: Option<OpenSnapshot<'_>>) -> Result<(), Error> {
        self.runner.queue.unlock_early(&self.id);
        let mut shared = base.as_ref().map(|base| SharedBlocks::new(source.file, base.file));
        let mut response = ExportVolumeResponse {
            source: Some(open_snapshot(&source)?),
            base: base.as_ref().map(open_snapshot).transpose()?,
            shared_ranges: Vec::new(),
        };
        while self.dialogue.answer(response)?.is_some() {
            let ranges = shared.iter_mut().flat_map(SharedBlocks::next_ranges);
            let shared_ranges = ranges.flat_map(|range| [range.start, range.end]).collect();
            response = ExportVolumeResponse { shared_ranges, ..Default::default() };
        }
        Ok(())
    }
}

impl ops::Writer for Dialogue<ImportVolumeRequest, ImportVolumeResponse> {
    fn write(
        &self,
        file: &File,
        size: u64,
        check_room: &dyn Fn(u64) -> Result<(), backing::Error>,
    ) -> Result<(), Error> {
        let mut response =
            ImportVolumeResponse { file: Some(data_file(file, size)?), volume: None };
        loop {
            match self.answer(std::mem::take(&mut response))?.and_then(|it| it.step) {
                Some(Step::RoomForBytes(bytes)) => check_room(bytes)?,
                Some(Step::Commit(_)) => return Ok(()),
                Some(Step::Begin(_)) | None => return Err(Error::Abandoned),
            }
        }
    }
}

fn open_snapshot(open: &OpenSnapshot<'_>) -> Result<api::OpenSnapshot, Error> {
    let entry = open.report.entry.as_ref().ok_or(backing::Error::NoSuchVolume)?;
    let mut snapshot = reply::snapshot(&open.report);
    if snapshot.name.is_empty() {
        snapshot.id.clear();
    }
    Ok(api::OpenSnapshot {
        snapshot: Some(snapshot),
        file: Some(data_file(open.file, entry.record.size_bytes)?),
        fingerprint: open.fingerprint.clone(),
        altered: open.was_altered,
        sector_size: entry.record.sector_size,
        limits: reply::limits(entry.record.limits),
        needs_check: entry.record.history.growth_unfinished,
    })
}

fn data_file(file: &File, size_bytes: u64) -> Result<api::DataFile, Failure> {
    let path = fs::read_link(sys::fd_path(file)).doing("find the data's path")?;
    let metadata = file.metadata().doing(format_args!("examine {}", path.display()))?;
    let (device, inode) = (metadata.dev(), metadata.ino());
    Ok(api::DataFile { path: path.into_os_string().into_vec(), device, inode, size_bytes })
}
