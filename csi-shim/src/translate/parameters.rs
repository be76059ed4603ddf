//! A StorageClass's parameters.

use blockagent_proto::{DEFAULT_POOL, limits, size, v1};
use tonic::Status;

use super::field::{self, Map, invalid, quote};

const FIELD: &str = "parameters";
#[rustfmt::skip]
const KEYS: [&str; 8] = [
    "preallocate", "pool", "sectorSize", "encrypted",
    "readIops", "writeIops", "readBandwidth", "writeBandwidth",
];

pub struct Parameters {
    pub preallocate: bool,
    /// Empty for the default pool.
    pub pool: String,
    pub sector_size: Option<u32>,
    pub encrypted: bool,
    pub limits: Option<v1::IoLimits>,
}

impl Parameters {
    pub fn parse(parameters: &Map) -> Result<Self, Status> {
        let keys = KEYS.join(", ");
        let fix = format!("use only {keys}, and csi.storage.k8s.io/fstype for the filesystem");
        reject_unknown(parameters, |key| KEYS.contains(&key) || is_fs_type_key(key), &fix)?;
        let pool = parameters.get("pool").map_or("", |name| name.trim());
        field::optional("parameters.pool", pool)?;
        let sector_size = |text: &String| {
            size::parse_sector_size(text).ok_or_else(|| {
                invalid(
                    FIELD,
                    format!("has sectorSize = {}; write \"512\" or \"4096\"", quote(text)),
                )
            })
        };
        Ok(Self {
            preallocate: field::boolean(FIELD, parameters, "preallocate")?,
            pool: pool.into(),
            sector_size: parameters.get("sectorSize").map(sector_size).transpose()?,
            encrypted: field::boolean(FIELD, parameters, "encrypted")?,
            limits: Some(io_limits(parameters)?).filter(|it| *it != v1::IoLimits::default()),
        })
    }
}

fn io_limits(parameters: &Map) -> Result<v1::IoLimits, Status> {
    let limit = |key, parse: fn(&str) -> Result<u64, limits::Error>| {
        let Some(text) = parameters.get(key) else { return Ok(0) };
        parse(text)
            .map_err(|error| invalid(FIELD, format!("has {key} = {}, which {error}", quote(text))))
    };
    Ok(v1::IoLimits {
        read_iops: limit("readIops", limits::parse_iops)?,
        write_iops: limit("writeIops", limits::parse_iops)?,
        read_bytes_per_second: limit("readBandwidth", limits::parse_bandwidth)?,
        write_bytes_per_second: limit("writeBandwidth", limits::parse_bandwidth)?,
    })
}

/// An empty name is the default pool's, and is all that an earlier release of the agent gives.
pub fn is_same_pool(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|name| if name.is_empty() { DEFAULT_POOL } else { name });
    one.eq_ignore_ascii_case(other)
}

/// The old name of `csi.storage.k8s.io/fstype`, which the provisioner takes in any letter case.
pub fn is_fs_type_key(key: &str) -> bool {
    key.eq_ignore_ascii_case("fsType")
}

/// A misspelled key would otherwise give a volume that silently lacks what was asked for.
pub fn reject_unknown(
    parameters: &Map,
    is_ours: fn(&str) -> bool,
    fix: &str,
) -> Result<(), Status> {
    field::map(FIELD, parameters)?;
    let is_known = |key: &str| is_ours(key) || key.starts_with("csi.storage.k8s.io/");
    match parameters.keys().filter(|key| !is_known(key)).min() {
        Some(key) => Err(invalid(FIELD, format!("has the unknown key {}; {fix}", quote(key)))),
        None => Ok(()),
    }
}
