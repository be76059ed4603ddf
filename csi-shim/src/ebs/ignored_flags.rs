//! The EBS plugin's flags and variables that mean nothing to the shim. They are accepted so that a
//! pod's arguments carry over, and named in the log.

use std::env;

use clap::{Arg, ArgMatches, Args, Command, Error, FromArgMatches};

const WITH_VALUE: [&str; 7] = [
    "v",
    "vmodule",
    "log-flush-frequency",
    "log-text-info-buffer-size",
    "log-json-info-buffer-size",
    "csi-mount-point-prefix",
    "metadata-sources",
];

/// As in Go, these take a value only after `=`.
const BOOLEAN: [&str; 5] = [
    "logtostderr",
    "log-text-split-stream",
    "log-json-split-stream",
    "enable-otel-tracing",
    "windows-host-process",
];

/// Those that the plugin's chart sets. With `GODEBUG`, it asks for FIPS 140 cryptography.
const VARIABLES: [&str; 7] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "OTEL_SERVICE_NAME",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "AWS_USE_FIPS_ENDPOINT",
    "GODEBUG",
];

/// The ones that were given, each as `--name`.
#[derive(Debug)]
pub struct IgnoredFlags(pub Vec<String>);

impl Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).hide(true);
        let boolean = |name| flag(name).num_args(0..=1).require_equals(true);
        let with_value = |name| flag(name).short((name == "v").then_some('v'));
        command.args(WITH_VALUE.map(with_value)).args(BOOLEAN.map(boolean))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let given = WITH_VALUE.into_iter().chain(BOOLEAN).filter(|name| matches.contains_id(name));
        Ok(Self(given.map(|name| format!("--{name}")).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

/// Logs names only, since a proxy's URL can hold a password.
pub fn log_ignored_variables() {
    let set: Vec<_> = VARIABLES.into_iter().filter(|name| env::var_os(name).is_some()).collect();
    if !set.is_empty() {
        tracing::info!("these variables have no effect: {}", set.join(" "));
    }
    let settings = env::var("GODEBUG").unwrap_or_default();
    if settings.split(',').any(|setting| matches!(setting, "fips140=on" | "fips140=only")) {
        tracing::warn!(
            "GODEBUG asks for FIPS 140, but the shim's TLS to the API server is not FIPS validated"
        );
    }
}
