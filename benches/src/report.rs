//! The results, as two Markdown tables: each target, and the timings behind them.

use crate::samples::{Estimate, Samples};

#[derive(Default)]
pub struct Report {
    targets: Vec<String>,
    timings: Vec<String>,
}

/// A figure's bound, and how to show both.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64, &'static str),
    AtMost(f64, &'static str),
    /// The figure has no target, and is only shown.
    None(&'static str),
}

impl Report {
    pub fn figure(&mut self, what: &str, value: f64, target: Target) {
        self.estimate(what, Estimate { median: value, low: value, high: value }, target);
    }

    /// `a` over `b`, round by round.
    pub fn ratio(&mut self, what: &str, a: &Samples, b: &Samples, target: Target) {
        self.estimate(what, a.paired_with(b), target);
    }

    /// A target that lies within the interval is neither met nor missed.
    pub fn estimate(&mut self, what: &str, estimate: Estimate, target: Target) {
        let Estimate { median, low, high } = estimate;
        let verdict = |at_worst, at_best| match (at_worst, at_best) {
            (true, _) => "yes",
            (_, true) => "within noise",
            _ => "**no**",
        };
        let (unit, bound, met) = match target {
            Target::AtLeast(bound, unit) => {
                (unit, format!("≥ {bound}{unit}"), verdict(low >= bound, high >= bound))
            }
            Target::AtMost(bound, unit) => {
                (unit, format!("≤ {bound}{unit}"), verdict(high <= bound, low <= bound))
            }
            Target::None(unit) => (unit, String::new(), ""),
        };
        let interval = (low < high).then(|| format!(" ({} to {})", round(low), round(high)));
        let measured = format!("{}{unit}{}", round(median), interval.unwrap_or_default());
        self.targets.push(format!("| {what} | {measured} | {bound} | {met} |"));
    }

    pub fn timings(&mut self, what: &str, contenders: &[(&str, &Samples)]) {
        for (who, samples) in contenders {
            let (median, p99) = (round(samples.median()), round(samples.percentile(99)));
            self.timings
                .push(format!("| {what} | {who} | {median} | {p99} | {} |", samples.count()));
        }
    }

    pub fn print(&self) {
        println!(
            "| What | Measured | Target | Met |\n|---|---|---|---|\n{}\n",
            self.targets.join("\n")
        );
        println!("| What | Who | Median, ms | p99, ms | Rounds |\n|---|---|---|---|---|");
        println!("{}", self.timings.join("\n"));
    }
}

/// Three significant digits, or a whole number.
fn round(value: f64) -> String {
    let decimals = match value.abs() {
        size if size >= 100.0 || value.fract() == 0.0 => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}
