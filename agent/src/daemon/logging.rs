//! Logs to journald under systemd, and otherwise to standard error.
//!
//! In the journal each field can be searched for, as `VOLUME_ID=…`. It is in the message too, since
//! that is all that plain `journalctl` shows.

use std::io::{self, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::{env, fmt, fs};

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

const SOCKET: &str = "/run/systemd/journal/socket";

pub fn start() {
    let journal = Journal::open();
    let text = journal.is_none().then(|| {
        let layer = tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false);
        layer.with_ansi(io::stderr().is_terminal()).with_writer(io::stderr)
    });
    let ours = Targets::new().with_target("blockagent", LevelFilter::INFO);
    tracing_subscriber::registry().with(ours).with(journal).with(text).init();
}

struct Journal(UnixDatagram);

impl Journal {
    /// `None` unless standard error leads to the journal.
    fn open() -> Option<Self> {
        // systemd names the stream that it gave us, so that a redirected one can be told from it.
        let stderr = fs::metadata("/proc/self/fd/2").ok()?;
        let is_ours =
            env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", stderr.dev(), stderr.ino()));
        is_ours.then(UnixDatagram::unbound)?.ok().map(Self)
    }
}

impl<S: Subscriber> Layer<S> for Journal {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut entry = Entry::default();
        event.record(&mut entry);
        // There is nowhere to report a failure to.
        drop(self.0.send_to(&entry.encode(*event.metadata().level()), SOCKET));
    }
}

#[derive(Default)]
struct Entry {
    message: String,
    fields: Vec<(&'static str, String)>,
}

impl Visit for Entry {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = value.into(),
            name => self.fields.push((name, value.into())),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl Entry {
    fn encode(mut self, level: Level) -> Vec<u8> {
        for (name, value) in &self.fields {
            self.message += &format!(" {name}={value}");
        }
        let priority = match level {
            Level::ERROR => "3",
            Level::WARN => "4",
            _ => "6",
        };
        self.fields.extend([
            ("message", self.message),
            ("priority", priority.into()),
            ("syslog_identifier", "blockagent".into()),
        ]);
        // With its length given, a value cannot end early and forge a field.
        let encode = |(name, value): &(&str, String)| {
            let (name, length) = (name.to_uppercase(), (value.len() as u64).to_le_bytes());
            [name.as_bytes(), b"\n", &length, value.as_bytes(), b"\n"].concat()
        };
        self.fields.iter().flat_map(encode).collect()
    }
}
