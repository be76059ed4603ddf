//! The result of one of the doctor's checks.

use crate::id::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Passed,
    /// The agent works, but this needs attention.
    Warning,
    /// Some operations will fail.
    Error,
    /// No volume of the affected kind can be served.
    Fatal,
}

#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
    /// The kind of volume that a failure affects. `None` for every kind.
    pub affects: Option<Kind>,
}

impl Check {
    pub fn passed(name: impl Into<String>, message: impl Into<String>) -> Self {
        Self::failed(name, Severity::Passed, message, "")
    }

    pub fn failed(
        name: impl Into<String>,
        severity: Severity,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self {
            name: name.into(),
            severity,
            message: message.into(),
            fix: fix.into(),
            affects: None,
        }
    }
}
