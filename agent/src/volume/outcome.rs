//! What an operation did.

use std::fmt::Display;

/// The result of an operation, or of one of its steps, that succeeded.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Outcome<T = ()> {
    /// False if everything was as asked already.
    pub changed: bool,
    pub formatted: bool,
    /// The optional work that failed.
    pub warnings: Vec<String>,
    pub value: T,
}

impl Outcome {
    pub fn changed(changed: bool) -> Self {
        Self { changed, ..Self::default() }
    }

    /// The outcome of optional work: a failure becomes a warning that starts with `consequence`.
    pub fn warn_on_error(consequence: &str, result: Result<(), impl Display>) -> Self {
        let warning = result.err().map(|error| format!("{consequence}: {error}"));
        Self { warnings: warning.into_iter().collect(), ..Self::default() }
    }

    /// Adds what a later step did, and takes that step's value.
    pub fn then<T>(mut self, next: Outcome<T>) -> Outcome<T> {
        self.warnings.extend(next.warnings);
        let (changed, formatted) = (self.changed || next.changed, self.formatted || next.formatted);
        Outcome { changed, formatted, warnings: self.warnings, value: next.value }
    }

    pub fn with_value<T>(self, value: T) -> Outcome<T> {
        Outcome { changed: self.changed, formatted: self.formatted, warnings: self.warnings, value }
    }
}

impl<T> Outcome<T> {
    pub fn without_value(self) -> Outcome {
        self.take_value().0
    }

    /// Separates the value from the rest.
    pub fn take_value(self) -> (Outcome, T) {
        let Self { changed, formatted, warnings, value } = self;
        (Outcome { changed, formatted, warnings, value: () }, value)
    }
}
