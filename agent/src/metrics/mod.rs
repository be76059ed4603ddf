//! Prometheus metrics. Those of volumes are read afresh for each scrape, so a volume's series end
//! when it leaves.

mod ebs;
pub mod http;
mod instance_store;
mod io;
mod nvme;
mod pools;
mod text;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
};

use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tonic::Code;

use self::nvme::{Collector, Scrape};
use self::text::TextWriter;
use crate::backing::NamedPool;
use crate::device::DeviceNode;
use crate::device::nvme_stats::Statistics;
use crate::id::Kind;
use crate::ops::Runner;
use crate::volume::Report;

const DURATION_BUCKETS: [f64; 16] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0,
];
const POOL_TIMEOUT: Duration = Duration::from_secs(1);
const POOL_DISK_INTERVAL: Duration = Duration::from_secs(2);

pub struct Metrics {
    runner: Arc<Runner>,
    instance_id: String,
    ebs: Collector,
    instance_store: Collector,
    registry: Registry,
    durations: HistogramVec,
    results: IntCounterVec,
    disk_waits: Histogram,
    refusals: IntCounter,
}

impl Metrics {
    pub fn new(runner: Arc<Runner>) -> prometheus::Result<Self> {
        let seconds = |name, help| HistogramOpts::new(name, help).buckets(DURATION_BUCKETS.into());
        let durations =
            seconds("blockagent_operation_duration_seconds", "How long operations took.");
        let results = Opts::new("blockagent_operations_total", "Operations that ended, by result.");
        let waits =
            seconds("blockagent_disk_wait_seconds", "How long calls waited for an absent disk.");
        let refusals = "Stages refused because of what the device holds.";
        let metrics = Self {
            runner,
            instance_id: nvme::instance_id(),
            ebs: Collector::new("EBS", Statistics::read_ebs),
            instance_store: Collector::new("instance store", Statistics::read_instance_store),
            registry: Registry::new(),
            durations: HistogramVec::new(durations, &["operation"])?,
            results: IntCounterVec::new(results, &["operation", "result"])?,
            disk_waits: Histogram::with_opts(waits)?,
            refusals: IntCounter::new("blockagent_format_refusals_total", refusals)?,
        };
        metrics.registry.register(Box::new(metrics.durations.clone()))?;
        metrics.registry.register(Box::new(metrics.results.clone()))?;
        metrics.registry.register(Box::new(metrics.disk_waits.clone()))?;
        metrics.registry.register(Box::new(metrics.refusals.clone()))?;
        Ok(metrics)
    }

    pub fn observe_operation(&self, operation: &str, result: Code, took: Duration) {
        self.durations.with_label_values(&[operation]).observe(took.as_secs_f64());
        self.results.with_label_values(&[operation, &snake_case(&format!("{result:?}"))]).inc();
    }

    pub fn observe_disk_wait(&self, waited: Duration) {
        self.disk_waits.observe(waited.as_secs_f64());
    }

    pub fn count_refusal(&self) {
        self.refusals.inc();
    }

    /// The text format. With a kind, only that kind's volumes are in it.
    pub async fn render(&self, kind: Option<Kind>) -> String {
        let (volumes, mut writer) = (&self.runner.volumes, TextWriter::default());
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        writer.gauge("blockagent_build_info", "The agent's version.", &version, 1.0);
        io::describe_tracer(&mut writer, &volumes.registry.tracer);
        let describe = |report: Report| {
            volumes::describe(&mut writer, &report);
            let (labels, stats) =
                ([("volume_id", report.id.as_str())], volumes.registry.tracer.stats(&report.id));
            io::describe_latency(&mut writer, &io::VOLUME, &labels, stats);
        };
        let (ebs, instance_store, ()) = tokio::join!(
            self.scrape_ebs(kind),
            self.scrape_instance_store(),
            self.runner.each_report(volumes.ids(kind), describe),
        );
        if let Some(scrape) = ebs {
            ebs::describe(&mut writer, &self.instance_id, &scrape);
        }
        if let Some(scrape) = instance_store {
            instance_store::describe(&mut writer, &self.instance_id, &scrape);
        }
        if kind != Some(Kind::Disk) {
            let measure = async |pool: Arc<NamedPool>| {
                let space =
                    timeout(POOL_TIMEOUT, Arc::clone(&pool).read(|pool| pool.space())).await;
                (pool, space.ok().and_then(Result::ok))
            };
            for (pool, space) in volumes.backings.for_each_pool(measure).await {
                let is_only_pool = volumes.backings.pools.len() == 1;
                pools::describe(
                    &mut writer,
                    &pool,
                    is_only_pool,
                    space.as_ref(),
                    &volumes.registry.tracer,
                );
            }
        }
        let mut page = String::new();
        if let Err(error) = TextEncoder::new().encode_utf8(&self.registry.gather(), &mut page) {
            tracing::error!("cannot encode the metrics: {error}");
        }
        writer.append_to(&mut page);
        page
    }

    /// Keeps the tracer on the pools' disks, as those come and go. Never returns.
    pub async fn trace_pool_disks(self: Arc<Self>) {
        loop {
            let runner = Arc::clone(&self.runner);
            let trace = move || {
                let layouts =
                    runner.volumes.backings.pools.iter().map(|pool| pool.storage.layout());
                let disks = layouts.flat_map(|it| pools::disks_in_use(&it).into_values());
                runner.volumes.registry.tracer.trace_pool_disks(&Vec::from_iter(disks));
            };
            drop(spawn_blocking(trace).await);
            sleep(POOL_DISK_INTERVAL).await;
        }
    }

    async fn scrape_ebs(&self, kind: Option<Kind>) -> Option<Scrape> {
        if kind == Some(Kind::Pool) {
            return None;
        }
        let disks =
            self.runner.volumes.registry.all().into_iter().filter(|it| it.id.kind() == Kind::Disk);
        let ebs =
            disks.filter(|it| DeviceNode::numbered(it.disk).is_some_and(|disk| disk.is_ebs()));
        Some(self.ebs.scrape(ebs.map(|it| (it.id.clone(), it.storage().clone())).collect()).await)
    }

    /// Of every such disk, staged or not, and for any kind of volume: they often lie beneath the pool.
    async fn scrape_instance_store(&self) -> Option<Scrape> {
        let disks = self.runner.volumes.backings.disks.inventory.instance_store_disks();
        if disks.is_empty() {
            return None;
        }
        Some(self.instance_store.scrape(disks).await)
    }
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for (index, letter) in name.char_indices() {
        snake.extend((index > 0 && letter.is_ascii_uppercase()).then_some('_'));
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}
