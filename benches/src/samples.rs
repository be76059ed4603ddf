//! Repeated measurements of one thing.

use std::time::Instant;

/// A median, and the interval that holds the true one with 95% confidence, given six rounds.
#[derive(Clone, Copy)]
pub struct Estimate {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    /// Adds the milliseconds that `work` takes.
    pub fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.add(start.elapsed().as_secs_f64() * 1000.0);
        result
    }

    pub fn add(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// Uses the nearest-rank method.
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() * percent).div_ceil(100) - 1]
    }

    /// The ratio to the other's sample of the same round, which takes out the machine's drift.
    pub fn paired_with(&self, other: &Self) -> Estimate {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a / b).collect()).estimate()
    }

    pub fn estimate(&self) -> Estimate {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        // The sign test's interval, which assumes nothing of the distribution.
        let count = sorted.len() as f64;
        let outside = ((count - 1.96 * count.sqrt()) / 2.0 - 0.5).max(0.0) as usize;
        let (low, high) = (sorted[outside], sorted[sorted.len() - 1 - outside]);
        Estimate { median: self.median(), low, high }
    }
}
