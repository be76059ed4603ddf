//! From two scrapes of the counters to rates and percentiles.

use std::collections::BTreeMap;
use std::time::Duration;

use super::sample::Sample;

#[derive(Default)]
pub struct Scrape {
    volumes: BTreeMap<String, Counters>,
    disks: BTreeMap<String, Counters>,
    pub is_traced: bool,
}

#[derive(Default)]
struct Counters {
    name: String,
    pool: String,
    claim: String,
    device: String,
    in_flight: u64,
    read: Totals,
    write: Totals,
}

#[derive(Default)]
struct Totals {
    operations: f64,
    bytes: f64,
    /// Each upper bound in seconds, ascending, and how many requests took no longer.
    buckets: Vec<(f64, f64)>,
}

/// Of a volume, or of a pool's disk.
pub struct DeviceStats {
    pub id: String,
    pub name: String,
    pub pool: String,
    /// As `namespace/claim`.
    pub claim: String,
    pub device: String,
    pub in_flight: u64,
    pub read: IoStats,
    pub write: IoStats,
}

#[derive(Debug, PartialEq)]
pub struct IoStats {
    pub iops: f64,
    pub bytes_per_second: f64,
    /// In seconds. `None` if no request was timed.
    pub p50: Option<f64>,
    pub p99: Option<f64>,
}

impl Scrape {
    pub fn parse(text: &str) -> Self {
        let mut scrape = Self::default();
        for sample in text.lines().filter_map(Sample::parse) {
            scrape.is_traced |=
                sample.name == "blockagent_latency_tracing_active" && sample.value == 1.0;
            let (devices, id) = match sample.label("disk_id") {
                "" => (&mut scrape.volumes, sample.label("volume_id")),
                id => (&mut scrape.disks, id),
            };
            devices.entry(id.into()).or_default().record(&sample);
        }
        scrape.volumes.retain(|_, volume| !volume.device.is_empty());
        scrape
    }

    /// Returns the volumes and the pools' disks, each with the busiest first. A volume that was staged
    /// meanwhile counts from zero, as its counters do.
    pub fn since(&self, before: &Self, elapsed: Duration) -> (Vec<DeviceStats>, Vec<DeviceStats>) {
        let zero = Counters::default();
        let volumes = self
            .volumes
            .iter()
            .map(|(id, now)| now.since(id, before.volumes.get(id).unwrap_or(&zero), elapsed));
        // A disk's counters started long before it joined.
        let disks = self
            .disks
            .iter()
            .map(|(id, now)| now.since(id, before.disks.get(id).unwrap_or(now), elapsed));
        (busiest_first(volumes.collect()), busiest_first(disks.collect()))
    }
}

fn busiest_first(mut devices: Vec<DeviceStats>) -> Vec<DeviceStats> {
    devices.sort_by(|a, b| (b.read.iops + b.write.iops).total_cmp(&(a.read.iops + a.write.iops)));
    devices
}

impl Counters {
    fn since(&self, id: &str, before: &Self, elapsed: Duration) -> DeviceStats {
        DeviceStats {
            id: id.into(),
            name: self.name.clone(),
            pool: self.pool.clone(),
            claim: self.claim.clone(),
            device: self.device.clone(),
            in_flight: self.in_flight,
            read: self.read.since(&before.read, elapsed),
            write: self.write.since(&before.write, elapsed),
        }
    }

    fn record(&mut self, sample: &Sample<'_>) {
        let totals = match sample.label("op") {
            "read" => Some(&mut self.read),
            "write" => Some(&mut self.write),
            _ => None,
        };
        let prefixes = ["blockagent_device_", "blockagent_pool_disk_"];
        let name = prefixes.iter().find_map(|prefix| sample.name.strip_prefix(prefix));
        match (name.unwrap_or(sample.name), totals) {
            ("blockagent_volume_info" | "info", _) => {
                self.pool = sample.label("pool").into();
                if !sample.label("claim_name").is_empty() {
                    self.claim = format!(
                        "{}/{}",
                        sample.label("claim_namespace"),
                        sample.label("claim_name")
                    );
                }
                self.name = sample.label("name").into();
                self.device = sample.label("device").into();
            }
            ("in_flight", _) => self.in_flight = sample.value as u64,
            ("operations_total", Some(it)) => it.operations = sample.value,
            ("bytes_total", Some(it)) => it.bytes = sample.value,
            ("io_latency_seconds_bucket", Some(it)) => {
                it.buckets.extend(sample.label("le").parse().map(|bound| (bound, sample.value)));
            }
            _ => {}
        }
    }
}

impl Totals {
    fn since(&self, before: &Self, elapsed: Duration) -> IoStats {
        // A counter that fell has started again: at a new stage, or with a new agent.
        let rate = |now, then| (if now < then { now } else { now - then }) / elapsed.as_secs_f64();
        let mut buckets = self.buckets.clone();
        if buckets.iter().zip(&before.buckets).all(|(now, then)| now.1 >= then.1) {
            buckets.iter_mut().zip(&before.buckets).for_each(|(now, then)| now.1 -= then.1);
        }
        IoStats {
            iops: rate(self.operations, before.operations),
            bytes_per_second: rate(self.bytes, before.bytes),
            p50: quantile(&buckets, 0.5),
            p99: quantile(&buckets, 0.99),
        }
    }
}

/// Interpolates within the bucket, as Prometheus does, so that the two agree.
fn quantile(buckets: &[(f64, f64)], share: f64) -> Option<f64> {
    let rank = buckets.last().filter(|(_, all)| *all > 0.0)?.1 * share;
    let index = buckets.iter().position(|(_, count)| *count >= rank)?;
    let (upper, within) = buckets[index];
    let (lower, below) = index.checked_sub(1).map_or((0.0, 0.0), |it| buckets[it]);
    let width = if upper.is_finite() { upper - lower } else { 0.0 };
    Some(lower + width * (rank - below) / (within - below))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Requests of 10 bytes that took up to 1 s, up to 2 s, and longer.
    fn totals([fast, slow, slowest]: [f64; 3]) -> Totals {
        let operations = fast + slow + slowest;
        let buckets = vec![(1.0, fast), (2.0, fast + slow), (f64::INFINITY, operations)];
        Totals { operations, bytes: operations * 10.0, buckets }
    }

    #[test]
    fn only_what_happened_between_the_readings_counts() {
        let cases = [
            ([900.0, 0.0, 0.0], [900.0, 100.0, 0.0], 50.0, Some(1.5), Some(1.99)),
            ([0.0, 0.0, 0.0], [80.0, 0.0, 20.0], 50.0, Some(0.625), Some(2.0)),
            ([5.0, 5.0, 5.0], [5.0, 5.0, 5.0], 0.0, None, None),
            // The counters started again.
            ([900.0, 0.0, 0.0], [0.0, 10.0, 0.0], 5.0, Some(1.5), Some(1.99)),
        ];
        for (before, now, iops, p50, p99) in cases {
            let io = totals(now).since(&totals(before), Duration::from_secs(2));
            assert_eq!(io, IoStats { iops, bytes_per_second: iops * 10.0, p50, p99 }, "{now:?}");
        }
    }
}
