//! The series of one scrape in Prometheus's text format, gathered into their families.
//!
//! A volume has over a hundred lines. They are written as they come, since building the prometheus
//! crate's structures for them and encoding those took most of a scrape's time.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
pub struct TextWriter {
    families: BTreeMap<&'static str, String>,
    /// The `le` labels of the last histogram, which the next one nearly always shares.
    bounds: Vec<(f64, String)>,
}

impl TextWriter {
    pub fn gauge(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        sample(self.family(name, help, "gauge"), [name, ""], [&pairs(labels), ""], value);
    }

    pub fn counter(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        sample(self.family(name, help, "counter"), [name, ""], [&pairs(labels), ""], value);
    }

    /// `buckets` are upper bounds, ascending, each with its own count. An unknown `sum` is left out.
    pub fn histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        buckets: impl Iterator<Item = (f64, u64)>,
        sum: Option<f64>,
    ) {
        let (labels, mut bounds, mut total) =
            (pairs(labels), std::mem::take(&mut self.bounds), 0u64);
        let text = self.family(name, help, "histogram");
        for (index, (bound, count)) in buckets.enumerate() {
            total = total.saturating_add(count);
            if bounds.get(index).is_none_or(|(known, _)| *known != bound) {
                bounds.truncate(index);
                bounds.push((bound, format!("le=\"{bound}\"")));
            }
            if bound.is_finite() {
                sample(text, [name, "_bucket"], [&labels, &bounds[index].1], total);
            }
        }
        sample(text, [name, "_bucket"], [&labels, "le=\"+Inf\""], total);
        if let Some(sum) = sum {
            sample(text, [name, "_sum"], [&labels, ""], sum);
        }
        sample(text, [name, "_count"], [&labels, ""], total);
        self.bounds = bounds;
    }

    pub fn append_to(self, page: &mut String) {
        page.reserve(self.families.values().map(String::len).sum());
        page.extend(self.families.into_values());
    }

    fn family(&mut self, name: &'static str, help: &str, kind: &str) -> &mut String {
        let header = || format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        self.families.entry(name).or_insert_with(header)
    }
}

fn sample(text: &mut String, name: [&str; 2], labels: [&str; 2], value: impl Display) {
    text.extend(name);
    match labels {
        ["", ""] => {}
        [only, ""] | ["", only] => text.extend(["{", only, "}"]),
        [first, second] => text.extend(["{", first, ",", second, "}"]),
    }
    // A string takes any text.
    let _ = writeln!(text, " {value}");
}

fn pairs(labels: Labels<'_>) -> String {
    let mut text = String::with_capacity(64);
    for (name, value) in labels {
        text.extend([if text.is_empty() { "" } else { "," }, name, "=\""]);
        match value.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
            true => text += &value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"),
            false => text += value,
        }
        text.push('"');
    }
    text
}

#[cfg(test)]
mod tests {
    use prometheus::{Gauge, Histogram, HistogramOpts, Opts, Registry, TextEncoder};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::property::seeded())]

        #[test]
        fn the_text_reads_as_the_prometheus_crate_would_write_it(
            label in "(?s)[\\\\\"\n,{}=]{0,4}.{0,8}",
            value in any::<f64>(),
            shapes in prop::array::uniform2(prop::collection::btree_set(1..6u32, 1..5)),
        ) {
            let (registry, mut writer) = (Registry::new(), TextWriter::default());
            let gauge = Gauge::with_opts(Opts::new("a", "Help.").const_label("id", &label))?;
            gauge.set(value);
            registry.register(Box::new(gauge))?;
            writer.gauge("a", "Help.", &[("id", &label)], value);

            for (name, shape) in ["b", "c"].into_iter().zip(shapes) {
                let bounds: Vec<_> = shape.into_iter().map(|bound| f64::from(bound) / 8.0).collect();
                let options = HistogramOpts::new(name, "Help.").buckets(bounds.clone());
                let histogram = Histogram::with_opts(options.const_label("id", &label))?;
                bounds.iter().chain([&9.0]).for_each(|bound| histogram.observe(*bound));
                let buckets = bounds.into_iter().chain([f64::INFINITY]).map(|bound| (bound, 1));
                writer.histogram(name, "Help.", &[("id", &label)], buckets, Some(histogram.get_sample_sum()));
                registry.register(Box::new(histogram))?;
            }

            let mut page = String::new();
            writer.append_to(&mut page);
            prop_assert_eq!(page, TextEncoder::new().encode_to_string(&registry.gather())?);
        }
    }
}
